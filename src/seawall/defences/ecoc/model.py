"""Error-correcting output code ensembles (Philippon and Gagné, 2023)."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from seawall.defences.ecoc import diversity
from seawall.defences.ecoc.codes import check_code
from seawall.models.surfaces import LINEAR, Scores, Surface
from seawall.nets.grouped import Ensemble
from seawall.runtime.errors import InputError


class Member(nn.Module):
    """A network, and the columns of the code that it learns."""

    columns: Tensor

    def __init__(self, network: nn.Module, columns: Tensor) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("columns", columns.clone())

    def forward(self, pixels: Tensor) -> Tensor:
        bits: Tensor = self.network(pixels)
        return bits


def hinge_loss(bits: Tensor, codewords: Tensor) -> Tensor:
    """Equation (1), summed over the bits: (batch, bits) to (batch,)."""
    return (1 - bits * codewords).relu().sum(1)


class ECOC(Ensemble):
    """ECOC(N, K): a (classes, N) code, and N / K networks that each give K bits."""

    def __init__(self, networks: Sequence[nn.Module], code: Tensor, alike: bool = False) -> None:
        code = check_code(code)
        if not networks or code.shape[1] % len(networks):
            raise InputError(f"{len(networks)} networks cannot share {code.shape[1]} bits equally.")
        members = map(Member, networks, code.chunk(len(networks), dim=1))
        super().__init__(members, alike, one_output_each=len(networks) == code.shape[1])

    @property
    def code(self) -> Tensor:
        return torch.cat([member.get_buffer("columns") for member in self.members], dim=1)

    def bits(self, pixels: Tensor) -> Tensor:
        return self.each_output(pixels).transpose(0, 1).flatten(1)

    def decode(self, bits: Tensor) -> Tensor:
        """Equation (2). The prediction (3) is the largest score."""
        return bits.tanh() @ self.code.T

    def forward(self, pixels: Tensor) -> Tensor:
        return self.decode(self.bits(pixels))

    def describe_defence(self, clean: Tensor, attacked: Tensor, labels: Tensor) -> dict[str, Any]:
        return {"ecoc": diversity.describe(list(self.members), self.code, clean, attacked, labels)}

    def surfaces(self) -> Mapping[str, Surface]:
        return {
            # A margin against one target reads only the bits that separate the two codewords. This surface pushes
            # each of them at full strength until it flips, and then lets go.
            "separating bits": self._surface(lambda margins: torch.where(margins > 0, margins, margins.tanh())),
            "soft decoder": self._surface(lambda margins: (margins / 3).tanh()),
            LINEAR: self._surface(lambda margins: margins),
        }

    def _surface(self, squash: Callable[[Tensor], Tensor]) -> Surface:
        def surface(pixels: Tensor, labels: Tensor) -> Scores:
            bits, code = self.bits(pixels), self.code
            truth = code[labels]
            return Scores((squash(bits * truth) * truth) @ code.T, self.decode(bits.detach()))

        return surface
