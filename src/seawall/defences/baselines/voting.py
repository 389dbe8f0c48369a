"""Soft-voting ensembles, the ECOC paper's baseline."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from seawall.models.surfaces import LINEAR, Scores, Surface
from seawall.nets.grouped import Ensemble


def _vote(logits: Tensor) -> Tensor:
    return logits.softmax(2).sum(0)


class SoftVoting(Ensemble):
    """Scores each class by the sum of the members' probabilities."""

    def __init__(self, networks: Sequence[nn.Module], alike: bool = False) -> None:
        super().__init__(networks, alike)

    def forward(self, pixels: Tensor) -> Tensor:
        return _vote(self.each_output(pixels))

    def surfaces(self) -> Mapping[str, Surface]:
        def summed(pixels: Tensor, labels: Tensor) -> Scores:
            logits = self.each_output(pixels)
            return Scores(logits.sum(0), _vote(logits.detach()))

        def softened(pixels: Tensor, labels: Tensor) -> Scores:
            logits = self.each_output(pixels)
            return Scores((logits / 2).log_softmax(2).logsumexp(0), _vote(logits.detach()))

        return {LINEAR: summed, "softened vote": softened}
