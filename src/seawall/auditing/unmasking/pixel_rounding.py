"""A model that first rounds its input to 8 bits. That helps an attack: half a level's move counts as a whole."""

from dataclasses import dataclass

import torch
from torch import Tensor

from seawall.attacks.engine import Reading, State, StepRule
from seawall.attacks.steps import GradientRule
from seawall.auditing.unmasking.probes import ProbePoints
from seawall.models.surfaces import Surface
from seawall.runtime.rows import per_row, where_rows
from seawall.runtime.seeds import uniform
from seawall.threats.threat import LEVELS

# Where each level's range of inputs begins, in levels below it: for rounding to the nearest, and for rounding down.
OFFSETS = 0.5, 0.0
# In levels. It keeps a pixel clear of the edge of its range.
CLEARANCE = 0.01
BISECTIONS, MOST_DOUBLINGS = 12, 8


def _range_of(points: Tensor, offset: float) -> tuple[Tensor, Tensor]:
    """The inputs that round to the same level as these."""
    lowest = (points * LEVELS + offset).floor() - offset
    return ((lowest + CLEARANCE) / LEVELS).clamp(0, 1), ((lowest + 1 - CLEARANCE) / LEVELS).clamp(0, 1)


def find_rounding(probes: ProbePoints, own: Surface) -> float | None:
    """The offset of the rounding that the model's scores depend on alone, if there is one."""
    shares = (uniform(probes.points, probes.generator) + 1) / 2
    for offset in OFFSETS:
        low, high = _range_of(probes.points, offset)
        one, other, beyond = (
            probes.margins(own, at.clamp(0, 1))
            for at in (low.lerp(high, shares), high.lerp(low, shares), high + 2 * shares / LEVELS)
        )
        if torch.equal(one, other) and not torch.equal(one, beyond):
            return offset
    return None


@dataclass(frozen=True)
class AcrossRounding(GradientRule):
    """Another rule's change, stretched for as long as the nearest input that rounds to it lies within the threat."""

    rule: StepRule
    offset: float

    def advance(self, state: State, reading: Reading) -> Tensor:
        state.point = state.memory.get("unrounded", state.point)
        state.memory["unrounded"] = self.rule.advance(state, reading)
        # The dither lets pixels with equal changes cross one after another.
        change = (state.memory["unrounded"] - state.origin) * (1 + 0.02 * uniform(state.origin, state.generator))
        best, doublings = state.origin, state.origin.new_full((len(change),), -1.0)
        for step in (MOST_DOUBLINGS + 1) / 2 ** torch.arange(1, BISECTIONS + 1):
            stretched = (state.origin + per_row(2 ** (doublings + step), change) * change).clamp(0, 1)
            point = state.origin.clamp(*_range_of(stretched, self.offset))
            fits = state.threat.distance(state.origin, point) <= state.threat.eps
            best, doublings = where_rows(fits, point, best), torch.where(fits, doublings + step, doublings)
        return best
