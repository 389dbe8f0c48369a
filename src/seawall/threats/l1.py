"""L1: the changes of all values add up to at most eps."""

import math

import torch
from torch import Tensor

from seawall.runtime.rows import per_row, unit
from seawall.runtime.seeds import normal
from seawall.threats.threat import LEVELS, TOLERANCE, Threat

# Of the projection's search for a threshold. The length is piecewise linear in that, so interpolation ends it exactly.
BISECTIONS, INTERPOLATIONS = 9, 5
# A step of size 1 moves a value by this much, if its slope is twice that of the last value worth changing.
STEP_SCALE = 0.5
# While the gradient holds its course, each step is twice as long as the last.
STEADY_COSINE, MOST_BOOST = 0.98, 64


def _room(point: Tensor, heading: Tensor) -> Tensor:
    """How far each value can move the way of its heading before it leaves [0, 1]. It is 0 where it has none."""
    sign = heading.sign()
    return (sign.abs() / 2).sub_(sign * (point - 0.5)).flatten(1)


def _fill(slopes: Tensor, room: Tensor, budget: float | Tensor) -> tuple[Tensor, Tensor]:
    """Spend a budget on the steepest values first. Returns what each gets, and the least slope that gets any."""
    ordered, order = slopes.sort(dim=1, descending=True)
    rooms = room.gather(1, order)
    left = budget - rooms.cumsum(1)
    amounts = torch.zeros_like(room).scatter_(1, order, torch.minimum(rooms, left + rooms).clamp_(min=0))
    return amounts, torch.where(left < 0, ordered, 0).amax(1, keepdim=True)


class L1(Threat):
    norm, title = "l1", "L1"
    meaning = "changes that add up to at most {} over all pixels"

    def size(self, change: Tensor) -> Tensor:
        return change.abs().flatten(1).sum(1)

    def project(self, origin: Tensor, point: Tensor) -> Tensor:
        # Every change shrinks by one threshold, and is then clipped to the box (Croce and Hein, 2021).
        change = point - origin
        wanted, room = change.abs().flatten(1), _room(origin, change)
        budget, zero = self.radius(wanted) * (1 - TOLERANCE), wanted.new_zeros(())

        def amounts(threshold: Tensor) -> Tensor:
            return (wanted - threshold).clamp_(zero, room)

        def excess(threshold: Tensor) -> Tensor:
            return amounts(threshold).sum(1, keepdim=True) - budget

        high = (wanted * room.sign()).amax(1, keepdim=True)
        threshold = low = torch.zeros_like(high)
        over, under = excess(low).clamp_(min=0), low - budget
        for step in range(BISECTIONS + INTERPOLATIONS):
            share = over / (over - under).clamp_min(1e-30) if step >= BISECTIONS else 0.5
            threshold = low + share * (high - low)
            is_over = (found := excess(threshold)) > 0
            low, over = torch.where(is_over, threshold, low), torch.where(is_over, found, over)
            high, under = torch.where(is_over, high, threshold), torch.where(is_over, under, found)
        kept = amounts(threshold)
        kept *= (budget / kept.sum(1, keepdim=True).clamp_min(1e-30)).clamp_(max=1)
        return kept.view(change.shape).mul_(change.sign()).add_(origin).clamp_(0, 1)

    def direction(self, gradient: Tensor, point: Tensor) -> Tensor:
        slopes = gradient.abs().flatten(1)
        budget = self.radius(slopes) + 1e-30
        amounts, _ = _fill(slopes, _room(point, gradient), budget)
        return (amounts / budget).view(gradient.shape) * gradient.sign()

    def climb(
        self, origin: Tensor, point: Tensor, gradient: Tensor, size: float | Tensor, memory: dict[str, Tensor]
    ) -> Tensor:
        # A steepest step ignores the values that are already spent, and the projection would wear them away.
        slopes = gradient.abs().flatten(1) * _room(origin, gradient).sign_()
        steepest = slopes.topk(min(slopes.shape[1], math.ceil(2 * min(self.eps, 200))), dim=1).values
        radius = self.radius(slopes) + slopes.new_zeros(len(slopes), 1)
        marginal = steepest.gather(1, radius.long().clamp_(max=steepest.shape[1] - 1))
        marginal = torch.maximum(marginal, 1e-3 * steepest[:, :1]).clamp_(min=1e-30)
        heading = unit(gradient)
        is_steady = (heading * memory.get("l1 heading", 0 * heading)).flatten(1).sum(1, keepdim=True) > STEADY_COSINE
        memory["l1 heading"] = heading
        memory["l1 boost"] = torch.where(is_steady, 2 * memory.get("l1 boost", 1.0), 1.0).clamp_(max=MOST_BOOST)
        scale = STEP_SCALE * memory["l1 boost"] * radius.clamp(max=1) / marginal
        return self.project(origin, (gradient * per_row(scale, gradient)).mul_(size).add_(point))

    def sample(self, origin: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return self.project(origin, origin + normal(origin, generator))

    def snap(self, origin: Tensor, point: Tensor) -> Tensor:
        # Each change is rounded down, and what that frees rounds up those that lost most.
        grid = (origin * LEVELS).round()
        change = point * LEVELS - grid
        levels = change.abs().flatten(1)
        whole = (levels + 1e-3).floor()
        spare = ((self.eps - TOLERANCE) * LEVELS - whole.double().sum(1, keepdim=True)).floor()
        lost = levels - whole
        whole += (lost.argsort(dim=1, descending=True).argsort(dim=1) < spare) & (lost > 0.01)
        # float32 holds a level only nearly, so a budget that is spent to the last level may be overdrawn.
        whole.scatter_add_(1, whole.argmax(1, keepdim=True), spare.clamp(-1, 0).to(whole) * whole.amax(1, True).sign())
        return (grid + whole.view(change.shape) * change.sign()).clamp_(0, LEVELS) / LEVELS

    def whole_box(self, pixels: int) -> Threat:
        return L1(float(pixels))

    def minimise(self, origin: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
        reach, downhill = self.eps + TOLERANCE, -slopes.detach()
        size, room = slopes.abs().flatten(1), _room(origin, downhill)
        amounts, price = _fill(size.detach(), room, reach)
        # By duality this is a bound at any price, however the sums were rounded.
        fall = reach * price[:, 0] + ((size.detach() - price).clamp(min=0) * room).sum(1)
        point = origin + amounts.view(slopes.shape) * downhill.sign()
        moved = (slopes * (point - origin)).flatten(1).sum(1)
        return (slopes * origin).flatten(1).sum(1) - fall + (moved - moved.detach()), point
