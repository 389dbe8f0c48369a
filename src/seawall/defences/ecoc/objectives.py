"""What ECOC's members minimise: the hinge loss, on clean images or on adversarial examples, or a bound."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from seawall.defences.ecoc.model import ECOC, Member, hinge_loss
from seawall.models.surfaces import Classifier
from seawall.training.intervals import last_layer_inputs
from seawall.training.objectives import Adversary, Batch, ForProofs, Objective

# Below this loss per image, most images are past the margin, and a forward pass that finds the others pays for itself.
SCREEN_BELOW = 0.4
# The convolution library compiles a kernel for each batch size, so sizes are kept few.
SIZE_STEP = 4


@torch.no_grad()
def _short_of_margin(bits: Classifier, pixels: Tensor, codewords: Tensor) -> Tensor:
    """The rows that matter. An image past the margin has no gradient, so leaving it out changes nothing."""
    shortfall = hinge_loss(bits(pixels), codewords)
    needed = -(-max(1, int(shortfall.count_nonzero())) // SIZE_STEP) * SIZE_STEP
    return shortfall.argsort(descending=True)[:needed]


def _hinge(bits: Classifier, pixels: Tensor, codewords: Tensor, screen: bool, weights: Tensor | None = None) -> Tensor:
    """The mean of equation (1), with a weight for each image."""
    rows = _short_of_margin(bits, pixels, codewords) if screen else slice(None)
    losses = hinge_loss(bits(pixels[rows]), codewords[rows])
    return (losses if weights is None else losses * weights[rows]).sum() / len(pixels)


def _may_screen(member: nn.Module, batch: Batch) -> bool:
    if batch.last_loss >= SCREEN_BELOW or not batch.pixels.is_cpu:
        return False
    # With these layers, a second pass over fewer images would compute something else.
    return not any(isinstance(module, _BatchNorm | _DropoutNd) for module in member.modules())


@dataclass(frozen=True)
class Hinge(Objective):
    """Each ECOC member learns its own bits, with the hinge loss."""

    stackable = True

    def losses(self, learner: nn.Module, batch: Batch) -> Iterator[Tensor]:
        assert isinstance(learner, Member)
        yield _hinge(learner, batch.pixels, learner.columns[batch.labels], _may_screen(learner, batch))


@dataclass(frozen=True)
class IndAdvT(Objective):
    """Each bit trains on perturbations made against that bit alone (the ECOC paper's section 3.3).

    Attributes:
        adversary: The attack.
        linear_attack: Attack the bit's value. The paper attacks its hinge loss, which never moves a confident bit.
        stop_at_error: Leave a point where it is once the bit gets it wrong (Zhang et al., 2020). Without this, a bit
            whose two sides look alike does best under a hard threat by ignoring the image.
        balanced: Give the two sides of a bit the same weight in all. Without this, a bit with few classes on one side
            does best by always answering the other.
    """

    adversary: Adversary
    linear_attack: bool = True
    stop_at_error: bool = False
    balanced: bool = False
    stackable = True

    def losses(self, learner: nn.Module, batch: Batch) -> Iterator[Tensor]:
        assert isinstance(learner, Member)
        for column in range(learner.columns.shape[1]):
            yield self._one_bit(learner, slice(column, column + 1), batch)

    def _one_bit(self, member: Member, column: slice, batch: Batch) -> Tensor:
        def bit(pixels: Tensor) -> Tensor:
            output: Tensor = member(pixels)[:, column]
            return output

        def loss(bits: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
            margins = (bits * member.columns[labels, column]).sum(1)
            margins = margins.relu() if self.stop_at_error else margins
            return -margins if self.linear_attack else (1 - margins).relu()

        truth, screen = member.columns[batch.labels, column], _may_screen(member, batch)
        start = self.adversary.start(batch)
        # An attack on the hinge loss never leaves a start that is past the margin, so such a row needs no attack.
        rows = _short_of_margin(bit, start, truth) if screen and not self.linear_attack else slice(None)
        needed = replace(batch, pixels=batch.pixels[rows], labels=batch.labels[rows])
        points = self.adversary.perturb(member, needed, loss, scores=bit, start=start[rows])
        weights = member.balancing_weights()[needed.labels, column.start] if self.balanced else None
        return len(points) / len(start) * _hinge(bit, points, truth[rows], screen and self.linear_attack, weights)


@dataclass(frozen=True)
class RegAdvT(Objective):
    """All members train on the same perturbations, made against the decoder (Song et al., 2021).

    Attributes:
        adversary: The attack, which raises the cross-entropy of the decoded scores.
    """

    adversary: Adversary

    def learners(self, model: nn.Module) -> list[nn.Module]:
        return [model]

    def losses(self, learner: nn.Module, batch: Batch) -> Iterator[Tensor]:
        assert isinstance(learner, ECOC)
        pixels = self.adversary.perturb(learner, batch)
        for member in learner.members:
            yield _hinge(member, pixels, member.get_buffer("columns")[batch.labels], screen=False)


@dataclass(frozen=True)
class WorstCaseBits(ForProofs):
    """Each bit trains on the worst value that intervals allow it."""

    def losses(self, learner: nn.Module, batch: Batch) -> Iterator[Tensor]:
        assert isinstance(learner, Member)
        box, last = last_layer_inputs(learner.network, batch, self.threat)
        central = last(box.centre) * learner.columns[batch.labels]
        worst = central - functional.linear(box.radius, last.weight.abs())
        # Under this logistic loss, the decoder's tanh of a bit is its expected value.
        yield self.combined(functional.softplus(-2 * worst), functional.softplus(-2 * central), batch).sum(1).mean()
