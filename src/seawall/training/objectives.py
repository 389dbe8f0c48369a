"""Objectives: what training minimises, and the attack that makes adversarial examples for it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from seawall.attacks import losses
from seawall.attacks.engine import Attack, Engine, Keep, Loss, Rows
from seawall.attacks.steps import Fixed
from seawall.models.surfaces import Classifier, own_surface
from seawall.nets.frozen import frozen
from seawall.nets.grouped import Ensemble
from seawall.runtime.devices import evaluating
from seawall.runtime.errors import InputError, require_positive
from seawall.threats.linf import Linf
from seawall.threats.threat import Threat
from seawall.training.settings import KEY, require_at_most

MOST_ATTACK_STEPS = 10_000


@dataclass(frozen=True)
class Batch:
    """The images of one training step.

    Attributes:
        pixels: (batch, channels, height, width) floats in [0, 1], already augmented.
        labels: The class of each image.
        generator: The step's random stream. A loss that draws from it is the same after a resume.
        strength: The share of eps in force. It grows from 0 to 1 during a recipe's `eps_warmup`.
        last_loss: The same learner's loss on the batch before.
    """

    pixels: Tensor
    labels: Tensor
    generator: torch.Generator | None = None
    strength: float = 1.0
    last_loss: float = float("inf")


def split_batch(batch: Batch, count: int, learners: int = 1) -> list[Batch]:
    """Into `count` pieces, each with some rows of every learner."""
    pixels, labels = (part.unflatten(0, (learners, -1)).tensor_split(count, 1) for part in (batch.pixels, batch.labels))
    pieces = zip(pixels, labels, strict=True)
    return [replace(batch, pixels=x.flatten(0, 1), labels=y.flatten()) for x, y in pieces if y.numel()]


class Objective(ABC):
    """What training minimises. Subclass it as a frozen dataclass, and write `losses`.

    Each field that holds a number, a bool, text or a tuple of them is a setting of the recipe. A field that holds an
    `Adversary` or a threat adds `eps` and `norm`, and training then keeps the checkpoint that is most robust to it.

    Attributes:
        stackable: Whether `losses` does nothing with a learner but call it. If so, a GPU trains an ensemble's members
            as one computation.
    """

    stackable: ClassVar[bool] = False

    def learners(self, model: nn.Module) -> list[nn.Module]:
        """The parts that train apart from each other: an ensemble's members, or else the whole model.

        Args:
            model: The model that is being trained.
        """
        return list(model.members) if isinstance(model, Ensemble) else [model]

    @abstractmethod
    def losses(self, learner: nn.Module, batch: Batch) -> Iterator[Tensor]:
        """Yield terms that add up to the batch's mean loss. Each is backpropagated and freed before the next is made.

        Args:
            learner: One of `learners`, in train mode.
            batch: Its images for this step.
        """

    def backward(self, loss: Tensor) -> None:
        """Backpropagate one term.

        Args:
            loss: The term.
        """
        torch.autograd.backward(loss)


@dataclass(frozen=True)
class Adversary:
    """The PGD attack that makes training examples, from a random start.

    Attributes:
        threat: The norm and the eps, from `make_threat`.
        steps: The number of gradient steps. Its setting is `attack_steps`.
        step_size: The length of a step, as a share of eps.
    """

    threat: Threat
    steps: int = field(metadata={KEY: "attack_steps"})
    step_size: float

    def __post_init__(self) -> None:
        require_positive(attack_steps=self.steps, step_size=self.step_size)
        require_at_most(MOST_ATTACK_STEPS, attack_steps=self.steps)

    def start(self, batch: Batch) -> Tensor:
        """A random point within eps of each image.

        Args:
            batch: The images. Its `strength` scales eps.
        """
        return self.threat.scaled(batch.strength).sample(batch.pixels, batch.generator)

    def perturb(
        self,
        learner: nn.Module,
        batch: Batch,
        loss: Loss = losses.cross_entropy,
        *,
        scores: Classifier | None = None,
        start: Tensor | None = None,
    ) -> Tensor:
        """The batch's adversarial examples.

        Args:
            learner: The network to attack. It is in eval mode meanwhile, and its weights gather no gradient.
            batch: The images. Its `strength` scales eps.
            loss: What the attack raises: `loss(scores, labels, targets)` gives a number for each image, and `targets`
                is None here.
            scores: A function of the pixels to attack in place of the learner's whole output.
            start: The first point, in place of a random one.
        """
        attack = Attack(loss, Fixed(self.step_size), self.steps, Keep.LAST)
        rows = Rows(batch.pixels, batch.labels, start=self.start(batch) if start is None else start)
        engine = Engine(self.threat.scaled(batch.strength), batch.generator, len(batch.labels))
        with evaluating(learner), frozen(learner.modules()):
            return engine.run(attack, own_surface(learner if scores is None else scores), rows).point


@dataclass(frozen=True)
class CrossEntropy(Objective):
    """The cross-entropy of the scores.

    Attributes:
        adversary: With one, the loss is taken on its examples, which is PGD training (Madry et al., 2018).
    """

    adversary: Adversary | None = None
    stackable = True

    def losses(self, learner: nn.Module, batch: Batch) -> Iterator[Tensor]:
        pixels = self.adversary.perturb(learner, batch) if self.adversary else batch.pixels
        yield functional.cross_entropy(learner(pixels), batch.labels)


@dataclass(frozen=True)
class ForProofs(Objective):
    """An objective on interval bounds. It trains in float32, and its checks count the images that are proved.

    Attributes:
        threat: The Linf threat that the bounds cover.
        loss_cap: No image's loss passes this, so the model spends little on images that it cannot prove.
        centre_weight: The weight of a plain loss at the centre of the bounds, which still learns from those images.
    """

    threat: Threat
    loss_cap: float = 3.0
    centre_weight: float = 0.3

    def __post_init__(self) -> None:
        require_positive(loss_cap=self.loss_cap)
        if not self.centre_weight >= 0:
            raise InputError("centre_weight must not be negative.")
        if not isinstance(self.threat, Linf):
            raise InputError("Training for proofs takes the Linf norm alone: intervals are too loose in any other.")

    def combined(self, worst: Tensor, central: Tensor, batch: Batch) -> Tensor:
        """The two losses as one. The cap is that of Zhang and Sabuncu (2018), and comes in as eps grows.

        Args:
            worst: A cross-entropy for each image, at the worst scores that the bounds allow.
            central: The same at the centre of the bounds.
            batch: The images.
        """
        cap = self.loss_cap / batch.strength
        return self.centre_weight * central - cap * torch.expm1(-worst / cap)
