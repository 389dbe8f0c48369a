"""How a data set's classes are matched to a model's."""

import operator
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import torch

from seawall.data.images import ImageSet
from seawall.data.names import plain
from seawall.runtime.errors import InputError, import_extra, unknown

IMAGENET_CLASSES = 1000
# Two lists of classes are the same one if this share of their names agree, place by place.
SAME_LIST_SHARE = 0.95


def with_classes(images: ImageSet, names: tuple[str, ...], aliases: tuple[str, ...] = ()) -> ImageSet:
    """Number the labels as a model with these classes does.

    Classes are matched by name or number. Position counts only for a model without names, and then all must be there.
    """
    if not images.class_names or _is_same_list(images, names):
        return replace(images, class_names=names, from_folders=False)
    numbers = tuple(map(str, range(len(names))))
    places = _matcher(names, aliases or _wordnet_ids(images.class_names, names))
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


def _is_same_list(images: ImageSet, names: tuple[str, ...]) -> bool:
    """Libraries spell a few of ImageNet's names in their own ways, such as "crane bird" and "crane2"."""
    if images.from_folders or not len(names) == len(images.class_names) == IMAGENET_CLASSES:
        return False
    given, known = (list(map(_first_synonym, some)) for some in (images.class_names, names))
    # Two names that each list has at another place show another order, and not another spelling.
    moved = any(one != other and one in known and other in given for one, other in zip(given, known, strict=True))
    return sum(map(operator.eq, given, known, strict=True)) >= SAME_LIST_SHARE * len(names) and not moved


def _wordnet_ids(given: Sequence[str], names: Sequence[str]) -> Sequence[str]:
    """For ImageNet's folders, such as n01440764, and a model that knows those classes by other names."""
    is_imagenet = len(names) == IMAGENET_CLASSES and _first_synonym(names[0]) == "tench"
    if not (is_imagenet and all(re.fullmatch(r"n\d{8}", name) for name in given)):
        return ()
    return sorted(given) if len(given) == len(names) else import_extra("timm.data").ImageNetInfo().label_names()


def _key(name: str) -> str:
    """Runs from 0.1.0 hold a name that came as bytes in the form b'cat'."""
    return plain(name[2:-1] if name.startswith("b'") and name.endswith("'") else name)


def _spelling(name: str) -> str:
    """Folders are named coral_fungus for "coral fungus"."""
    return re.sub(r"[\s_-]+", " ", _key(name)).strip()


def _first_synonym(name: str) -> str:
    """ImageNet's long names are lists, such as "tench, Tinca tinca"."""
    return _spelling(name.partition(",")[0])


def _any_case(name: str) -> str:
    """Last of all, since a Cardigan is a dog and a cardigan is not."""
    return _first_synonym(name).casefold()


def _matcher(names: Sequence[str], aliases: Sequence[str]) -> Callable[[str], list[int]]:
    """From a name to the classes that have it. A looser spelling counts only where no stricter one fits."""
    numbers = () if any(map(str.isdecimal, names)) else tuple(map(str, range(len(names))))
    tables = []
    for key in _key, _spelling, _first_synonym, _any_case:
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


def class_numbering(names: Sequence[str], aliases: Sequence[str] = ()) -> Callable[[object], int]:
    """From a class's index or its name to the model's number for it."""
    matcher = cache(lambda: _matcher(names, aliases))  # most audits name no class

    def number_of(given: object) -> int:
        if isinstance(given, str):
            places = matcher()
            if not places(given):
                raise unknown("class", given, names)
            return _numbered([given], places)[0]
        try:
            number = operator.index(given)  # type: ignore[arg-type]
        except TypeError:
            raise InputError(f"A class is an index or a name, not {given!r}.") from None
        if not 0 <= number < len(names):
            raise InputError(f"Class {number} is out of range: the model has {len(names)} classes.")
        return number

    return number_of
