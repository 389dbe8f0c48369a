"""The names of classes, and how a data set's classes are matched to a model's."""

import operator
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch

from seawall.data import limits
from seawall.data.images import ImageSet
from seawall.runtime.errors import InputError, unknown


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


def with_classes(images: ImageSet, names: tuple[str, ...], aliases: tuple[str, ...] = ()) -> ImageSet:
    """Number the labels as a model with these classes does.

    Classes are matched by name or number. Position counts only for a model without names, and then all must be there.
    """
    if not images.class_names:
        return replace(images, class_names=names)
    numbers = tuple(map(str, range(len(names))))
    places = _matcher(names, aliases)
    unmatched = [name for name in images.class_names if not places(name)]
    if not unmatched:
        labels = torch.tensor(_numbered(images.class_names, places))[images.labels]
        return replace(images, labels=labels, class_names=names, from_folders=False)
    if names != numbers:
        raise unknown("class", unmatched[0], names)
    if images.from_folders and len(images.class_names) != len(names):
        raise InputError(
            f"The data has {len(images.class_names)} classes and the model has {len(names)}, so they cannot be matched "
            "in order. Name each class's folder by the model's number for it."
        )
    return replace(images, from_folders=False)


def _key(name: str) -> str:
    """Runs from 0.1.0 hold a name that came as bytes in the form b'cat'."""
    return plain(name[2:-1] if name.startswith("b'") and name.endswith("'") else name)


def _spelling(name: str) -> str:
    """Folders are named coral_fungus for "coral fungus"."""
    return re.sub(r"[\s_-]+", " ", _key(name)).strip().casefold()


def _first_synonym(name: str) -> str:
    """ImageNet's long names are lists, such as "tench, Tinca tinca"."""
    return _spelling(name.partition(",")[0])


def _matcher(names: Sequence[str], aliases: Sequence[str]) -> Callable[[str], list[int]]:
    """From a name to the classes that have it. A looser spelling counts only where no stricter one fits."""
    numbers = () if any(map(str.isdecimal, names)) else tuple(map(str, range(len(names))))
    tables = []
    for key in _key, _spelling, _first_synonym:
        for some in names, aliases, numbers:
            places = defaultdict(list)
            for place, name in enumerate(some):
                places[key(name)].append(place)
            tables.append((key, places))
    return lambda name: next((found for key, places in tables if (found := places.get(key(name)))), [])


def _numbered(names: Sequence[str], places: Callable[[str], list[int]]) -> list[int]:
    """Where several classes share a name, as ImageNet's two cranes do, they are matched in order."""
    matches = [tuple(places(name)) for name in names]
    counts, waiting = Counter(matches), {found: iter(found) for found in matches}
    for name, found in zip(names, matches, strict=True):
        if len(found) not in (1, counts[found]):
            raise InputError(
                f"The model's classes {', '.join(map(str, found))} are all named '{name}', so the data's class of "
                "that name cannot be matched. Name it by the model's number for it."
            )
    return [found[0] if len(found) == 1 else next(waiting[found]) for found in matches]


def class_number(given: object, names: Sequence[str], aliases: Sequence[str] = ()) -> int:
    """A model's number for a class, from its index or its name."""
    if not isinstance(given, str):
        try:
            number = operator.index(given)  # type: ignore[arg-type]
        except TypeError:
            raise InputError(f"A class is an index or a name, not {given!r}.") from None
        if not 0 <= number < len(names):
            raise InputError(f"Class {number} is out of range: the model has {len(names)} classes.")
        return number
    if found := _matcher(names, aliases)(given):
        return _numbered([given], lambda _: found)[0]
    raise unknown("class", given, names)
