"""The short attacks that the allocator chooses from."""

from dataclasses import dataclass, replace
from enum import Enum, auto

import torch
from torch import Tensor

from seawall.attacks import losses
from seawall.attacks.engine import Attack, Keep, Outcome
from seawall.attacks.steps import Cosine, Inward
from seawall.auditing.context import AttackContext
from seawall.auditing.guide import Guide

# From any start, blurred steps tend to end at the same point, so a restart also varies its size and its blur. This is
# the standard deviation of their logarithms.
VARIATION = 0.4


class Start(Enum):
    CLEAN = auto()
    BEST = auto()  # the pair's best point so far
    RANDOM = auto()  # only such a move is worth repeating


@dataclass(frozen=True)
class Move:
    """Steps that lower the label's lead over a target."""

    name: str
    start: Start
    steps: int
    size: float = 2.0  # of the first step, as a share of eps
    blur: float = 1.5  # at the first step, under a blurred guide
    overshoot: float = 0.0  # if given, the steps begin in a threat this many times as large
    explores: bool = False  # it can move a score that is flat around the image
    closes: bool = False  # it ends at varied points, so the nearest misses get it before the search stops

    @property
    def attack(self) -> Attack:
        random_start = self.start is Start.RANDOM
        if self.overshoot:
            rule = Inward(self.size, overshoot=self.overshoot, random_start=random_start)
            return Attack(losses.margin, rule, self.steps, keep=Keep.LAST, blur=self.blur)
        return Attack(losses.margin, Cosine(self.size, random_start=random_start), self.steps, blur=self.blur)

    @property
    def passes(self) -> int:
        """What a pair costs if it does not break."""
        return 2 * self.steps + (SETTLE.passes if self.overshoot else 1)

    def run(self, context: AttackContext, guide: Guide, images: Tensor, targets: Tensor, best: Tensor) -> Outcome:
        move = self._varied(context.generator) if self.start is Start.RANDOM else self
        outcome = context.run(move.attack, guide, images, targets, best if self.start is Start.BEST else None)
        return SETTLE.run(context, guide, images, targets, outcome.point) if self.overshoot else outcome

    def _varied(self, generator: torch.Generator) -> Move:
        size, blur = (VARIATION * torch.randn(2, generator=generator)).exp().tolist()
        return replace(self, size=size * self.size, blur=blur * self.blur)


UNTARGETED = Move("untargeted margin", Start.CLEAN, steps=4)
FIRST_STEP = Move("one step at each target", Start.CLEAN, steps=1)
# Only the last point of an overshooting attack is inside the threat, so these steps follow it.
SETTLE = Move("settle", Start.BEST, steps=4, size=0.5, blur=0.2)

MOVES = (
    Move("wide blur", Start.CLEAN, steps=6, blur=4.0, explores=True),
    Move(
        "from outside the threat", Start.RANDOM, steps=8, size=3.0, blur=3.0, overshoot=2.0, explores=True, closes=True
    ),
    Move("a few more steps", Start.BEST, steps=3),
    Move("more steps", Start.BEST, steps=10, size=1.0),
    Move("small steps", Start.BEST, steps=15, size=0.5, blur=0.2),
    Move("restarts", Start.RANDOM, steps=20, blur=2.0),
    Move("restarts with small steps", Start.RANDOM, steps=20, size=0.6, blur=0.8, closes=True),
    Move("long restarts", Start.RANDOM, steps=60, size=1.0),
)
