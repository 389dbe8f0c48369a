"""An attack that needs labels alone, after HopSkipJump (Chen et al., 2020) and GeoDA (Rahmati et al., 2020).

It holds an error outside the threat for each image, estimates the boundary's normal there from the labels of random
steps, and uses that to find a nearer one.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from seawall.runtime.rows import lengths, per_row, unit, where_rows
from seawall.runtime.seeds import normal
from seawall.threats.threat import Threat

BISECTIONS, PROBES = 9, 80
# The probes' length, as a share of the distance to the image. They must reach across what bisection leaves open.
PROBE_LENGTH = 0.3
MOMENTUM = 0.85
QUERIES_PER_STEP = PROBES + 2 * (BISECTIONS + 1) + 1

# Takes one point for each row, and gives whether the model gets it wrong.
IsError = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class BoundaryWalk:
    threat: Threat
    origin: Tensor
    error: Tensor  # the nearest error so far
    normal: Tensor  # a running estimate, pointing towards the errors

    def distance(self) -> Tensor:
        return self.threat.distance(self.origin, self.error)

    def proposal(self) -> Tensor:
        """The point within the threat that is likeliest to be an error."""
        step = 2 * self.threat.eps * self.threat.direction(self.normal, self.origin)
        return where_rows(
            self.distance() <= self.threat.eps, self.error, self.threat.project(self.origin, self.origin + step)
        )

    def select(self, rows: Tensor) -> BoundaryWalk:
        return BoundaryWalk(self.threat, self.origin[rows], self.error[rows], self.normal[rows])

    def nearer(self, point: Tensor, is_error: IsError) -> BoundaryWalk:
        """Move to the boundary on the way to each point that is an error, where that is nearer."""
        found, inside, outside = is_error(point), self.origin, point
        for _ in range(BISECTIONS):
            middle = (inside + outside) / 2
            wrong = is_error(middle)
            inside, outside = where_rows(wrong, inside, middle), where_rows(wrong, middle, outside)
        better = found & (self.threat.distance(self.origin, outside) < self.distance())
        return BoundaryWalk(self.threat, self.origin, where_rows(better, outside, self.error), self.normal)

    def step(self, number: int, is_error: IsError, generator: torch.Generator) -> BoundaryWalk:
        radius = per_row(PROBE_LENGTH * lengths(self.error - self.origin), self.origin)
        moves, weighted, votes = torch.zeros_like(self.origin), torch.zeros_like(self.origin), torch.zeros_like(radius)
        for _ in range(PROBES):
            move = (self.error + radius * unit(normal(self.origin, generator))).clamp_(0, 1) - self.error
            vote = per_row(2.0 * is_error(self.error + move) - 1, move)
            moves, weighted, votes = moves + move, weighted + vote * move, votes + vote
        estimate = MOMENTUM * self.normal + unit(weighted - votes / PROBES * moves)
        walk, reach = (
            BoundaryWalk(self.threat, self.origin, self.error, estimate),
            per_row(self.distance(), self.origin),
        )
        along = self.error + reach / (number + 1) ** 0.5 * self.threat.direction(estimate, self.error)
        straight = self.origin + 1.1 * reach * self.threat.direction(estimate, self.origin)
        return walk.nearer(along.clamp_(0, 1), is_error).nearer(straight.clamp_(0, 1), is_error)
