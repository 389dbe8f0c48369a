"""The names of classes, and how a data set's classes are matched to a model's."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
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
    by_number = () if any(map(str.isdecimal, names)) else numbers
    places = _places(by_number) | _places(aliases) | _places(names)
    unmatched = [name for name in images.class_names if _key(name) not in places]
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


def _places(names: Sequence[str]) -> dict[str, list[int]]:
    places = defaultdict(list)
    for place, name in enumerate(names):
        places[_key(name)].append(place)
    return dict(places)


def _numbered(names: Sequence[str], places: dict[str, list[int]]) -> list[int]:
    """Where several classes share a name, as ImageNet's two cranes do, they are matched in order."""
    keys = list(map(_key, names))
    counts, waiting = Counter(keys), {key: iter(found) for key, found in places.items()}
    for key, count in counts.items():
        if len(places[key]) not in (1, count):
            raise InputError(
                f"The model's classes {', '.join(map(str, places[key]))} are all named '{key}', so the data's class of "
                "that name cannot be matched. Name it by the model's number for it."
            )
    return [places[key][0] if len(places[key]) == 1 else next(waiting[key]) for key in keys]
