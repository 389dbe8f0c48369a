"""(image, target) pairs, and what the attacks on each have achieved so far."""

import torch
from torch import Tensor

from seawall.attacks.engine import keep_nearest
from seawall.auditing.context import AttackContext
from seawall.auditing.guide import Guide
from seawall.auditing.search.moves import Move
from seawall.models.scores import class_score


class Pairs:
    """Every tensor has one entry for each pair. A gap is how far the label's score is ahead of the target's."""

    def __init__(self, context: AttackContext, targets: int) -> None:
        self.context = context
        images = context.open_images()
        labels, clean = context.labels[images], context.ledger.fold(context.clean[images], images)
        attacked = context.ledger.fold(context.scores_at(context.nearest.point[images]), images)
        # A class is promising if it is close on the clean image, or has come close under the untargeted attacks.
        # The label gets no pair, nor does a class that a proof excludes.
        promise = (clean + attacked).nan_to_num().masked_fill(context.ruled_out[images], -torch.inf)
        best = promise.topk(min(targets, promise.shape[1]), dim=1)
        rows, places = (best.values > -torch.inf).nonzero(as_tuple=True)
        self.images, self.targets = images[rows], best.indices[rows, places]
        self.point = context.nearest.point[self.images]

        def gaps(scores: Tensor) -> Tensor:
            return _finite_on_cpu(class_score(scores, labels)[rows] - scores[rows, self.targets])

        self.clean_gap = gaps(clean)
        self.gap = gaps(attacked)  # at `point`, the best so far
        self.last_gain = torch.zeros_like(self.gap)  # how far the last move lowered the gap
        self.passes = torch.zeros_like(self.gap)

    def __len__(self) -> int:
        return len(self.images)

    @property
    def is_open(self) -> Tensor:
        return self.context.is_open[self.images].cpu()

    @property
    def progress(self) -> Tensor:
        return (self.clean_gap - self.gap).clamp(min=0)

    def attack(self, move: Move, guide: Guide, rows: Tensor) -> Tensor:
        """Attack the pairs with these numbers, which may repeat. Returns the gap that each attempt reached."""
        before = torch.minimum(self.gap, self.clean_gap)
        outcome = move.run(self.context, guide, self.images[rows], self.targets[rows], self.point[rows])
        gap = _finite_on_cpu(outcome.gap)
        keep_nearest(self.point, self.gap, rows, outcome.point, gap)
        self.last_gain[rows] = (before - self.gap)[rows].clamp(min=0)
        self.passes += move.passes * rows.bincount(minlength=len(self))
        return gap


def _finite_on_cpu(gaps: Tensor) -> Tensor:
    """In double precision, with room to add and divide. A gap that is not a number counts as out of reach."""
    largest = torch.finfo(torch.float32).max
    return gaps.cpu().double().nan_to_num(largest, largest, -largest)
