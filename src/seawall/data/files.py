"""Images on disk: single files, class folders and .npz arrays."""

import zipfile
import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from seawall.core.errors import InputError
from seawall.data.images import ImageSet, from_arrays

Shape = tuple[int, int, int]

SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
SPLIT_FOLDERS = {"train": ("train",), "validation": ("val", "valid", "validation"), "test": ("test",)}
GREY_MODES = {"1", "L", "LA", "I", "I;16"}
LONGEST_DEFAULT_SIDE = 224


def _hidden(path: Path) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in path.parts)


def image_files(path: Path) -> list[Path]:
    """A file itself, or the images anywhere below a folder."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_dir():
        return [path]
    found = (file for file in path.rglob("*") if file.suffix.lower() in SUFFIXES and file.is_file())
    return sorted(file for file in found if not _hidden(file.relative_to(path)))


def _open(path: Path) -> Image.Image:
    """As a viewer shows it: upright, on white, with 8 bits a channel."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {error}") from None
    mode = "L" if image.mode in GREY_MODES or image.mode.startswith("I;") else "RGB"
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def read_images(files: Sequence[Path], shape: Shape) -> Tensor:
    """uint8 pixels. An image of another size is scaled to cover `shape`, and cropped in the centre."""
    channels, height, width = shape
    pixels = np.empty((len(files), height, width, channels), np.uint8)
    for row, file in zip(pixels, files, strict=True):
        image = ImageOps.fit(_open(file).convert("L" if channels == 1 else "RGB"), (width, height))
        row[:] = np.asarray(image).reshape(row.shape)
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous()


def usual_shape(files: Sequence[Path]) -> Shape:
    kinds = [(image.mode, image.size) for image in map(_open, files[:: max(1, len(files) // 32)])]
    width, height = Counter(size for _, size in kinds).most_common(1)[0][0]
    shrink = min(1, LONGEST_DEFAULT_SIDE / max(width, height))
    channels = 1 if all(mode == "L" for mode, _ in kinds) else 3
    return channels, max(1, round(height * shrink)), max(1, round(width * shrink))


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not _hidden(Path(path.name)))


def folder_splits(folder: Path) -> dict[str, Path]:
    """The folder of each split. A folder that holds the classes themselves has the one split "all"."""
    inside = {path.name.lower(): path for path in _subfolders(folder)}
    splits = {split: inside[name] for split, names in SPLIT_FOLDERS.items() for name in names if name in inside}
    return {split: path for split, path in splits.items() if _subfolders(path)} or {"all": folder}


def read_class_folders(folder: Path, shape: Shape | None) -> ImageSet:
    classes = {path.name: files for path in _subfolders(folder) if (files := image_files(path))}
    if not classes:
        raise InputError(f"There are no images in {folder}. It needs one folder of images for each class.")
    names = sorted(classes, key=int) if all(map(str.isdecimal, classes)) else list(classes)
    files = [file for name in names for file in classes[name]]
    labels = [label for label, name in enumerate(names) for _ in classes[name]]
    return ImageSet(read_images(files, shape or usual_shape(files)), torch.tensor(labels), tuple(names), True)


def _open_arrays(path: Path) -> np.lib.npyio.NpzFile:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a whole .npz file. Give a data set's name, a folder or an .npz file.")
    arrays: np.lib.npyio.NpzFile = np.load(path)
    return arrays


def array_splits(path: Path) -> dict[str, str]:
    """The ending that each split's `x` and `y` have in an .npz file."""
    endings = {"train": "_train", "validation": "_val", "test": "_test", "all": ""}
    with _open_arrays(path) as arrays:
        splits = {split: end for split, end in endings.items() if f"x{end}" in arrays and f"y{end}" in arrays}
        if not splits:
            raise InputError(f"{path} needs x and y, or x_train, y_train, x_test and y_test. It has {arrays.files}.")
    return splits


def read_arrays(path: Path, ending: str) -> ImageSet:
    with _open_arrays(path) as arrays:
        try:
            pixels, labels, names = arrays[f"x{ending}"], arrays[f"y{ending}"], arrays.get("classes", ())
        except (ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"Cannot read the arrays in {path}: {error}") from None
    return from_arrays(pixels, labels, tuple(map(str, names)))
