"""The errors that users are meant to read."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from importlib import import_module
from numbers import Integral, Real
from typing import Any

MOST_LISTED = 50


class InputError(ValueError):
    """Something that the caller supplied cannot be used. The message says what, and how to mend it."""


class TrainingError(RuntimeError):
    """Training cannot go on."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> InputError:
    names = list(valid)
    nearest = get_close_matches(str(name).lower(), names, n=1)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    listed = ", ".join(names[:MOST_LISTED]) + (f" and {len(names) - MOST_LISTED} more" if names[MOST_LISTED:] else "")
    return InputError(f"Unknown {kind} '{name}'.{hint} Choose from: {listed}.")


def look_up[T](kind: str, name: str, table: Mapping[str, T]) -> T:
    if name not in table:
        raise unknown(kind, name, table)
    return table[name]


def import_extra(package: str) -> Any:
    try:
        return import_module(package)
    except ImportError as error:
        raise InputError(
            f"This needs a package that seawall does not install by default: pip install {package}"
        ) from error


def require_positive(**values: float | None) -> None:
    """None passes here and below: it stands for an option that was not given."""
    for name, value in values.items():
        if value is not None and not (isinstance(value, Real) and 0 < value < float("inf")):
            raise InputError(f"{name} must be a positive number, not {value!r}.")


def require_seconds(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and (
            isinstance(value, bool) or not (isinstance(value, Real) and 0 <= value < float("inf"))
        ):
            raise InputError(f"{name} must be a number of seconds, not {value!r}.")


def require_whole(**values: int | None) -> None:
    for name, value in values.items():
        if value is not None and not isinstance(value, Integral):
            raise InputError(f"{name} must be a whole number, not {value!r}.")
