"""Objectives: what each method perturbs, and what it minimises."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from seawall.attacks import losses
from seawall.attacks.engine import Attack, Engine, Keep, Loss, Rows
from seawall.attacks.steps import Fixed
from seawall.defences.ecoc.model import ECOC, Member, hinge_loss
from seawall.models.surfaces import Classifier, own_surface
from seawall.nets.frozen import frozen
from seawall.nets.grouped import Ensemble
from seawall.runtime.devices import evaluating
from seawall.threats.threat import Threat


@dataclass(frozen=True)
class Batch:
    pixels: Tensor
    labels: Tensor
    generator: torch.Generator | None = None
    strength: float = 1.0  # the share of eps in force, as it warms up
    last_loss: float = float("inf")  # of the same learner, on the batch before

    def cut(self, count: int, learners: int = 1) -> list["Batch"]:
        """Into pieces, each with some rows of every learner."""
        pixels, labels = (
            part.unflatten(0, (learners, -1)).tensor_split(count, 1) for part in (self.pixels, self.labels)
        )
        pieces = zip(pixels, labels, strict=True)
        return [replace(self, pixels=x.flatten(0, 1), labels=y.flatten()) for x, y in pieces if y.numel()]


class Objective(Protocol):
    def learners(self, model: nn.Module) -> list[nn.Module]:
        """The parts of the model that train apart from each other."""

    def losses(self, learner: nn.Module, batch: Batch) -> Iterator[Tensor]:
        """Terms that add up to the batch's mean loss. Each is backpropagated and freed before the next is made."""


@dataclass(frozen=True)
class Adversary:
    """The PGD that makes training examples."""

    threat: Threat
    steps: int
    step_size: float  # a share of eps

    def start(self, batch: Batch) -> Tensor:
        return self.threat.scaled(batch.strength).sample(batch.pixels, batch.generator)

    def perturb(
        self, learner: nn.Module, scores: Classifier, loss: Loss, batch: Batch, start: Tensor | None = None
    ) -> Tensor:
        attack = Attack(loss, Fixed(self.step_size), self.steps, Keep.LAST)
        rows = Rows(batch.pixels, batch.labels, start=self.start(batch) if start is None else start)
        engine = Engine(self.threat.scaled(batch.strength), batch.generator, len(batch.labels))
        with evaluating(learner), frozen(learner.modules()):
            return engine.run(attack, own_surface(scores), rows).point


class Separately:
    def learners(self, model: nn.Module) -> list[nn.Module]:
        return list(model.members) if isinstance(model, Ensemble) else [model]


@dataclass(frozen=True)
class CrossEntropy(Separately):
    """Plain training or, with an adversary, PGD training (Madry et al., 2018)."""

    adversary: Adversary | None = None

    def losses(self, learner: nn.Module, batch: Batch) -> Iterator[Tensor]:
        pixels = batch.pixels
        if self.adversary:
            pixels = self.adversary.perturb(learner, learner, losses.cross_entropy, batch)
        yield functional.cross_entropy(learner(pixels), batch.labels)


@dataclass(frozen=True)
class Trades(Separately):
    """TRADES (Zhang et al., 2019): clean cross-entropy, plus `beta` times the divergence that an attack can cause."""

    adversary: Adversary
    beta: float

    def losses(self, learner: nn.Module, batch: Batch) -> Iterator[Tensor]:
        clean = learner(batch.pixels)

        def divergence(scores: Tensor, reference: Tensor) -> Tensor:
            logs = scores.log_softmax(1), reference.log_softmax(1)
            return functional.kl_div(*logs, reduction="none", log_target=True).sum(1)

        pixels = self.adversary.perturb(learner, learner, lambda scores, *_: divergence(scores, clean.detach()), batch)
        yield functional.cross_entropy(clean, batch.labels) + self.beta * divergence(learner(pixels), clean).mean()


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


def _hinge(bits: Classifier, pixels: Tensor, codewords: Tensor, screen: bool) -> Tensor:
    """The mean of equation (1)."""
    rows = _short_of_margin(bits, pixels, codewords) if screen else slice(None)
    return hinge_loss(bits(pixels[rows]), codewords[rows]).sum() / len(pixels)


def _may_screen(member: nn.Module, batch: Batch) -> bool:
    if batch.last_loss >= SCREEN_BELOW or not batch.pixels.is_cpu:
        return False
    # With these layers, a second pass over fewer images would compute something else.
    return not any(isinstance(module, _BatchNorm | _DropoutNd) for module in member.modules())


@dataclass(frozen=True)
class Hinge(Separately):
    """Each ECOC member learns its own bits."""

    def losses(self, learner: nn.Module, batch: Batch) -> Iterator[Tensor]:
        assert isinstance(learner, Member)
        yield _hinge(learner, batch.pixels, learner.columns[batch.labels], _may_screen(learner, batch))


@dataclass(frozen=True)
class IndAdvT(Separately):
    """Each bit trains on perturbations made against that bit alone (section 3.3)."""

    adversary: Adversary
    # The paper attacks the hinge loss, which never moves a confident bit. The linear loss does.
    linear_attack: bool = True

    def losses(self, learner: nn.Module, batch: Batch) -> Iterator[Tensor]:
        assert isinstance(learner, Member)
        for column in range(learner.columns.shape[1]):
            yield self._one_bit(learner, slice(column, column + 1), batch)

    def _one_bit(self, member: Member, column: slice, batch: Batch) -> Tensor:
        def bit(pixels: Tensor) -> Tensor:
            output: Tensor = member(pixels)[:, column]
            return output

        def loss(bits: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
            truth = member.columns[labels, column]
            return -(bits * truth).sum(1) if self.linear_attack else hinge_loss(bits, truth)

        truth, screen = member.columns[batch.labels, column], _may_screen(member, batch)
        start = self.adversary.start(batch)
        # An attack on the hinge loss never leaves a start that is past the margin, so such a row needs no attack.
        rows = _short_of_margin(bit, start, truth) if screen and not self.linear_attack else slice(None)
        needed = replace(batch, pixels=batch.pixels[rows], labels=batch.labels[rows])
        points = self.adversary.perturb(member, bit, loss, needed, start[rows])
        return len(points) / len(start) * _hinge(bit, points, truth[rows], screen and self.linear_attack)


@dataclass(frozen=True)
class RegAdvT:
    """All members train on the same perturbations, made against the decoder (Song et al., 2021)."""

    adversary: Adversary

    def learners(self, model: nn.Module) -> list[nn.Module]:
        return [model]

    def losses(self, learner: nn.Module, batch: Batch) -> Iterator[Tensor]:
        assert isinstance(learner, ECOC)
        pixels = self.adversary.perturb(learner, learner, losses.cross_entropy, batch)
        for member in learner.members:
            yield _hinge(member, pixels, member.get_buffer("columns")[batch.labels], screen=False)
