"""The names of classes, as files give them."""

import unicodedata
from collections.abc import Iterable

from seawall.data import limits


def plain(name: str) -> str:
    """macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name)


def as_name(value: object) -> str:
    """HDF5 files and old pickles give names as bytes."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def as_names(values: Iterable[object]) -> tuple[str, ...]:
    names = tuple(map(as_name, values))
    limits.check_classes(len(names))
    return names


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    distinct = sorted(set(names))
    limits.check_classes(len(distinct))
    return tuple(sorted(distinct, key=int) if all(map(str.isdecimal, distinct)) else distinct)
