"""The ECOC paper's guided random search for a code (section 3.2)."""

import math
import time

import torch
from torch import Tensor

from seawall.defences.ecoc.codes import Distances, check_size, distances, distinct_columns, plotkin_bound
from seawall.runtime.errors import InputError, require_positive
from seawall.runtime.seeds import stream

PAPER_THRESHOLDS = {16: Distances(8, 3, 3), 32: Distances(16, 2, 1), 64: Distances(32, 1, 1)}
DRAWS = 4096
# The limit where no time is given, so that a busy machine finds the same code.
MOST_ROUNDS = 60_000


def search_code(
    classes: int, bits: int, wanted: Distances | None = None, seed: int = 0, seconds: float | None = None
) -> Tensor:
    """Draw rows that satisfy (4), then replace random rows until (5) and (6) hold too."""
    check_size(classes, bits)
    require_positive(seconds=seconds)
    if wanted is None and bits not in PAPER_THRESHOLDS:
        raise InputError(f"The paper gives thresholds for 16, 32 and 64 bits. Give your own for {bits} bits.")
    wanted = Distances(*(wanted or PAPER_THRESHOLDS[bits]))
    _check_possible(classes, bits, wanted)
    generator = stream(seed)
    deadline, rounds = (time.monotonic() + seconds, math.inf) if seconds else (math.inf, MOST_ROUNDS)
    code = torch.empty(0, bits)
    while time.monotonic() < deadline and (rounds := rounds - 1) >= 0:
        offers = torch.randint(2, (DRAWS, bits), generator=generator) * 2.0 - 1
        fitting = offers[(offers @ code.T <= bits - 2 * wanted.rows).all(1)]
        code = torch.cat([code, fitting[:1]])
        if len(code) == classes and _acceptable(code, wanted):
            return code
        if len(code) == classes or not len(fitting):
            code = code[torch.randperm(len(code), generator=generator)[1:]]
    limit = f"{seconds:g} seconds" if seconds else f"{MOST_ROUNDS:,} rounds"
    raise InputError(
        f"The random search found no {classes} x {bits} code with distances {tuple(wanted)} in {limit}. "
        "Lower the thresholds, add bits, or use the default designer."
    )


def _acceptable(code: Tensor, wanted: Distances) -> bool:
    varied = bool((code != code[0]).any(0).all())
    return varied and all(have >= need for have, need in zip(distances(code), wanted, strict=True))


def _check_possible(classes: int, bits: int, wanted: Distances) -> None:
    if wanted.rows < 1 or min(wanted) < 0:
        reason = "the row distance must be at least 1, and the others at least 0"
    elif wanted.rows > plotkin_bound(classes, bits):
        reason = f"the Plotkin bound limits the row distance to {plotkin_bound(classes, bits)}"
    elif wanted.columns + wanted.complements > classes:
        reason = f"the column and complement distances cannot add up to more than {classes}"
    elif wanted.columns and wanted.complements and bits > distinct_columns(classes):
        reason = f"there are only {distinct_columns(classes)} distinct columns"
    else:
        return
    raise InputError(f"No {classes} x {bits} code has distances {tuple(wanted)}: {reason}.")
