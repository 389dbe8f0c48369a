"""TRADES. PGD training is the cross-entropy objective with an adversary."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional

from seawall.runtime.errors import require_positive
from seawall.training.objectives import Adversary, Batch, Objective


def _divergence(scores: Tensor, reference: Tensor) -> Tensor:
    return functional.kl_div(scores.log_softmax(1), reference.log_softmax(1), reduction="none", log_target=True).sum(1)


@dataclass(frozen=True)
class Trades(Objective):
    """TRADES (Zhang et al., 2019): the clean cross-entropy, plus the KL divergence that an attack can cause.

    Attributes:
        adversary: The attack, which raises the divergence from the clean scores.
        beta: The weight of the divergence.
        label_attack: The attack raises the label's cross-entropy instead. The divergence has no slope at the clean
            image, so its first step only follows the random start.
    """

    adversary: Adversary
    beta: float = 6.0
    label_attack: bool = False
    stackable = True

    def __post_init__(self) -> None:
        require_positive(beta=self.beta)

    def losses(self, learner: nn.Module, batch: Batch) -> Iterator[Tensor]:
        clean = learner(batch.pixels)
        if self.label_attack:
            pixels = self.adversary.perturb(learner, batch)
        else:
            pixels = self.adversary.perturb(learner, batch, lambda scores, *_: _divergence(scores, clean.detach()))
        yield functional.cross_entropy(clean, batch.labels) + self.beta * _divergence(learner(pixels), clean).mean()
