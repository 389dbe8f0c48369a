"""Bounds for functions of one value: an interval, and a line below and above. Both cover the model's rounding."""

import math
from abc import ABC, abstractmethod
from itertools import pairwise
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from seawall.proofs.affine import ROUNDOFF, Interval

# Float32 kernels are accurate to a few units in the last place, of their input or their output.
KERNEL_ERROR = 32 * ROUNDOFF
# For the prover's own rounding, in float64.
OWN_ERROR = 1e-12
BISECTIONS = 14


class Lines(NamedTuple):
    lower_slope: Tensor
    lower_offset: Tensor
    upper_slope: Tensor
    upper_offset: Tensor


class Activation(ABC):
    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def interval(self, bounds: Interval) -> Interval: ...

    @abstractmethod
    def lines(self, bounds: Interval) -> Lines: ...


class ReLU(Activation):
    def __call__(self, x: Tensor) -> Tensor:
        return x.relu()

    def interval(self, bounds: Interval) -> Interval:
        return Interval(bounds.lower.relu(), bounds.upper.relu())

    def lines(self, bounds: Interval) -> Lines:
        """The lower slope is CROWN's, which leaves the least area. Any other in [0, 1] is as sound."""
        lower, upper = bounds.lower.clamp(max=0), bounds.upper.clamp(min=0)
        slope = upper / (upper - lower).clamp_min(torch.finfo(upper.dtype).tiny)
        offset = torch.maximum(-slope * lower, upper - slope * upper) * (1 + OWN_ERROR)
        return Lines((upper > -lower).to(slope.dtype), torch.zeros_like(slope), slope, offset)


class Curve(Activation):
    """A function that is convex or concave between its `bends`, and monotone between its `turns`."""

    bends: ClassVar[tuple[float, ...]] = ()
    turns: ClassVar[tuple[float, ...]] = ()

    @abstractmethod
    def derivative(self, x: Tensor) -> Tensor: ...

    def error(self, exact: Interval, bounds: Interval) -> Tensor:
        return KERNEL_ERROR * (1 + exact.size())

    def interval(self, bounds: Interval) -> Interval:
        exact = self.image(bounds)
        error = self.error(exact, bounds)
        return Interval(exact.lower - error, exact.upper + error)

    def lines(self, bounds: Interval) -> Lines:
        """Of a flat line, the chord and the middle's tangent, each moved until it fits, the closest at the middle."""
        lower, upper = bounds
        middle = (lower + upper) / 2
        chord = (self(upper) - self(lower)) / (upper - lower).clamp_min(OWN_ERROR)
        slopes = torch.stack([chord, self.derivative(middle), torch.zeros_like(chord)])
        least, most = self.residual(bounds, slopes)
        below = (slopes * middle + least).max(0, keepdim=True).indices
        above = (slopes * middle + most).min(0, keepdim=True).indices
        error = self.error(self.image(bounds), bounds) + OWN_ERROR * slopes.abs().amax(0) * bounds.size()
        return Lines(
            lower_slope=slopes.gather(0, below)[0],
            lower_offset=least.gather(0, below)[0] - error,
            upper_slope=slopes.gather(0, above)[0],
            upper_offset=most.gather(0, above)[0] + error,
        )

    def image(self, bounds: Interval) -> Interval:
        """The exact function's range."""
        return _span([self(x) for x in _cut(bounds, self.turns)])

    def residual(self, bounds: Interval, slopes: Tensor) -> Interval:
        """Bounds on `f(x) - slope * x`. Between two bends, it lies between its chord and any of its tangents."""
        values = []
        for start, end in pairwise(_cut(bounds, self.bends)):
            touch = self._where_slope_is(slopes, start, end)
            height, tilt = self(touch) - slopes * touch, self.derivative(touch) - slopes
            values += [self(x) - slopes * x for x in (start, end)]
            values += [height + tilt * (x - touch) for x in (start, end)]
        return _span(values)

    def _where_slope_is(self, slopes: Tensor, start: Tensor, end: Tensor) -> Tensor:
        point, step = (start + end) / 2, (end - start) / 2
        curvature = (self(start) + self(end) - 2 * self(point)).sign()
        for _ in range(BISECTIONS):
            step = step / 2
            point = point + step * curvature * (slopes - self.derivative(point)).sign()
        return point


