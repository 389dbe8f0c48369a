"""What the defences offer. Each folder of this package is one defence, and is found by being there."""

import pkgutil
from importlib import import_module
from importlib.util import find_spec

from seawall import defences
from seawall.report.sections import Section


def _folders() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(defences.__path__) if module.ispkg]


def find_section(name: str) -> Section | None:
    """The `SECTION` in a defence's `report.py`. It shows the details that are stored under the folder's name."""
    module = f"{defences.__name__}.{name}.report"
    if name not in _folders() or not find_spec(module):
        return None
    section: Section = import_module(module).SECTION
    return section
