"""Images in folders: one for each class, with or without a folder for each split above them."""

import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path

import torch

from seawall.data.decoding import Shape, read_images, usual_shape
from seawall.data.images import ImageSet
from seawall.runtime.errors import InputError

# Pillow has no reader for HEIC. It is listed so that such photos get an error, and are not passed over.
SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".jp2", ".ppm", ".pgm", ".heic", ".heif"),
}
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def plain(name: str) -> str:
    """macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name)


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    distinct = set(names)
    return tuple(sorted(distinct, key=int if all(map(str.isdecimal, distinct)) else str))


def _hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def files_below(path: Path, suffixes: set[str] = SUFFIXES) -> list[Path]:
    """A file itself, or the files with these suffixes anywhere below a folder."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_dir():
        return [path]
    found, visited = [], set()
    for folder, subfolders, names in os.walk(path, followlinks=True):
        visited.add(Path(folder).resolve())
        subfolders[:] = [n for n in subfolders if not _hidden(n) and Path(folder, n).resolve() not in visited]
        found += [(folder, name) for name in names if not _hidden(name) and name[name.rfind(".") :].lower() in suffixes]
    return [Path(*parts) for parts in sorted(found, key=lambda parts: tuple(map(plain, parts)))]


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not _hidden(path.name))


def splits(folder: Path) -> dict[str, Path]:
    """The folder of each split. A folder that holds the classes themselves has the one split "all"."""
    named = {SPLIT_NAMES.get(path.name.lower()): path for path in _subfolders(folder)}
    found = {split: path for split, path in named.items() if split and _subfolders(path)}
    others = [path for path in _subfolders(folder) if path.name.lower() not in SPLIT_NAMES]
    if len(found) == 1 and (other := next(filter(files_below, others), None)):
        (path,) = found.values()
        raise InputError(f"{path} could be a split, or a class like {other.name}. Name it as the data, or rename it.")
    return found or {"all": folder}


def read(folder: Path, shape: Shape | None) -> ImageSet:
    classes = {plain(path.name): files for path in _subfolders(folder) if (files := files_below(path))}
    if not classes:
        raise InputError(f"There are no images in {folder}. It needs one folder of images for each class.")
    names = in_order(classes)
    files = [file for name in names for file in classes[name]]
    labels = [label for label, name in enumerate(names) for _ in classes[name]]
    return ImageSet(read_images(files, shape or usual_shape(files)), torch.tensor(labels), names, True)