def _cut(bounds: Interval, points: tuple[float, ...]) -> list[Tensor]:
    return [bounds.lower, *(bounds.upper.clamp(max=point).maximum(bounds.lower) for point in points), bounds.upper]


def _span(values: list[Tensor]) -> Interval:
    stacked = torch.stack(values)
    return Interval(stacked.amin(0), stacked.amax(0))


class Sigmoid(Curve):
    bends = (0.0,)

    def __call__(self, x: Tensor) -> Tensor:
        return x.sigmoid()

    def derivative(self, x: Tensor) -> Tensor:
        return x.sigmoid() * (-x).sigmoid()


class Tanh(Curve):
    bends = (0.0,)

    def __call__(self, x: Tensor) -> Tensor:
        return x.tanh()

    def derivative(self, x: Tensor) -> Tensor:
        return 1 - x.tanh().square()


class Gated(Curve):
    """`x` times a gate. The gate's error is multiplied by `x`, even where the product is near 0."""

    def error(self, exact: Interval, bounds: Interval) -> Tensor:
        return KERNEL_ERROR * (1 + bounds.size())


class SiLU(Gated):
    bends = -2.399357280515468, 2.399357280515468
    turns = (-1.278464542761074,)

    def __call__(self, x: Tensor) -> Tensor:
        return functional.silu(x)

    def derivative(self, x: Tensor) -> Tensor:
        gate = x.sigmoid()
        return gate * (1 + x * (1 - gate))


class GELU(Gated):
    bends = -math.sqrt(2), math.sqrt(2)
    turns = (-0.751791524693564,)

    def __call__(self, x: Tensor) -> Tensor:
        return functional.gelu(x)

    def derivative(self, x: Tensor) -> Tensor:
        return torch.special.ndtr(x) + x * (-x.square() / 2).exp() / math.sqrt(2 * math.pi)  # type: ignore[no-any-return]


class TanhGELU(Gated):
    bends = -1.4185040087908283, 1.4185040087908283
    turns = (-0.7524614220710163,)

    def __call__(self, x: Tensor) -> Tensor:
        return functional.gelu(x, approximate="tanh")

    def derivative(self, x: Tensor) -> Tensor:
        scale, cubic = math.sqrt(8 / math.pi), 0.044715
        gate = (scale * (x + cubic * x**3)).sigmoid()
        return gate * (1 + x * (1 - gate) * scale * (1 + 3 * cubic * x.square()))


class Hardswish(Gated):
    bends = -3.0, 3.0
    turns = (-1.5,)

    def __call__(self, x: Tensor) -> Tensor:
        return functional.hardswish(x)

    def derivative(self, x: Tensor) -> Tensor:
        return torch.where(x.abs() < 3, x / 3 + 0.5, (x > 0).to(x.dtype))


class Exp(Curve):
    def __call__(self, x: Tensor) -> Tensor:
        return x.exp()

    def derivative(self, x: Tensor) -> Tensor:
        return x.exp()


class Reciprocal(Curve):
    """Of a softmax's denominator, which is at least 1."""

    bends = (1.0,)

    def __call__(self, x: Tensor) -> Tensor:
        return x.clamp(min=1).reciprocal()

    def derivative(self, x: Tensor) -> Tensor:
        return -self(x).square() * (x > 1)


class Sine(Curve):
    """It bends and turns without end, but its extremes have a closed form."""

    def __call__(self, x: Tensor) -> Tensor:
        return x.sin()

    def derivative(self, x: Tensor) -> Tensor:
        return x.cos()

    def error(self, exact: Interval, bounds: Interval) -> Tensor:
        return KERNEL_ERROR * (1 + bounds.size())

    def image(self, bounds: Interval) -> Interval:
        return self.residual(bounds, torch.zeros_like(bounds.lower))

    def residual(self, bounds: Interval, slopes: Tensor) -> Interval:
        # The dips lie on one straight line and the peaks on another, so only the first and last of each can matter.
        lower, upper = bounds
        points, angle = [lower, upper], slopes.clamp(-1, 1).acos()
        for phase in angle, -angle:
            first, last = ((lower - phase) / math.tau).ceil(), ((upper - phase) / math.tau).floor()
            points += [(phase + math.tau * count).clamp(lower, upper) for count in (first, last)]
        return _span([x.sin() - slopes * x for x in points])
