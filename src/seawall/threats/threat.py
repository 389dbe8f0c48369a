"""Threat models: all norm geometry lives here. Images are (batch, ...) tensors of pixels in [0, 1]."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from seawall.runtime.rows import per_row, where_rows
from seawall.threats.windows import Generator, random_windows

LEVELS = 255
# Room for float32 rounding: 4,000 times smaller than one 8-bit level.
TOLERANCE = 1e-6
# A float32 projection of a large image overshoots by less than this share of eps.
ROUNDING_SLACK = 1e-4


@dataclass(frozen=True)
class Threat(ABC):
    """The points within `eps` of an image that are also images."""

    eps: float
    # A radius for each row, which `project`, `direction`, `climb` and `sample` take in place of eps.
    radii: Tensor | None = field(default=None, compare=False, repr=False, kw_only=True)
    norm: ClassVar[str]  # as users type it
    title: ClassVar[str]  # as reports print it
    meaning: ClassVar[str] = "a change of size {}"  # the budget in plain words, with a place for eps
    smallest: ClassVar[float] = 0.0  # the least radius above 0 that allows a change, where the norm counts
    smallest_window: ClassVar[int] = 1  # the side of the least square that `square_move` can change

    @abstractmethod
    def size(self, change: Tensor) -> Tensor:
        """The norm of each row."""

    @abstractmethod
    def project(self, origin: Tensor, point: Tensor) -> Tensor:
        """The nearest allowed point."""

    @abstractmethod
    def direction(self, gradient: Tensor, point: Tensor) -> Tensor:
        """The steepest ascent from `point`, of norm at most 1."""

    @abstractmethod
    def sample(self, origin: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """A random allowed point."""

    @abstractmethod
    def snap(self, origin: Tensor, point: Tensor) -> Tensor:
        """An 8-bit image near `point`. It is allowed whenever `origin` is an 8-bit image."""

    @abstractmethod
    def whole_box(self, pixels: int) -> Threat:
        """The threat that reaches every image of this many pixels."""

    @abstractmethod
    def minimise(self, origin: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
        """For each row, the least of `(slopes * point).sum()` over all that `contains` accepts, and a point near it.

        Proofs rest on the value, so it may be too low but never too high. `origin` may be one row for all slopes.
        """

    def check(self) -> None:  # noqa: B027
        """Refuse an eps that cannot be what the user meant."""

    def climb(
        self, origin: Tensor, point: Tensor, gradient: Tensor, size: float | Tensor, memory: dict[str, Tensor]
    ) -> Tensor:
        """The allowed point after one of many steps up a gradient. `size` is a share of eps.

        `memory` lasts for one attack, and each tensor in it has one entry for each row.
        """
        return self.leap(origin, point, gradient, size)

    def leap(self, origin: Tensor, point: Tensor, gradient: Tensor, size: float | Tensor) -> Tensor:
        """The allowed point after one step of steepest ascent."""
        return self.project(origin, self.direction(gradient, point).mul_(size * self.radius(point)).add_(point))

    def below(self, distance: Tensor) -> Tensor:
        """The largest radius at which a counterexample would be nearer than one at this distance."""
        return distance * (1 - ROUNDING_SLACK)

    def fitted(self, eps: float) -> Self:
        """The threat of this norm with about this radius. It must be one that a user could ask for."""
        return replace(self, eps=eps)

    def radius(self, like: Tensor) -> float | Tensor:
        """eps, or each row's radius in a shape that broadcasts against `like`."""
        return self.eps if self.radii is None else per_row(self.radii.to(like), like)

    def with_radii(self, radii: Tensor) -> Self:
        return replace(self, radii=radii)

    def square_start(self, origin: Tensor, generator: Generator) -> Tensor:
        """Square Attack's first point."""
        return self.sample(origin, generator)

    def square_move(self, origin: Tensor, best: Tensor, rows: int, columns: int, generator: Generator) -> Tensor:
        """Square Attack's next point: `best`, with a random window of this size changed."""
        window = random_windows(best, rows, columns, generator)
        fresh = self.sample(origin, generator).flatten(2).gather(2, window)
        return self.project(origin, best.flatten(2).scatter(2, window, fresh).view_as(best))

    def distance(self, origin: Tensor, point: Tensor) -> Tensor:
        return self.size(point - origin)

    def reaches(self, distance: Tensor) -> Tensor:
        return distance <= self.eps + TOLERANCE

    def mend_rounding(self, origin: Tensor, point: Tensor) -> Tensor:
        """Project again each point that rounding has left just outside. One that is further out stays there."""
        point = where_rows(
            (point - point.clamp(0, 1)).abs().flatten(1).amax(1) <= 10 * TOLERANCE, point.clamp(0, 1), point
        )
        distance = self.distance(origin.double(), point.double())
        is_near = distance <= self.eps * (1 + ROUNDING_SLACK) + 2 * TOLERANCE
        inset = TOLERANCE
        while inset < 10 * ROUNDING_SLACK and (outside := is_near & ~self.reaches(distance)).any():
            point, inset = where_rows(outside, self.scaled(1 - inset).project(origin, point), point), 4 * inset
            distance = self.distance(origin.double(), point.double())
        return point

    def contains(self, origin: Tensor, point: Tensor) -> Tensor:
        """One bool per row. NaN is outside every threat."""
        is_image = ((point >= 0) & (point <= 1)).flatten(1).all(1)
        return is_image & self.reaches(self.distance(origin.double(), point.double()))

    def or_origin(self, origin: Tensor, point: Tensor) -> Tensor:
        """Each point that is allowed, and the origin in place of any other."""
        return where_rows(self.contains(origin, point), point, origin)

    def scaled(self, factor: float) -> Threat:
        return replace(self, eps=self.eps * factor, radii=None if self.radii is None else self.radii * factor)
