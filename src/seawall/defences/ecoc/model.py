"""The ECOC ensemble as a PyTorch module."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from seawall.defences.ecoc import diversity
from seawall.defences.ecoc.codes import check_code
from seawall.models.surfaces import LINEAR, Scores, Surface
from seawall.nets.grouped import Ensemble, Stack
from seawall.runtime.errors import InputError


class Member(nn.Module):
    """A network, and the columns of the code that it learns. Where it stacks several, each has its own rows."""

    columns: Tensor

    def __init__(self, network: nn.Module, columns: Tensor, stacked: int = 1) -> None:
        super().__init__()
        self.network, self.stacked = network, stacked
        self.register_buffer("columns", columns.clone())

    def forward(self, pixels: Tensor) -> Tensor:
        bits: Tensor = self.network(pixels)
        return bits

    def balancing_weights(self) -> Tensor:
        """A weight for each entry of `columns`, so that the two sides of a column weigh the same in all."""
        columns = torch.unflatten(self.columns, 0, (self.stacked, -1))
        return (1 + columns * columns.mean(1, keepdim=True)).reciprocal().flatten(0, 1)


def hinge_loss(bits: Tensor, codewords: Tensor) -> Tensor:
    """The ECOC paper's equation (1), summed over the bits: one loss for each image.

    Args:
        bits: The networks' outputs, as (batch, bits).
        codewords: The -1 and +1 of each image's class, in the same shape.
    """
    return (1 - bits * codewords).relu().sum(1)


def _varies(batches: list[Tensor]) -> Tensor:
    flags = torch.cat(batches)
    return flags.any(0) & ~flags.all(0)


class ECOC(Ensemble):
    """ECOC(N, K): networks that each give K of a code's N bits. It maps pixels to class scores.

    Args:
        networks: N / K modules from pixels to (batch, K).
        code: A (classes, N) matrix of -1 and +1, or of 0 and 1, such as `seawall.design_code` gives.
        alike: A promise that the networks differ in their weights alone and draw no random numbers, so that they can
            run as one computation.
    """

    def __init__(self, networks: Sequence[nn.Module], code: Tensor, alike: bool = False) -> None:
        code = check_code(code)
        if not networks or code.shape[1] % len(networks):
            raise InputError(f"{len(networks)} networks cannot share {code.shape[1]} bits equally.")
        members = map(Member, networks, code.chunk(len(networks), dim=1), strict=True)
        super().__init__(members, alike, one_output_each=len(networks) == code.shape[1])

    @property
    def code(self) -> Tensor:
        """The (classes, N) matrix of -1 and +1."""
        return torch.cat([member.get_buffer("columns") for member in self.members], dim=1)

    def bits(self, pixels: Tensor) -> Tensor:
        """The members' outputs, as (batch, N).

        Args:
            pixels: A batch of images in [0, 1].
        """
        return self.each_output(pixels).transpose(0, 1).flatten(1)

    def decode(self, bits: Tensor) -> Tensor:
        """The class scores of the paper's equation (2): the tanh of the bits, correlated with each codeword.

        Args:
            bits: What `bits` returned.
        """
        return bits.tanh() @ self.code.T

    def forward(self, pixels: Tensor) -> Tensor:
        return self.decode(self.bits(pixels))

    def as_one_member(self, stack: Stack, numbers: Sequence[int]) -> tuple[nn.Module, int]:
        # Each member's labels point to its own rows of the joined columns.
        columns = [self.members[number].get_buffer("columns") for number in numbers]
        return Member(stack, torch.cat(columns), len(numbers)), len(columns[0])

    def training_warnings(self, batches: Iterable[tuple[Tensor, Tensor]]) -> list[str]:
        """A warning if some bits give one answer for every image, though their labels vary.

        Args:
            batches: Validation pixels, with their labels.
        """
        answers, truths = [], []
        for pixels, labels in batches:
            answers.append(self.bits(pixels) > 0)
            truths.append(self.code[labels] > 0)
            if _varies(answers).all():
                return []
        stuck = int((_varies(truths) & ~_varies(answers)).sum())
        return [f"{stuck} of the code's bits collapsed: each gives one answer for every image."] if stuck else []

    def describe_defence(self, clean: Tensor, attacked: Tensor, labels: Tensor) -> dict[str, Any]:
        """What the audit stores for this defence's section of the report, as plain JSON values.

        Args:
            clean: The audited images.
            attacked: Each one's counterexample, or the image itself where there is none.
            labels: Their classes.
        """
        return {"ecoc": diversity.describe(list(self.members), self.code, clean, attacked, labels)}

    def surfaces(self) -> Mapping[str, Surface]:
        """Other scores to guide an attack: the bits that separate two codewords, a softer decoder and a linear one."""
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
