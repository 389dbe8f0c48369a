"""Soft-voting ensembles, the ECOC paper's baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from seawall.models.surfaces import LINEAR, Scores, Surface
from seawall.nets.grouped import Ensemble
from seawall.runtime.errors import require_positive
from seawall.training.architecture import Architecture
from seawall.training.networks import MOST_NETWORKS, Networks
from seawall.training.settings import require_at_most


def _vote(logits: Tensor) -> Tensor:
    return logits.softmax(2).sum(0)


class SoftVoting(Ensemble):
    """Scores each class by the sum of the members' probabilities.

    Args:
        networks: Modules from pixels to class scores.
        alike: A promise that the networks differ in their weights alone and draw no random numbers, so that they can
            run as one computation.
    """

    def __init__(self, networks: Sequence[nn.Module], alike: bool = False) -> None:
        super().__init__(networks, alike)

    def forward(self, pixels: Tensor) -> Tensor:
        return _vote(self.each_output(pixels))

    def surfaces(self) -> Mapping[str, Surface]:
        """Other scores to guide an attack: the summed logits, and a softened vote."""

        def summed(pixels: Tensor, labels: Tensor) -> Scores:
            logits = self.each_output(pixels)
            return Scores(logits.sum(0), _vote(logits.detach()))

        def softened(pixels: Tensor, labels: Tensor) -> Scores:
            logits = self.each_output(pixels)
            return Scores((logits / 2).log_softmax(2).logsumexp(0), _vote(logits.detach()))

        return {LINEAR: summed, "softened vote": softened}


@dataclass(frozen=True)
class VotingEnsemble(Architecture):
    members: int = 6
    kind = "voting"

    def __post_init__(self) -> None:
        require_positive(members=self.members)
        require_at_most(MOST_NETWORKS, members=self.members)

    def build(self, networks: Networks) -> nn.Module:
        return SoftVoting(networks.make(self.members), networks.alike)
