"""The search for each image's nearest counterexample. Every row has its own radius, which shrinks as it succeeds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from seawall.attacks import losses
from seawall.attacks.engine import Attack, Keep, Outcome, keep_nearest
from seawall.attacks.steps import MOMENTUM, Shrinking
from seawall.auditing.context import AttackContext
from seawall.auditing.guide import Guide
from seawall.auditing.search.effort import Effort
from seawall.auditing.search.moves import Start
from seawall.models.scores import lead

# A counterexample lies past the boundary by this share of its image's clean gap, and this many times the rounding.
MARGIN_SHARE, MARGIN_DEPTHS = 1e-3, 3
# Of the whole pixel box: the most that a search with no error yet begins with.
FIRST_RADIUS = 0.05
# Restarts go on while a round brings the images this much nearer on average.
LEAST_GAIN = 0.001


@dataclass(frozen=True)
class Round:
    """One attack on each image's most promising pairs."""

    name: str
    start: Start
    steps: int
    size: float = 2.0  # of the first step, as a share of the radius
    blur: float = 1.5
    overshoot: float = 1.0
    momentum: float = MOMENTUM
    haste: float = 1.0
    pairs: int = 1  # the most for each image
    within: float = torch.inf  # a pair's estimate may be this many times the radius that would be an improvement

    @property
    def passes(self) -> int:
        return 2 * self.steps + 1

    @property
    def attack(self) -> Attack:
        rule = Shrinking(self.size, overshoot=self.overshoot, momentum=self.momentum, haste=self.haste)
        return Attack(losses.margin, rule, self.steps, Keep.NEAREST, blur=self.blur)


FIRST_ERROR = Round("a first error", Start.CLEAN, steps=12, size=1.0)
OPENING = (
    Round("a step at each target", Start.CLEAN, steps=1, pairs=1_000),
    Round("shrinking, with a wide blur", Start.CLEAN, steps=6, blur=4.0, pairs=7, within=3.0),
)
RESTARTS = (
    Round(
        "shrinking from outside",
        Start.RANDOM,
        steps=8,
        size=3.0,
        blur=3.0,
        overshoot=2.0,
        haste=0.3,
        pairs=6,
        within=2.0,
    ),
    Round("shrinking further", Start.BEST, steps=10, size=1.0, haste=0.3, pairs=3, within=1.4),
    Round("shrinking restarts", Start.RANDOM, steps=16, size=0.7, blur=1.0, haste=0.3, within=1.2),
)
CLOSING = Round(
    "shrinking with small steps", Start.BEST, steps=20, size=0.6, blur=0.6, momentum=0.7, haste=0.1, within=1.1
)


