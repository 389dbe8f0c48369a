"""Code matrices: one row of -1 and +1 for each class, one column for each binary classifier."""

import csv
import math
import re
from pathlib import Path
from statistics import multimode
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from seawall.runtime.errors import InputError

MOST_CLASSES = 10_000
MOST_BITS = 1_024


class Distances(NamedTuple):
    """The smallest Hamming distances of equations (4), (5) and (6)."""

    rows: int
    columns: int
    complements: int

    @property
    def correctable(self) -> int:
        """How many wrong bits the code is sure to correct."""
        return (self.rows - 1) // 2


def _pair_distances(vectors: Tensor) -> Tensor:
    return torch.pdist(vectors.float(), p=0) if len(vectors) > 1 else torch.tensor([vectors.shape[1] / 2])


def distances(code: Tensor) -> Distances:
    columns = _pair_distances(code.T)
    return Distances(int(_pair_distances(code).min()), int(columns.min()), int(len(code) - columns.max()))


def plotkin_bound(classes: int, bits: int) -> int:
    """No code has a larger row distance: a column separates at most a quarter of classes squared pairs."""
    return bits * (classes**2 // 4) // math.comb(classes, 2)


def distinct_columns(classes: int) -> int:
    """The number of ways to split the classes in two."""
    return (1 << (classes - 1)) - 1


def check_size(classes: int, bits: int) -> None:
    for name, value, least, most in ("classes", classes, 2, MOST_CLASSES), ("bits", bits, 1, MOST_BITS):
        if not isinstance(value, int | np.integer) or not least <= value <= most:
            raise InputError(f"A code needs a whole number of {name} from {least} to {most:,}, not {value}.")
    if bits < (needed := math.ceil(math.log2(classes))):
        raise InputError(f"{bits} bits cannot tell {classes} classes apart. Use at least {needed}.")


def check_code(matrix: Any) -> Tensor:
    """A usable code as floats. The entries may be -1 and +1, or 0 and 1."""
    code = torch.as_tensor(matrix).float()
    if code.ndim != 2:
        raise InputError(f"A code is a (classes, bits) matrix, but this has shape {tuple(code.shape)}.")
    check_size(*code.shape)
    if not (code.abs() == 1).all() and not ((code == 0) | (code == 1)).all():
        raise InputError(f"A code holds -1 and +1, or 0 and 1, but this holds {code.unique().tolist()[:6]}.")
    code = torch.where(code > 0, 1.0, -1.0)
    if constant := (code == code[0]).all(0).nonzero().flatten().tolist():
        raise InputError(f"Column {constant[0] + 1} of the code is constant, so its classifier has nothing to learn.")
    if len(code.unique(dim=0)) < len(code):
        raise InputError("Two rows of the code are equal, so their classes cannot be told apart.")
    return code


def read_code(path: Path) -> Tensor:
    """From a .npy file, or from text with a line of numbers for each class."""
    try:
        if path.suffix.lower() == ".npy":
            return check_code(np.load(path).astype(np.float32))
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except InputError:
        raise
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"Cannot read the code in {path}, which must be .npy or UTF-8 text: {error}") from None
    rows: dict[int, list[float]] = {}
    for number, line in enumerate(lines, start=1):
        cells = next(csv.reader([re.sub(r"[;\s]", ",", line.replace("\N{MINUS SIGN}", "-"))]), [])
        try:
            if row := [float(cell) for cell in cells if cell]:
                rows[number] = row
        except ValueError:
            raise InputError(f"{path}, line {number}: expected numbers alone, with no names: {line[:60]!r}") from None
    if not rows:
        raise InputError(f"{path} is empty. A code has a line of numbers for each class.")
    usual = max(multimode(map(len, rows.values())))
    for number, row in rows.items():
        if len(row) != usual:
            fault = "An entry is missing, or a cell is empty." if len(row) < usual else "Remove the extra ones."
            raise InputError(f"{path}, line {number} has {len(row)} entries, but other lines have {usual}. {fault}")
    return check_code(list(rows.values()))


def format_code(code: Tensor) -> str:
    return "".join(",".join(map(str, row)) + "\n" for row in code.int().tolist())
