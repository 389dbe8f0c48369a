"""L0: at most eps pixels change, by any amount. All channels of one pixel count once."""

import math
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from seawall.runtime.errors import InputError
from seawall.runtime.rows import per_row
from seawall.runtime.seeds import uniform
from seawall.threats.threat import LEVELS, TOLERANCE, Threat
from seawall.threats.windows import Generator

# How much of its running score a pixel forgets in a step of size 1, and the head start of one that has changed.
FORGETTING, HEAD_START = 0.5, 1.0


def _to_corner(point: Tensor, heading: Tensor) -> Tensor:
    """The change that takes each value to 0 or 1, the way of its heading. Without a heading, it stays."""
    sign = heading.sign()
    return sign.clamp(min=0) - point * sign.abs()


def _is_changed(change: Tensor) -> Tensor:
    return (change != 0).any(1, keepdim=True)


class L0(Threat):
    norm, title = "l0", "L0"
    meaning = "any change to at most {} of the pixels"
    smallest = 1.0

    def size(self, change: Tensor) -> Tensor:
        total = change.abs().flatten(1).sum(1)
        # A change that is infinite or NaN stays so, as in every norm.
        return torch.where(total.isfinite(), _is_changed(change).flatten(1).sum(1), total)

    def check(self) -> None:
        if self.eps != int(self.eps):
            raise InputError(f"An L0 eps counts pixels, so it must be a whole number, not {self.eps:g}.")

    def _best(self, scores: Tensor) -> Tensor:
        """Flags for the pixels with the highest scores, as many as the radius allows. Both have one channel."""
        flat = scores.flatten(1)
        places = flat.topk(min(flat.shape[1], math.floor(self.eps + TOLERANCE)), dim=1).indices
        allowed = torch.arange(1, places.shape[1] + 1, device=flat.device) <= self.radius(flat) + TOLERANCE
        return (
            torch.zeros_like(flat, dtype=torch.bool).scatter_(1, places, allowed.expand_as(places)).view(scores.shape)
        )

    def project(self, origin: Tensor, point: Tensor) -> Tensor:
        clipped = point.clamp(0, 1)
        saved = (clipped - origin) * (2 * point - origin - clipped)
        return torch.where(self._best(saved.sum(1, keepdim=True)), clipped, origin)

    def direction(self, gradient: Tensor, point: Tensor) -> Tensor:
        # Scaled by the radius, as in every norm, it is the best change for a linear score.
        change = _to_corner(point, gradient)
        return change * self._best((change * gradient).sum(1, keepdim=True)) / (self.radius(point) + 1e-30)

    def leap(self, origin: Tensor, point: Tensor, gradient: Tensor, size: float | Tensor) -> Tensor:
        # A pixel that changes at all may as well change as far as it can.
        return self.climb(origin, point, gradient, 2.0, {})

    def climb(
        self, origin: Tensor, point: Tensor, gradient: Tensor, size: float | Tensor, memory: dict[str, Tensor]
    ) -> Tensor:
        """The pixels compete by a running mean of what each adds to the score, so no one gradient evicts them all."""
        changed, step = _is_changed(point - origin), size + point.new_zeros(len(point), 1, 1, 1)
        corner = (origin + _to_corner(origin, gradient)).clamp_(0, 1)
        values = torch.where(changed, (point + step * gradient.sign()).clamp_(0, 1), corner)
        gains = ((values - origin) * gradient).sum(1, keepdim=True)
        gains /= per_row(gains.flatten(1).amax(1).clamp_min(1e-30), gains)
        earlier = memory.get("pixel scores", HEAD_START * changed.to(gains))
        memory["pixel scores"] = earlier.lerp(gains, (FORGETTING * step).clamp(0.01, 1))
        return torch.where(self._best(memory["pixel scores"]), values, origin)

    def fitted(self, eps: float) -> Self:
        return replace(self, eps=float(max(self.smallest, math.floor(eps))))

    def below(self, distance: Tensor) -> Tensor:
        return distance - 1

    def sample(self, origin: Tensor, generator: torch.Generator | None = None) -> Tensor:
        corners = (uniform(origin, generator) > 0).to(origin)
        return torch.where(self._best(uniform(origin[:, :1], generator)), corners, origin)

    def snap(self, origin: Tensor, point: Tensor) -> Tensor:
        return (point * LEVELS).round() / LEVELS

    def whole_box(self, pixels: int) -> Threat:
        return L0(float(pixels))

    def minimise(self, origin: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
        change = _to_corner(origin, -slopes.detach())
        point = origin + change * self._best(-(change * slopes.detach()).sum(1, keepdim=True))
        return (slopes * point).flatten(1).sum(1), point

    def square_move(self, origin: Tensor, best: Tensor, rows: int, columns: int, generator: Generator) -> Tensor:
        """Sparse-RS (Croce et al., 2022): swap some of the changed pixels for random ones. A wide window swaps more."""
        swapped = max(1, int(self.eps * rows * columns / (2 * origin[0, 0].numel())))
        luck = uniform(origin[:, :1], generator)
        kept = L0(max(0.0, self.eps - swapped))._best(luck + 4 * _is_changed(best - origin))
        added = L0(min(self.eps, swapped))._best(uniform(luck, generator))
        return torch.where(added, (uniform(origin, generator) > 0).to(origin), torch.where(kept, best, origin))
