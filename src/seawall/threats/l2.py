"""L2: the change has a Euclidean length of at most eps."""

import torch
from torch import Tensor

from seawall.runtime.rows import lengths, per_row, unit
from seawall.runtime.seeds import normal
from seawall.threats.threat import LEVELS, TOLERANCE, Threat

# Of the L2 projection. A CPU stops once it has converged; a GPU takes them all, since asking would make the host wait.
NEWTON_STEPS = 12
# Of `minimise`, whose value is a bound after any number of them.
MINIMISING_STEPS = 3


class L2(Threat):
    norm = "l2"

    def distance(self, origin: Tensor, point: Tensor) -> Tensor:
        return lengths(point - origin)

    def project(self, origin: Tensor, point: Tensor) -> Tensor:
        # The projection is clip(origin + t * change) for the largest t <= 1 that fits. Its squared length is concave
        # in t squared, so Newton's method climbs to that t from below and every iterate is allowed.
        change = point - origin
        wanted = change.square().flatten(1)
        room = (point.clamp(0, 1) - origin).square_().flatten(1)
        budget = (self.eps * (1 - TOLERANCE)) ** 2
        t_squared = (budget / wanted.sum(1, keepdim=True).clamp_min(1e-30)).clamp_(max=1)
        for _ in range(NEWTON_STEPS):
            asked = wanted * t_squared
            spare = budget - torch.minimum(asked, room).sum(1, keepdim=True)
            if origin.is_cpu and not ((spare > 1e-5 * budget) & (t_squared < 1)).any():
                break
            slope = (room - asked).sign_().clamp_(min=0).mul_(wanted).sum(1, keepdim=True)
            t_squared = (t_squared + spare.clamp_(min=0) / slope.clamp_min(1e-30)).clamp_(max=1)
        return change.mul_(per_row(t_squared.sqrt(), change)).add_(origin).clamp_(0, 1)

    def direction(self, gradient: Tensor, point: Tensor) -> Tensor:
        # Pixels that press against the box cannot move, so they take no share of the step.
        sign = gradient.sign()
        free = (sign.clamp(min=0) - point).abs_().sign_()
        return unit(gradient * free)

    def sample(self, origin: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return self.project(origin, origin + self.eps * unit(normal(origin, generator)))

    def snap(self, origin: Tensor, point: Tensor) -> Tensor:
        def rounded(share: Tensor) -> Tensor:
            return (torch.lerp(origin, point, per_row(share, point)) * LEVELS).round_().clamp_(0, LEVELS) / LEVELS

        share = origin.new_zeros(len(origin))
        for step in 2.0 ** -torch.arange(8):
            trial = (share + step).clamp(max=1)
            share = torch.where(self.distance(origin, rounded(trial)) <= self.eps, trial, share)
        return rounded(share)

    def whole_box(self, pixels: int) -> Threat:
        return L2(pixels**0.5)

    def minimise(self, origin: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
        # Each pixel moves against its slope by min(t * |slope|, room). Newton's method finds t, as in `project`.
        reach, tiny = self.eps + TOLERANCE, torch.finfo(slopes.dtype).tiny ** 0.5
        sign, size = slopes.detach().sign(), slopes.abs().flatten(1)
        room = (sign * (origin - 0.5)).add_(0.5).flatten(1)
        wanted, room_squared = size.detach().square(), room.square()
        t_squared = reach**2 / wanted.sum(1, keepdim=True).clamp_min(tiny)
        for _ in range(MINIMISING_STEPS):
            asked = wanted * t_squared
            spare = reach**2 - torch.minimum(asked, room_squared).sum(1, keepdim=True)
            growth = (room_squared - asked).sign_().clamp_(min=0).mul_(wanted).sum(1, keepdim=True)
            t_squared = (t_squared + spare.clamp_(min=0) / growth.clamp_min(tiny)).clamp_(max=1 / tiny)
        t = t_squared.sqrt()
        # However a slope is shared between them, the ball bounds one share and the box the other.
        on_ball = torch.minimum(size, room / t)
        fall = reach * lengths(on_ball) + ((size - on_ball) * room).sum(1)
        point = origin - sign * (on_ball.detach() * t).reshape(slopes.shape)
        return (slopes * origin).flatten(1).sum(1) - fall, point
