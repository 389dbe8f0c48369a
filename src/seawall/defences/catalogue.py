"""What the defences offer. Each folder of this package is one defence, and is found by being there.

A folder's `recipes.py` has `DEFENCE`, a `training.registry.Defence`. Its `report.py`, if any, has `SECTION`.
"""

import pkgutil
from importlib import import_module
from importlib.util import find_spec

from seawall import defences
from seawall.report.sections import Section
from seawall.training.recipe import Recipe, Task
from seawall.training.registry import Registry


def _folders() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(defences.__path__) if module.ispkg]


def registry() -> Registry:
    return Registry(import_module(f"{defences.__name__}.{name}.recipes").DEFENCE for name in _folders())


def recipe(name: str, task: Task) -> Recipe:
    """One of seawall's recipes, as a start for your own. Change it with `dataclasses.replace`.

    Args:
        name: As `seawall recipes` lists it.
        task: The task that your recipe's function was given.
    """
    return registry().recipe(name, task)


def find_section(name: str) -> Section | None:
    """The section of the report that shows the details which are stored under a defence folder's name."""
    module = f"{defences.__name__}.{name}.report"
    if name not in _folders() or not find_spec(module):
        return None
    section: Section = import_module(module).SECTION
    return section
