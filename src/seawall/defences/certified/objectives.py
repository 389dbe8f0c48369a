"""The loss of the worst scores that intervals allow."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn
from torch.nn import functional

from seawall.training.intervals import last_layer_inputs
from seawall.training.objectives import Batch, ForProofs


@dataclass(frozen=True)
class WorstCaseCrossEntropy(ForProofs):
    """IBP training (Gowal et al., 2018): the cross-entropy where every rival's lead is as large as intervals allow."""

    def losses(self, learner: nn.Module, batch: Batch) -> Iterator[Tensor]:
        box, last = last_layer_inputs(learner, batch, self.threat)
        # Bounding a difference of two scores is tighter than bounding each.
        slopes = (last.weight - last.weight[batch.labels, None]).abs()
        central = last(box.centre)
        worst = central + (slopes @ box.radius[..., None])[..., 0]
        loss = partial(functional.cross_entropy, target=batch.labels, reduction="none")
        yield self.combined(loss(worst), loss(central), batch).mean()
