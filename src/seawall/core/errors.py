"""The errors that users are meant to read."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import TypeVar

T = TypeVar("T")


class InputError(ValueError):
    """Something that the caller supplied cannot be used. The message says what, and how to mend it."""


class TrainingError(RuntimeError):
    """Training cannot go on."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> InputError:
    names = list(valid)
    nearest = get_close_matches(str(name).lower(), names, n=1)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return InputError(f"Unknown {kind} '{name}'.{hint} Choose from: {', '.join(names)}.")


def look_up(kind: str, name: str, table: Mapping[str, T]) -> T:
    if name not in table:
        raise unknown(kind, name, table)
    return table[name]


def require_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < float("inf"):
            raise InputError(f"{name} must be a positive number, not {value}.")
