"""Bounds for affine operators. Every value is a flat row: (rows, size).

The deployed model rounds, so an operator's output is its exact one plus an error. The error is at most `rounding`
times the summed sizes of the terms, in whatever order they are added.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_input

ROUNDOFF = 2.0**-24
# These cover the prover's own rounding, in float64, many times over.
SPARE_OPERATIONS = 2
# No proof holds a larger value, so no term of a sum can have overflowed float32.
LARGEST = 1e20
# Covers a million terms that underflow or that a device flushes to zero, even if only their weights do.
UNDERFLOW = 1e6 * LARGEST * 2.0**-126
# A bound on one unit has few coefficients. Below this share, a CPU takes them through a convolution one by one.
SPARSE_SHARE = 0.03


class Interval(NamedTuple):
    lower: Tensor
    upper: Tensor

    def size(self) -> Tensor:
        return torch.maximum(-self.lower, self.upper)


def rounding_of(operations: int) -> float:
    """The relative error after so many float32 operations."""
    return math.expm1((operations + SPARE_OPERATIONS) * ROUNDOFF)


class Affine(ABC):
    """`linear(*inputs) + offset`."""

    def __init__(self, offset: Tensor, rounding: float, terms: int, offset_size: Tensor | None = None) -> None:
        self.offset, self.rounding = offset, rounding
        self.offset_error = rounding * (offset.abs() if offset_size is None else offset_size) + UNDERFLOW
        self.multiplications = terms * len(offset)

    @abstractmethod
    def linear(self, *inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def magnitude(self, *inputs: Tensor) -> Tensor:
        """`linear`, with the absolute value of each weight."""

    @abstractmethod
    def transpose(self, coefficients: Tensor) -> Sequence[Tensor]:
        """From coefficients of the output to coefficients of each input."""

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.linear(*inputs) + self.offset

    def error(self, *inputs: Interval) -> Tensor:
        return self.rounding * self.magnitude(*(each.size() for each in inputs)) + self.offset_error

    def interval(self, *inputs: Interval) -> Interval:
        centres = [torch.lerp(lower, upper, 0.5) for lower, upper in inputs]
        radii = [
            (each.upper - centre).add(each.size(), alpha=self.rounding)
            for each, centre in zip(inputs, centres, strict=True)
        ]
        centre, radius = self(*centres), self.magnitude(*radii) + self.offset_error
        return Interval(centre - radius, centre + radius)


class Gather(Affine):
    """Any movement of values. `sources` indexes the joined inputs, and the index past their end takes the offset."""

    def __init__(self, sources: Tensor, offset: Tensor, input_sizes: Sequence[int]) -> None:
        super().__init__(offset, rounding_of(0), terms=1)
        self.sources, self.input_sizes = sources, list(input_sizes)

    def linear(self, *inputs: Tensor) -> Tensor:
        return torch.cat([*inputs, inputs[0].new_zeros(len(inputs[0]), 1)], 1).index_select(1, self.sources)

    def magnitude(self, *inputs: Tensor) -> Tensor:
        return self.linear(*inputs)

    def transpose(self, coefficients: Tensor) -> Sequence[Tensor]:
        joined = coefficients.new_zeros(len(coefficients), sum(self.input_sizes) + 1)
        return torch.split(joined.index_add(1, self.sources, coefficients)[:, :-1], self.input_sizes, 1)

    def interval(self, *inputs: Interval) -> Interval:
        return Interval(self(*(each.lower for each in inputs)), self(*(each.upper for each in inputs)))


class Sum(Affine):
    """A weighted sum, value by value. With one input, it is a normalisation."""

    def __init__(
        self, weights: Sequence[Tensor], offset: Tensor, operations: int = 3, offset_size: Tensor | None = None
    ) -> None:
        super().__init__(offset, rounding_of(operations), len(weights), offset_size)
        self.weights = weights

    def linear(self, *inputs: Tensor) -> Tensor:
        return _weighted(self.weights, inputs)

    def magnitude(self, *inputs: Tensor) -> Tensor:
        return _weighted([weight.abs() for weight in self.weights], inputs)

    def transpose(self, coefficients: Tensor) -> Sequence[Tensor]:
        return [coefficients * weight for weight in self.weights]


def _weighted(weights: Sequence[Tensor], inputs: Sequence[Tensor]) -> Tensor:
    total = weights[0] * inputs[0]
    for weight, each in zip(weights[1:], inputs[1:], strict=True):
        total = total.addcmul(weight, each)
    return total


class Leaky(Sum):
    """A leaky ReLU of any slope, from `x` and `relu(x)`. Written so, it can be split as a ReLU is."""

    def __init__(self, slope: Tensor) -> None:
        super().__init__([slope, 1 - slope], torch.zeros_like(slope))

    def interval(self, *inputs: Interval) -> Interval:
        lower, upper = inputs[0]
        corners = torch.stack([self(x, x.relu()) for x in (lower, upper, upper.clamp(max=0).maximum(lower))])
        error = self.error(*inputs)
        return Interval(corners.amin(0) - error, corners.amax(0) + error)


class Maximum(Sum):
    """The larger of `a` and `b`, from `a`, `b` and `relu(b - a)`."""

    def __init__(self, zeros: Tensor) -> None:
        super().__init__([zeros + 1, zeros, zeros + 1], zeros)

    def interval(self, *inputs: Interval) -> Interval:
        a, b, _ = inputs
        return Interval(torch.maximum(a.lower, b.lower), torch.maximum(a.upper, b.upper))


class Dense(Affine):
    """A product with an (outputs, inputs) matrix, at one position or several."""

    def __init__(self, weight: Tensor, offset: Tensor, operand_rounding: float) -> None:
        super().__init__(offset, rounding_of(weight.shape[1] + 3) + operand_rounding, weight.shape[1])
        self.weight, self.absolute, self.operand_rounding = weight, weight.abs(), operand_rounding

    def error(self, *inputs: Interval) -> Tensor:
        # Adding a zero rounds nothing, and most ReLUs are off. For a wide layer, that is most of the margin.
        sizes = inputs[0].size().reshape(-1, self.weight.shape[1])
        terms = (sizes != 0).sum(1, keepdim=True).to(sizes.dtype)
        rounding = ((terms + 3 + SPARE_OPERATIONS) * ROUNDOFF).expm1() + self.operand_rounding
        return self.magnitude((rounding * sizes).view(len(inputs[0].lower), -1)) + self.offset_error

    def linear(self, *inputs: Tensor) -> Tensor:
        return _times(inputs[0], self.weight.T)

    def magnitude(self, *inputs: Tensor) -> Tensor:
        return _times(inputs[0], self.absolute.T)

    def transpose(self, coefficients: Tensor) -> Sequence[Tensor]:
        return [_times(coefficients, self.weight)]


def _times(rows: Tensor, matrix: Tensor) -> Tensor:
    return (rows.reshape(-1, len(matrix)) @ matrix).view(len(rows), -1)


class Geometry(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int


class Convolution(Affine):
    def __init__(
        self, weight: Tensor, offset: Tensor, geometry: Geometry, input_shape: Sequence[int], operand_rounding: float
    ) -> None:
        """`offset` has the shape of one output, and `input_shape` is that of one input: (channels, height, width)."""
        super().__init__(offset.flatten(), rounding_of(weight[0].numel() + 1) + operand_rounding, weight[0].numel())
        self.weight, self.absolute, self.geometry = weight, weight.abs(), geometry
        self.input_shape, self.output_shape = input_shape, offset.shape[-3:]

    def linear(self, *inputs: Tensor) -> Tensor:
        return self._convolve(inputs[0], self.weight)

    def magnitude(self, *inputs: Tensor) -> Tensor:
        return self._convolve(inputs[0], self.absolute)

    def transpose(self, coefficients: Tensor) -> Sequence[Tensor]:
        maps = coefficients.reshape(-1, *self.output_shape)
        if maps.is_cpu and not torch.is_grad_enabled() and maps.count_nonzero() < SPARSE_SHARE * maps.numel():
            return [self._spread_each(maps.flatten(2)).reshape(len(coefficients), -1)]
        spread = conv2d_input((len(maps), *self.input_shape), self.weight, maps, *self.geometry)
        return [spread.reshape(len(coefficients), -1)]

    @cached_property
    def _taps(self) -> Tensor:
        """(groups, positions, taps): the input that each weight meets, counted from 1. Padding is 0."""
        inputs = torch.arange(1, math.prod(self.input_shape) + 1, dtype=torch.float64).view(1, *self.input_shape)
        stride, padding, dilation, groups = self.geometry
        windows = functional.unfold(
            inputs, self.weight.shape[2:], *(tuple(each) for each in (dilation, padding, stride))
        )
        return torch.unflatten(windows[0], 0, (groups, -1)).mT.long().contiguous()

    def _spread_each(self, maps: Tensor) -> Tensor:
        rows, channels, positions = maps.nonzero(as_tuple=True)
        spread = maps.new_zeros(len(maps), 1 + math.prod(self.input_shape))
        inputs = self._taps[channels // (len(self.weight) // self.geometry.groups), positions]
        terms = self.weight.flatten(1)[channels].mul_(maps[rows, channels, positions, None])
        spread.view(-1).scatter_add_(0, inputs.add_(rows[:, None] * spread.shape[1]).flatten(), terms.flatten())
        return spread[:, 1:]

    def _convolve(self, rows: Tensor, weight: Tensor) -> Tensor:
        maps = functional.conv2d(rows.reshape(-1, *self.input_shape), weight, None, *self.geometry)
        return maps.reshape(len(rows), -1)


class Pool(Affine):
    """A linear function with no negative weight, such as an average. Torch's own kernel gives it every argument."""

    def __init__(self, function: Callable[[Tensor], Tensor], input_shape: Sequence[int], zeros: Tensor, terms: int):
        super().__init__(zeros, rounding_of(terms + 3), terms)
        self.function, self.input_shape = function, input_shape

    def linear(self, *inputs: Tensor) -> Tensor:
        return self.function(inputs[0].reshape(-1, *self.input_shape)).reshape(len(inputs[0]), -1)

    def magnitude(self, *inputs: Tensor) -> Tensor:
        return self.linear(*inputs)

    def transpose(self, coefficients: Tensor) -> Sequence[Tensor]:
        with torch.enable_grad():
            blank = coefficients.new_zeros(len(coefficients), math.prod(self.input_shape), requires_grad=True)
            return torch.autograd.grad(self.linear(blank), blank, coefficients, create_graph=coefficients.requires_grad)
