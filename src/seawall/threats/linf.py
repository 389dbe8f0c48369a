"""Linf: no value of the image changes by more than eps."""

import torch
from torch import Tensor

from seawall.runtime.errors import InputError
from seawall.runtime.seeds import uniform
from seawall.threats.threat import LEVELS, TOLERANCE, Threat
from seawall.threats.windows import Generator, random_signs, random_windows


class Linf(Threat):
    norm, title = "linf", "Linf"
    meaning = "a change of up to {} to every pixel"

    def size(self, change: Tensor) -> Tensor:
        return change.abs().flatten(1).amax(1)

    def check(self) -> None:
        if self.eps >= 1:
            raise InputError(
                f"An Linf eps of {self.eps:g} allows every image, because pixels lie in [0, 1]. "
                f"Did you mean {self.eps:g}/255?"
            )

    def project(self, origin: Tensor, point: Tensor) -> Tensor:
        radius = self.radius(point)
        return (point - origin).clamp_(-radius, radius).add_(origin).clamp_(0, 1)  # type: ignore[arg-type]

    def direction(self, gradient: Tensor, point: Tensor) -> Tensor:
        return gradient.sign()

    def sample(self, origin: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return (origin + self.radius(origin) * uniform(origin, generator)).clamp_(0, 1)

    def snap(self, origin: Tensor, point: Tensor) -> Tensor:
        reach = self.eps + TOLERANCE / 2
        lowest, highest = ((origin - reach) * LEVELS).ceil(), ((origin + reach) * LEVELS).floor()
        return (point * LEVELS).round().clamp(lowest, highest).clamp(0, LEVELS) / LEVELS

    def whole_box(self, pixels: int) -> Threat:
        return Linf(1.0)

    def minimise(self, origin: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
        reach = self.eps + TOLERANCE
        lowest, highest = (origin - reach).clamp(min=0), (origin + reach).clamp(max=1)
        point = slopes.detach().sign().mul_((lowest - highest) / 2).add_((lowest + highest) / 2)
        return (slopes * point).flatten(1).sum(1), point

    def square_start(self, origin: Tensor, generator: Generator) -> Tensor:
        """Vertical stripes."""
        return self.project(origin, origin + self.eps * random_signs(origin, generator, 1, origin.shape[3]))

    def square_move(self, origin: Tensor, best: Tensor, rows: int, columns: int, generator: Generator) -> Tensor:
        window = random_windows(best, rows, columns, generator)
        clean, now = origin.flatten(2).gather(2, window), best.flatten(2).gather(2, window)
        change = self.eps * random_signs(best, generator, 1)
        unchanged = ((clean + change).clamp_(0, 1) - now).abs_().amax((1, 2), keepdim=True) < 1e-7
        painted = (clean + torch.where(unchanged, -change, change)).clamp_(0, 1)
        return best.flatten(2).scatter(2, window, painted).view_as(best)
