"""How a model is put together from networks, and in which phases it trains."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from torch import nn

from seawall.training.networks import Networks
from seawall.training.phase import Phase


class Architecture(ABC):
    """How a model is put together from networks. Subclass it as a frozen dataclass, and write `build`.

    Each field that holds a number, a bool, text or a tuple of them is a setting of the recipe.

    Attributes:
        kind: The name under which a run stores one of seawall's own architectures.
        tunes_backbone: Whether a backbone's weights are trained further. If so, seawall's recipes take small batches.
    """

    kind: ClassVar[str] = "custom"
    tunes_backbone: ClassVar[bool] = True

    @abstractmethod
    def build(self, networks: Networks) -> nn.Module:
        """The untrained model, from pixels in [0, 1] to class scores.

        Args:
            networks: Makes the networks that the run's settings ask for.
        """

    def resolved(self, classes: int, seed: int) -> Self:
        """A copy whose fields hold all that must be searched for or read from a file. The run stores them.

        Args:
            classes: The number of classes in the data.
            seed: The run's seed.
        """
        return self

    def phases(self, plain: Phase, classes: int, backbone_classes: int | None) -> list[Phase]:
        """The phases of training, in order.

        Args:
            plain: The phase that trains the whole model with the recipe's objective and schedule.
            classes: The number of classes in the data.
            backbone_classes: The number of classes of the run's backbone, if it has one.
        """
        return [plain]

    def unused_settings(self, phases: Sequence[Phase]) -> set[str]:
        """The keys of the settings that have no effect, given the values of the others. Setting one is refused.

        Args:
            phases: What `phases` returned.
        """
        return set()


@dataclass(frozen=True)
class SingleNetwork(Architecture):
    kind = "single"

    def build(self, networks: Networks) -> nn.Module:
        return networks.make()[0]

    def unused_settings(self, phases: Sequence[Phase]) -> set[str]:
        return {"shared_order"}
