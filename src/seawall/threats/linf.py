"""Linf: no value of the image changes by more than eps."""

import torch
from torch import Tensor

from seawall.runtime.seeds import uniform
from seawall.threats.threat import LEVELS, TOLERANCE, Threat


class Linf(Threat):
    norm = "linf"

    def distance(self, origin: Tensor, point: Tensor) -> Tensor:
        return (point - origin).abs().flatten(1).amax(1)

    def project(self, origin: Tensor, point: Tensor) -> Tensor:
        return (point - origin).clamp_(-self.eps, self.eps).add_(origin).clamp_(0, 1)

    def direction(self, gradient: Tensor, point: Tensor) -> Tensor:
        return gradient.sign()

    def sample(self, origin: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return (origin + self.eps * uniform(origin, generator)).clamp_(0, 1)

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
