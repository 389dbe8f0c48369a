"""Threat models: all norm geometry lives here. Images are (batch, ...) tensors of pixels in [0, 1]."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from seawall.runtime.rows import where_rows

LEVELS = 255
# Room for float32 rounding: 4,000 times smaller than one 8-bit level.
TOLERANCE = 1e-6


@dataclass(frozen=True)
class Threat(ABC):
    """The points within `eps` of an image that are also images."""

    eps: float
    norm: ClassVar[str]

    @abstractmethod
    def distance(self, origin: Tensor, point: Tensor) -> Tensor: ...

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
    def whole_box(self, pixels: int) -> "Threat":
        """The threat that reaches every image of this many pixels."""

    @abstractmethod
    def minimise(self, origin: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
        """For each row, the least of `(slopes * point).sum()` over all that `contains` accepts, and a point near it.

        Proofs rest on the value, so it may be too low but never too high. `origin` may be one row for all slopes.
        """

    def contains(self, origin: Tensor, point: Tensor) -> Tensor:
        """One bool per row. NaN is outside every threat."""
        is_image = ((point >= 0) & (point <= 1)).flatten(1).all(1)
        return is_image & (self.distance(origin.double(), point.double()) <= self.eps + TOLERANCE)

    def or_origin(self, origin: Tensor, point: Tensor) -> Tensor:
        """Each point that is allowed, and the origin in place of any other."""
        return where_rows(self.contains(origin, point), point, origin)

    def scaled(self, factor: float) -> "Threat":
        return type(self)(self.eps * factor)
