"""Importing code that a user names. A name that comes from a stored file must never reach this module."""

import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from seawall.runtime.errors import InputError, unknown


def import_function(source: str) -> Callable[..., Any]:
    """What `file.py:function` or `package.module:function` names."""
    place, _, name = source.rpartition(":")
    if not place:
        raise InputError(f"Name your function as file.py:function or package.module:function, and not as {source}.")
    try:
        module = _run_file(Path(place).expanduser()) if place.endswith(".py") else import_module(place)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{source} failed with {type(error).__name__}: {error}") from error
    function: Callable[..., Any] | None = vars(module).get(name)
    if not callable(function):
        raise unknown("function", name, (key for key, value in vars(module).items() if callable(value)))
    return function


def _run_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    module = sys.modules[f"seawall_user_{path.stem}"] = ModuleType(f"seawall_user_{path.stem}")
    module.__file__ = str(path.resolve())
    # As `python file.py` would, so that the file can import its neighbours.
    sys.path.insert(0, str(path.resolve().parent))
    # From the source: cached bytecode misses an edit that keeps the file's size and its second.
    exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
    return module


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))