class NearestSearch:
    """`goal` maps the distances of the nearest errors so far to the radii within which others are wanted, or to 0."""

    def __init__(self, context: AttackContext, goal: Callable[[Tensor], Tensor]) -> None:
        self.context, self.goal = context, goal

    @property
    def ceilings(self) -> Tensor:
        context = self.context
        return torch.where(context.wanted, self.goal(context.ledger.upper), 0).clamp(0, context.threat.eps)

    def find_first(self, guide: Guide) -> None:
        """An untargeted attack on the images that have no counterexample yet."""
        context = self.context
        images = (context.wanted & context.ledger.upper.isinf()).nonzero()[:, 0]
        with context.stage(FIRST_ERROR.name):
            self._attack(FIRST_ERROR, guide, images, None, context.origin[images])

    def run(self, guides: Sequence[Guide], effort: Effort) -> None:
        """The guides take turns at the restarts, and the first does all else."""
        context = self.context
        self.find_first(guides[0])
        images = (self.ceilings > 0).nonzero()[:, 0]
        if not len(images) or context.out_of_time():
            return
        nearest = context.ledger.nearest_points(images)
        with context.stage(OPENING[0].name):
            attacked = context.scores_at(nearest)
            own = context.rivals(attacked, images, 1)
            rivals = context.rivals(context.clean[images] + attacked, images, effort.targets)
        rivals[-1] = torch.where((rivals == own).any(0), rivals[-1], own[0])
        self.images, self.targets = images.expand_as(rivals), rivals
        self.points = nearest.expand(len(rivals), *nearest.shape).flatten(0, 1).clone()
        self.estimates = torch.where(rivals == own, context.ledger.upper[images], torch.inf).to(nearest).contiguous()
        self.repeated = (rivals == rivals[0]).index_fill_(0, torch.zeros_like(images[:1]), False)
        # The closing round is paid for first, since every image needs it.
        self.passes_left = (effort.distance_passes - CLOSING.passes) * len(images)
        for opening in OPENING:
            self._play(opening, guides[0])
        idle = 0
        for number in range(effort.restarts):
            guide = guides[number // len(RESTARTS) % len(guides)]
            idle = 0 if self._play(RESTARTS[number % len(RESTARTS)], guide) >= LEAST_GAIN else idle + 1
            if idle >= max(2, effort.restarts // 4):
                break
        self.passes_left = CLOSING.passes * len(images)
        self._play(CLOSING, guides[0])

    def polish(self, guide: Guide, images: Tensor) -> None:
        """Shrink these images' counterexamples, which another attack found."""
        context, images = self.context, images[self.ceilings[images] > 0]
        with context.stage(CLOSING.name):
            self._attack(CLOSING, guide, images, None, context.ledger.nearest_points(images))

    def _play(self, round_: Round, guide: Guide) -> float:
        """Returns the mean share by which the attacked images came nearer."""
        context, before = self.context, self.context.ledger.upper
        ceilings = self.ceilings[self.images]
        rank = self.estimates.masked_fill(self.repeated, torch.inf).argsort(dim=0, stable=True).argsort(dim=0)
        reach = ceilings + context.threat.smallest  # in L0, the best estimate lies a whole pixel past the ceiling
        chosen = (rank < round_.pairs) & ~self.repeated & (ceilings > 0) & ~(self.estimates > round_.within * reach)
        pairs = chosen.flatten().nonzero()[:, 0]
        pairs = pairs[rank.flatten()[pairs].argsort(stable=True)][: self.passes_left // round_.passes]
        self.passes_left -= len(pairs) * round_.passes
        if not len(pairs) or context.out_of_time():
            return 0.0
        images, targets = self.images.flatten()[pairs], self.targets.flatten()[pairs]
        start = self.points[pairs] if round_.start is Start.BEST else context.origin[images]
        with context.stage(round_.name):
            found = self._attack(round_, guide, images, targets, start)
        estimates = torch.where(found.gap < 0, -1 / found.gap, found.gap)
        keep_nearest(self.points, self.estimates.view(-1), pairs, found.point, estimates)
        return float((1 - context.ledger.upper / before)[images.unique()].nan_to_num(0).mean())

    def _attack(self, round_: Round, guide: Guide, images: Tensor, targets: Tensor | None, start: Tensor) -> Outcome:
        """Attack one row for each entry of `images`, and submit each image's nearest error."""
        context, ledger, result = self.context, self.context.ledger, Outcome.unattacked(start)
        for rows in context.in_runs(torch.arange(len(images), device=images.device)):
            some, aims = images[rows], None if targets is None else targets[rows]
            ceilings, is_blind = self.ceilings[some].to(start), ledger.upper[some].isinf()
            memory = {
                "radius": torch.where(is_blind, FIRST_RADIUS * ceilings, ceilings),
                "ceiling": ceilings,
                "blind": is_blind,
                "clean gap": lead(ledger.fold(context.clean[some], some), context.labels[some], aims).to(start),
                "margin": (MARGIN_SHARE * context.clean_gap[some]).clamp(min=MARGIN_DEPTHS * context.depth).to(start),
            }
            threat = replace(context.threat, eps=min(context.threat.eps, round_.overshoot * float(ceilings.max())))
            begin = start[rows]
            if round_.start is Start.RANDOM:
                begin = threat.with_radii(memory["radius"]).sample(begin, context.generator)
            if found := context.attempt(
                round_.attack, guide, context.rows(some, aims, begin)._replace(memory=memory), threat
            ):
                result.point[rows], result.gap[rows] = found
                context.state.attacked[some] = True
                self._submit(some, found)
        return result

    def _submit(self, images: Tensor, found: Outcome) -> None:
        context, ledger = self.context, self.context.ledger
        is_nearer = (found.gap < 0) & (-1 / found.gap < ledger.upper[images])
        distinct, slots = images.unique(return_inverse=True)
        best = Outcome.unattacked(context.origin[distinct])
        nearer = keep_nearest(*best, slots, found.point, torch.where(is_nearer, found.gap, torch.inf))
        refused = ~ledger.submit_float(context.threat, distinct[nearer], best.point[nearer])
        context.state.unconfirmed[distinct[nearer[refused]]] = True
