"""The short attacks that the allocator chooses from."""

from dataclasses import dataclass, replace

from torch import Tensor

from seawall.attacks import losses
from seawall.attacks.engine import Attack, Keep, Outcome
from seawall.attacks.steps import Cosine, Inward
from seawall.auditing.context import AttackContext
from seawall.auditing.guide import Guide


@dataclass(frozen=True)
class Move:
    """Attacks that run in a row, each from the point at which the one before ended."""

    name: str
    attacks: tuple[Attack, ...]
    continues: bool = False  # from the pair's best point, and not from the step rule's own start
    repeatable: bool = False  # it draws random numbers, so a second try may end elsewhere
    explores: bool = False  # it can move a score that is flat around the image

    @property
    def passes(self) -> int:
        """What a pair costs if it does not break. An attack that keeps its last point does not score it."""
        return sum(2 * attack.steps + (attack.keep is not Keep.LAST) for attack in self.attacks)

    def run(self, context: AttackContext, guide: Guide, images: Tensor, targets: Tensor, best: Tensor) -> Outcome:
        start = best if self.continues else None
        for attack in self.attacks:
            outcome = context.run(attack, guide, images, targets, start)
            start = outcome.point
        return outcome


def _ascent(steps: int, size: float = 2.0, blur: float = 1.5, random_start: bool = False) -> Attack:
    return Attack(losses.margin, Cosine(size, random_start=random_start), steps, blur=blur)


UNTARGETED = _ascent(4)
FIRST_STEP = Move("one step at each target", (_ascent(1),))

_APPROACH = replace(_ascent(8, blur=3.0), rule=Inward(3.0, overshoot=2.0, random_start=True), keep=Keep.LAST)
MOVES = (
    Move("a few more steps", (_ascent(3),), continues=True),
    Move("wide blur", (_ascent(6, blur=4.0),), explores=True),
    Move("more steps", (_ascent(10, size=1.0),), continues=True),
    Move("small steps", (_ascent(15, size=0.5, blur=0.2),), continues=True),
    Move("restarts", (_ascent(20, blur=2.0, random_start=True),), repeatable=True),
    Move("from outside the threat", (_APPROACH, _ascent(4, size=0.5, blur=0.2)), repeatable=True, explores=True),
    Move("long restarts", (_ascent(60, size=1.0, random_start=True),), repeatable=True),
)
