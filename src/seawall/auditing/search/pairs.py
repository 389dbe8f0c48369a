"""(image, target) pairs, ranked by how near each is to flipping."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from seawall.attacks import losses
from seawall.attacks.engine import Attack, Keep, keep_nearest
from seawall.attacks.steps import Cosine, Inward
from seawall.auditing.context import AttackContext
from seawall.auditing.guide import Guide
from seawall.auditing.search.effort import Round
from seawall.models.scores import class_score, without_class

# So that a handful of images still gets every round.
FEWEST_PAIRS = 8
# Random starts of one pair in one round.
MOST_COPIES = 3
SETTLE = Attack(losses.margin, Cosine(0.4), steps=8, blur=0.1)


def way_left(gap: Tensor, clean_gap: Tensor) -> Tensor:
    """The share of the way to the boundary that is still to go: 0 at a break, and near 1 where nothing moved.

    Each row's progress is blended with the typical progress, so that a row which is stuck close by gets attention.
    """
    gap = torch.minimum(gap, clean_gap).clamp(min=0)
    progress = clean_gap - gap
    typical = progress.nanmedian() if len(progress) else 0
    return (gap / (gap + 0.75 * progress + 0.25 * typical)).nan_to_num(0.99)


class Pairs:
    def __init__(self, context: AttackContext, targets: int) -> None:
        self.context = context
        images = context.open_images()
        labels, clean = context.labels[images], context.clean[images]
        attacked = context.scores_at(context.nearest.point[images])
        # A class is promising if it is close on the clean image, or has come close under the untargeted attacks.
        self.count = count = min(targets, clean.shape[1] - 1)
        ranked = without_class((clean + attacked).nan_to_num(), labels).topk(count, dim=1).indices
        self.images, self.targets = images.repeat_interleave(count), ranked.flatten()
        self.clean_gap, self.gap = (
            (class_score(s, labels)[:, None] - s.gather(1, ranked)).flatten() for s in (clean, attacked)
        )
        self.gap = self.gap.to(context.nearest.gap.dtype)
        self.point = context.nearest.point[self.images]
        self.begun = False
        # The most that a round has lately moved a pair. Where that is much, the ranking says little.
        self.surprise = 0.0

    def attack(self, round_: Round, guide: Guide) -> None:
        before = way_left(self.gap, self.clean_gap)
        rows = self._choose(round_, before)
        images, targets = self.images[rows], self.targets[rows]
        attack = Attack(losses.margin, Cosine(round_.size, random_start=round_.restart), round_.steps, blur=round_.blur)
        # The untargeted point was made for another class, so a pair's first attack starts from the clean image.
        start = self.point[rows] if self.begun and not round_.restart else None
        if round_.overshoot:
            approach = replace(attack, rule=Inward(round_.size, overshoot=round_.overshoot), keep=Keep.LAST)
            start, attack = self.context.run(approach, guide, images, targets).point, SETTLE
        outcome = self.context.run(attack, guide, images, targets, start)
        keep_nearest(self.point, self.gap, rows, *outcome)
        if self.begun and len(rows):
            gains = (before - way_left(self.gap, self.clean_gap))[rows]
            self.surprise = max(float(gains.quantile(0.9)), 0.7 * self.surprise)
        self.begun = True

    def _choose(self, round_: Round, left: Tensor) -> Tensor:
        left = torch.where(self.context.is_open[self.images], left, torch.inf)
        widening = min(round_.widening, 1 + 15 * self.surprise)
        most = max(FEWEST_PAIRS, math.ceil(round_.pairs * widening * len(self.context.open_images())))
        # An image needs only one break, so its second-best target waits behind other images' best.
        place = left.view(-1, self.count).argsort(dim=1, stable=True).argsort(dim=1).flatten()
        rows = (left + place * self.surprise / 4).argsort(stable=True)[:most]
        rows = rows[left[rows] <= round_.within + 2 * self.surprise]
        return (rows.repeat(MOST_COPIES)[:most] if round_.restart else rows).sort().values
