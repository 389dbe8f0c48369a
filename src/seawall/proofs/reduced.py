"""A model near one image, where most ReLUs never change sign and so are linear.

What is left are the open units: the ReLUs that may change sign, and all smooth activations. The variables are the
pixels and then the open units' outputs, and each unit's input is a linear function of the variables before it.
Tensors here have a row for each variable or unit and the batch last, which suits sparse products.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from seawall.proofs.activations import Lines
from seawall.proofs.affine import Interval
from seawall.proofs.graph import VALUE_WORK
from seawall.proofs.sparse import Layout, Matrix, Sparse
from seawall.threats.threat import Threat

# The values in one working tensor. A CPU is fastest when a step's tensors stay in its cache.
CPU_BATCH_VALUES, GPU_BATCH_VALUES = 2**18, 2**24


class Objective(NamedTuple):
    """Linear functions of the variables, to be bounded from below."""

    weights: Tensor  # (variables, batch)
    bias: Tensor  # (batch,)

    def select(self, which: Tensor) -> Objective:
        return Objective(self.weights.index_select(1, which), self.bias[which])

    def repeat(self, count: int) -> Objective:
        """Of one function."""
        return Objective(self.weights.expand(-1, count), self.bias.expand(count))

    def float(self) -> Objective:
        return Objective(self.weights.float(), self.bias.float())


@dataclass(frozen=True)
class Layer:
    """The open units of one depth. As deployed, their inputs are within `slack` of `weights @ variables + bias`."""

    units: slice
    weights: Matrix
    transposed: Matrix
    bias: Tensor
    slack: Tensor

    def float(self) -> Layer:
        return Layer(self.units, self.weights.float(), self.transposed.float(), self.bias.float(), self.slack.float())


@dataclass(frozen=True)
class ReducedNetwork:
    image: Tensor  # a batch of one
    threat: Threat
    layers: tuple[Layer, ...]
    # Each of these is (units, 1).
    inputs: Interval
    lines: Lines
    is_relu: Tensor  # 1.0 or 0.0

    @staticmethod
    def of_pixels(image: Tensor, threat: Threat) -> ReducedNetwork:
        none = image.new_zeros(0, 1)
        return ReducedNetwork(image, threat, (), Interval(none, none), Lines(none, none, none, none), none)

    @property
    def pixels(self) -> int:
        return self.image.numel()

    @property
    def units(self) -> int:
        return len(self.is_relu)

    @property
    def outputs(self) -> Interval:
        """The range of each unit's output."""
        lines, ends = self.lines, torch.stack(self.inputs)
        lower = (lines.lower_slope * ends + lines.lower_offset).amin(0) * (1 - self.is_relu)
        return Interval(lower, (lines.upper_slope * ends + lines.upper_offset).amax(0))

    @property
    def entries(self) -> int:
        return sum(layer.weights.numel() for layer in self.layers)

    @property
    def work(self) -> int:
        """About the work of one bound, in multiplications."""
        return 2 * self.entries + VALUE_WORK * (2 * self.pixels + 4 * self.units)

    @property
    def batch_size(self) -> int:
        values = CPU_BATCH_VALUES if self.image.is_cpu else GPU_BATCH_VALUES
        return min(max(values // (self.pixels + self.units) // 16, 1), values // 2**14) * 16

    @cached_property
    def single(self) -> ReducedNetwork:
        """In float32, for searching. Nothing is proved with it."""
        return replace(
            self,
            image=self.image.float(),
            layers=tuple(layer.float() for layer in self.layers),
            inputs=Interval(*(part.float() for part in self.inputs)),
            lines=Lines(*(part.float() for part in self.lines)),
            is_relu=self.is_relu.float(),
        )

    def with_layer(
        self, *, weights: Sparse, bias: Tensor, slack: Tensor, inputs: Interval, lines: Lines, is_relu: Tensor
    ) -> ReducedNetwork:
        def joined(old: Tensor, new: Tensor) -> Tensor:
            return torch.cat([old, new[:, None]])

        units = slice(self.units, self.units + len(bias))
        matrix, transposed = Layout(weights, self.pixels + self.units).fill(weights.values)
        return replace(
            self,
            layers=(*self.layers, Layer(units, matrix, transposed, bias, slack)),
            inputs=Interval(*map(joined, self.inputs, inputs, strict=True)),
            lines=Lines(*map(joined, self.lines, lines, strict=True)),
            is_relu=joined(self.is_relu, is_relu),
        )

    def inputs_of(self, layer: Layer, variables: Tensor) -> Tensor:
        return (layer.weights @ variables[: self.pixels + layer.units.start]).add_(layer.bias[:, None])

    def as_images(self, columns: Tensor) -> Tensor:
        return torch.unflatten(columns[: self.pixels].T, 1, self.image.shape[1:])

    def value_and_gradient(self, objective: Objective, images: Tensor, softness: Tensor) -> tuple[Tensor, Tensor]:
        """The value is exact for ReLUs, and takes a smooth unit to lie midway between its lines.

        For the gradient, each row's `softness` rounds a ReLU's corner over that share of its input's range.
        """
        widths = ((self.inputs.upper - self.inputs.lower) * softness).clamp_(min=1e-12)
        variables = torch.empty_like(objective.weights)
        variables[: self.pixels] = images.flatten(1).T
        outputs, smooth, slopes = variables[self.pixels :], 1 - self.is_relu, []
        smooth_slope = smooth * (self.lines.lower_slope + self.lines.upper_slope) / 2
        smooth_offset = smooth * (self.lines.lower_offset + self.lines.upper_offset) / 2
        for layer in self.layers:
            inputs = self.inputs_of(layer, variables)
            gates = (inputs / widths[layer.units]).sigmoid_()
            slopes.append(gates.mul_(self.is_relu[layer.units]).add_(smooth_slope[layer.units]))
            smooth_outputs = smooth_offset[layer.units].addcmul(smooth_slope[layer.units], inputs)
            torch.addcmul(smooth_outputs, self.is_relu[layer.units], inputs.relu_(), out=outputs[layer.units])
        gradient = objective.weights.clone()
        for layer, slope in zip(reversed(self.layers), reversed(slopes), strict=True):
            earlier = layer.transposed @ (gradient[self.pixels :][layer.units] * slope)
            gradient[: len(earlier)] += earlier
        return (objective.weights * variables).sum(0) + objective.bias, self.as_images(gradient)
