"""Images in an .npz file."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from seawall.data import limits
from seawall.data.images import ImageSet, from_chunks
from seawall.data.names import as_names
from seawall.runtime.errors import InputError
from seawall.runtime.spool import rows_per_chunk

ENDINGS = {"train": "_train", "validation": "_val", "test": "_test", "all": ""}


def _open(path: Path) -> np.lib.npyio.NpzFile:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a whole .npz file. Give a data set's name, a folder, or .npz or .parquet.")
    arrays: np.lib.npyio.NpzFile = np.load(path)
    return arrays


def splits(path: Path) -> dict[str, str]:
    """The ending that each split's `x` and `y` have."""
    with _open(path) as arrays:
        found = {split: end for split, end in ENDINGS.items() if {f"x{end}", f"y{end}"} <= set(arrays.files)}
        if not found:
            raise InputError(f"{path} needs x and y, or x_train, y_train, x_test and y_test. It has {arrays.files}.")
    return found


def _chunks(file: IO[bytes]) -> Iterator[np.ndarray]:
    """NumPy would read the whole array at once."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    (count, *shape), by_columns, dtype = read_header(file)
    limits.check_size(count, tuple(shape))
    row_bytes = math.prod(shape) * dtype.itemsize
    size = max(1, count) if by_columns else rows_per_chunk(row_bytes)
    for start in range(0, count, size):
        rows = min(size, count - start)
        yield np.frombuffer(file.read(rows * row_bytes), dtype).reshape(
            (rows, *shape), order="F" if by_columns else "C"
        )


def read(path: Path, ending: str) -> ImageSet:
    with _open(path) as arrays, zipfile.ZipFile(path) as archive:
        try:
            with archive.open(f"x{ending}.npy") as file:
                labels, names = arrays[f"y{ending}"], arrays.get("classes", ())
                return from_chunks(_chunks(file), labels, as_names(np.ravel(names)))
        except InputError:
            raise
        except (ValueError, KeyError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"Cannot read the arrays in {path}: {error}") from None
