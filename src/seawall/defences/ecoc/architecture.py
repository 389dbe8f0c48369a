"""An ECOC ensemble's settings, and the model that they describe."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from seawall.defences.ecoc.code_design import design_code
from seawall.defences.ecoc.code_search import search_code
from seawall.defences.ecoc.codes import read_code
from seawall.defences.ecoc.model import ECOC
from seawall.defences.ecoc.objectives import RegAdvT
from seawall.runtime.errors import InputError, require_positive
from seawall.training.architecture import Architecture
from seawall.training.networks import Networks
from seawall.training.phase import Phase
from seawall.training.settings import DERIVED

SEARCHES = "designed", "random"


@lru_cache(maxsize=16)
def _found_code(search: str, classes: int, bits: int, seed: int) -> Tensor:
    return (design_code if search == "designed" else search_code)(classes, bits, seed=seed)


@dataclass(frozen=True)
class OutputCode(Architecture):
    bits: int = 16  # N of ECOC(N, K)
    heads: int = 1  # K of ECOC(N, K): the bits that share one trunk
    code: str = "designed"  # or "random", the paper's search, or the path of a matrix
    codewords: tuple[str, ...] = field(default=(), metadata={DERIVED: True})  # one string of 0 and 1 for each class
    kind = "ecoc"

    def __post_init__(self) -> None:
        require_positive(bits=self.bits, heads=self.heads)
        if set("".join(self.codewords)) - {"0", "1"} or len(set(map(len, self.codewords))) > 1:
            raise InputError("The codewords must be strings of 0 and 1, all of one length.")

    def resolved(self, classes: int, seed: int) -> Self:
        code = _found_code(self.code, classes, self.bits, seed) if self.code in SEARCHES else self._read_code()
        return replace(self, codewords=tuple("".join(map(str, row)) for row in (code > 0).int().tolist()))

    def _read_code(self) -> Tensor:
        return read_code(Path(self.code).expanduser())

    def build(self, networks: Networks) -> nn.Module:
        if len(self.codewords) != networks.classes:
            raise InputError(
                f"The code ({self.code}) has {len(self.codewords)} rows, but the data has {networks.classes} classes."
            )
        code = torch.tensor([[int(bit) for bit in word] for word in self.codewords])
        members, left_over = divmod(code.shape[1], self.heads)
        if left_over:
            raise InputError(
                f"ECOC({code.shape[1]}, {self.heads}) cannot be built: heads must divide the number of bits."
            )
        return ECOC(networks.make(members, outputs=self.heads, heads=self.heads), code, networks.alike)

    def unused_settings(self, phases: Sequence[Phase]) -> set[str]:
        unused = set()
        if self.code not in SEARCHES and self._read_code().shape[1] != self.bits:
            unused.add("bits")  # the file's matrix decides
        if isinstance(phases[0].objective, RegAdvT):
            unused.add("shared_order")  # the members share one batch anyway
        return unused
