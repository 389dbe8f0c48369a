"""Images in folders: one for each class, with or without a folder for each split above them."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from seawall.data import limits
from seawall.data.decoding import Reading
from seawall.data.images import ImageSet, from_files
from seawall.data.names import in_order, plain
from seawall.data.split_names import SPLIT_WORDS, settle_evaluation, splits_named
from seawall.runtime.errors import InputError
from seawall.runtime.progress import tell

# Pillow has no reader for HEIC. It is listed so that such photos get an error, and are not passed over.
SUFFIXES = {
    ".png",
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".jp2",
    ".ppm",
    ".pgm",
    ".heic",
    ".heif",
}
LAYOUT = "The layout is DATA/CLASS/image.png, or DATA/SPLIT/CLASS/image.png with the splits train, val and test."


def _hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def _unreadable(error: OSError) -> NoReturn:
    raise InputError(f"Cannot read the folder {error.filename}: {error.strerror}.")


def files_below(path: Path, suffixes: set[str] = SUFFIXES) -> list[Path]:
    """A file itself, or the files with these suffixes anywhere below a folder. Links are followed."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_dir():
        return [path]
    found = sorted(_walk(path, suffixes), key=lambda parts: (*map(plain, parts), *parts))
    return [Path(*parts) for parts in found]


def _walk(top: Path, suffixes: set[str] = SUFFIXES) -> Iterator[tuple[str, str]]:
    """The folder and the name of each file."""
    visited = set()
    for folder, subfolders, names in os.walk(top, onerror=_unreadable, followlinks=True):
        _require_no_link_upwards(Path(folder))
        if (real := os.path.realpath(folder)) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not _hidden(name))
        for name in names:
            if not _hidden(name) and name[name.rfind(".") :].lower() in suffixes:
                yield folder, name


def _require_no_link_upwards(folder: Path) -> None:
    if not folder.is_symlink():
        return
    target = folder.resolve()
    if any(above.resolve().is_relative_to(target) for above in Path(os.path.abspath(folder)).parents):  # noqa: PTH100
        raise InputError(f"{folder} is a link to a folder above it, so it would mix in other images. Remove the link.")


def _subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        names = [entry.name for entry in entries if not _hidden(entry.name) and os.path.isdir(entry)]  # noqa: PTH112
    limits.check_classes(len(names))
    return [folder / name for name in sorted(names)]


def check_class_count(folder: Path) -> None:
    """From the names of the folders alone, before their files are listed."""
    for path in _subfolders(folder):
        if _split_of(path):
            _subfolders(_unwrapped(path))


def _split_of(folder: Path) -> str | None:
    named = set(splits_named(folder.name))
    return named.pop() if len(named) == 1 else None


def _is_exact(folder: Path) -> bool:
    """Whether it is named for a split and nothing else. "bullet train" may well be a class."""
    return folder.name.lower() in SPLIT_WORDS


def _unwrapped(split: Path) -> Path:
    """Archives often unpack as seg_train/seg_train/CLASS."""
    inside = _subfolders(split)
    is_wrapper = len(inside) == 1 and _split_of(inside[0]) == _split_of(split) and _subfolders(inside[0])
    return _unwrapped(inside[0]) if is_wrapper else split


def splits(folder: Path) -> dict[str, Path]:
    """The folder of each split. A folder that holds the classes themselves has the one split "all"."""
    filled = [path for path in _subfolders(folder) if any(_walk(path))]
    candidates = [path for path in filled if _split_of(path) and _subfolders(path)]
    if not any(map(_is_exact, candidates)) and 2 * len(candidates) < max(1, len(filled)):
        _require_classes(folder, filled)
        return {"all": folder}
    found = settle_evaluation(_by_split(candidates))
    for other in (path for path in filled if path not in found.values()):
        if len(found) == 1 and not _split_of(other):
            (path,) = found.values()
            raise InputError(
                f"{path} could be a split, or a class like {other.name}. Name it as the data, or rename it. {LAYOUT}"
            )
        if "test" not in found and not _split_of(other) and _subfolders(other):
            raise InputError(f"{other} is not named for a split. Rename it, or move it out of {folder}. {LAYOUT}")
        tell(f"{other} is left out: the splits are {', '.join(path.name for path in found.values())}.")
    return {split: _unwrapped(path) for split, path in found.items()}


def _by_split(candidates: list[Path]) -> dict[str, Path]:
    found = defaultdict(list)
    for path in candidates:
        found[str(_split_of(path))].append(path)
    chosen = {split: list(filter(_is_exact, paths)) or paths for split, paths in found.items()}
    for split, (first, *others) in chosen.items():
        if others:
            raise InputError(f"Both {first} and {others[0]} could be the {split} split. Move one of them. {LAYOUT}")
    return {split: paths[0] for split, paths in chosen.items()}


def _are_splits(folders: list[Path]) -> bool:
    named = set(map(_split_of, folders))
    return len(named) > 1 and None not in named


def _require_classes(folder: Path, classes: list[Path]) -> None:
    if _are_splits(classes):
        listed = " and ".join(path.name for path in classes)
        raise InputError(f"{listed} in {folder} are named for splits, but have no folders of classes. {LAYOUT}")
    if classes and all(_are_splits(_subfolders(path)) for path in classes):
        raise InputError(f"The splits lie inside {classes[0]}, one level too deep. {LAYOUT}")


def _files_by_class(folder: Path) -> dict[str, list[Path]]:
    """Two folders whose names differ only in how their accents are stored are one class."""
    classes: dict[str, list[Path]] = defaultdict(list)
    owners: dict[str, str] = {}
    for path in _subfolders(folder):
        name, files = plain(path.name), files_below(path)
        for parent in sorted({file.parent for file in files}):
            if (owner := owners.setdefault(os.path.realpath(parent), name)) != name:
                raise InputError(f"Through a link, the images in {parent} are both {owner} and {name}. Remove it.")
        if files:
            classes[name] += files
    return classes


def read(folder: Path, reading: Reading) -> ImageSet:
    """A folder that holds its images itself, with no folders of them, has no labels."""
    if classes := _files_by_class(folder):
        names = in_order(classes)
        files = [file for name in names for file in classes[name]]
        return from_files(files, [name for name in names for _ in classes[name]], reading)
    if not (files := files_below(folder)):
        raise InputError(f"There are no images in {folder}. {LAYOUT}")
    return from_files(files, None, reading)


def is_flat(folder: Path) -> bool:
    """Whether it has no folders of images that could be classes."""
    return sum(any(_walk(path)) for path in _subfolders(folder)) < 2
