"""L2: the change has a Euclidean length of at most eps."""

from functools import cache

import torch
from torch import Tensor

from seawall.runtime.rows import lengths, per_row, unit
from seawall.runtime.seeds import normal
from seawall.threats.threat import LEVELS, TOLERANCE, Threat
from seawall.threats.windows import Generator, random_signs, random_windows

# Of the L2 projection. A CPU stops once it has converged; a GPU takes them all, since asking would make the host wait.
NEWTON_STEPS = 12
# Of `minimise`, whose value is a bound after any number of them.
MINIMISING_STEPS = 3


class L2(Threat):
    norm, title = "l2", "L2"
    meaning = "a change of Euclidean length up to {}, spread over the pixels in any way"
    smallest_window = 3

    def size(self, change: Tensor) -> Tensor:
        return lengths(change)

    def project(self, origin: Tensor, point: Tensor) -> Tensor:
        # The projection is clip(origin + t * change) for the largest t <= 1 that fits. Its squared length is concave
        # in t squared, so Newton's method climbs to that t from below and every iterate is allowed.
        change = point - origin
        wanted = change.square().flatten(1)
        room = (point.clamp(0, 1) - origin).square_().flatten(1)
        budget = (self.radius(wanted) * (1 - TOLERANCE)) ** 2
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
        return self.project(origin, origin + self.radius(origin) * unit(normal(origin, generator)))

    def snap(self, origin: Tensor, point: Tensor) -> Tensor:
        def rounded(share: Tensor) -> Tensor:
            return (torch.lerp(origin, point, per_row(share, point)) * LEVELS).round_().clamp_(0, LEVELS) / LEVELS

        share = origin.new_zeros(len(origin))
        for step in 2.0 ** -torch.arange(8):
            trial = (share + step).clamp(max=1)
            # Summed squares, since a float32 norm of a large image can be too low by more than the tolerance.
            fits = (rounded(trial) - origin).square().flatten(1).sum(1) <= self.eps**2
            share = torch.where(fits, trial, share)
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

    def square_start(self, origin: Tensor, generator: Generator) -> Tensor:
        """Tiles of dipoles."""
        height, width = origin.shape[2:]
        rows, columns = max(height // 5, 1), max(width // 5, 1)
        signs = random_signs(origin, generator, -(-height // rows), -(-width // columns))
        tiled = torch.kron(signs, _either_dipole(origin, rows, columns, generator))[..., :height, :width]
        return self.project(origin, origin + 2 * self.eps * unit(tiled))

    def square_move(self, origin: Tensor, best: Tensor, rows: int, columns: int, generator: Generator) -> Tensor:
        """Empty one window, and spend what that frees in another."""
        change = (best - origin).flatten(2)
        filled, emptied = (random_windows(best, rows, columns, generator) for _ in range(2))
        old = change.gather(2, filled)
        shape = _either_dipole(best, rows, columns, generator).flatten() * random_signs(best, generator, 1)
        shape = unit(shape + torch.nn.functional.normalize(old, dim=2))
        change.scatter_(2, emptied, 0.0).scatter_(2, filled, 0.0)
        spare = (self.eps**2 * (1 - 1e-5) - lengths(change).square()).clamp_(min=0).sqrt_()
        change.scatter_(2, filled, shape * per_row(spare, shape))
        return change.view_as(best).add_(origin).clamp_(0, 1)


@cache
def _dipole(rows: int, columns: int) -> Tensor:
    """A peak above a trough, of length 1."""

    def peak(height: int) -> Tensor:
        down, across = (torch.arange(height) - height // 2).abs(), (torch.arange(columns) - columns // 2).abs()
        ring = torch.maximum(down[:, None], across)
        return (1 / torch.arange(1, max(height, columns) // 2 + 2) ** 2).flip(0).cumsum(0).flip(0)[ring]

    return unit(torch.cat([peak(rows // 2), -peak(rows - rows // 2)])[None])[0]


def _either_dipole(like: Tensor, rows: int, columns: int, generator: Generator) -> Tensor:
    upright = torch.rand((), generator=generator) < 0.5
    dipole = _dipole(rows, columns) if upright else _dipole(columns, rows).T
    return dipole.to(like, copy=True, memory_format=torch.contiguous_format)
