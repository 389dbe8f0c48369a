"""CROWN's bound on a reduced network, with optimised slopes (alpha-CROWN) and split ReLUs (beta-CROWN).

Each unit has one parameter. For a ReLU that is not split, it is the lower line's slope. For a split one, it is the
multiplier of the split. Any parameters give a true bound. The bound's gradient needs no autograd: it follows from
one pass forwards, along the chosen lines, from the bound's minimiser.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from seawall.proofs.reduced import Objective, ReducedNetwork

# Branches are stored in float16.
LARGEST_MULTIPLIER = 2.0**15
MOMENTUM, SQUARES_MOMENTUM = 0.8, 0.99


@dataclass(frozen=True)
class Schedule:
    """Of Adam. A multiplier's rate is a share of its unit's coefficient."""

    steps: int
    slope_rate: float
    multiplier_rate: float
    decay: float


class Evaluation(NamedTuple):
    bound: Tensor  # (batch,)
    minimiser: Tensor  # a batch of images
    # Each of these is (units, batch).
    coefficients: Tensor  # of the units' outputs
    below: Tensor  # 1 where the lower line was taken, and 0 where the upper one was
    slopes: Tensor
    offsets: Tensor


class Optimum(NamedTuple):
    bound: Tensor
    parameters: Tensor
    coefficients: Tensor  # of the units' outputs, at the last step
    inputs: Tensor  # of the units, averaged over the steps' minimisers
    minimiser: Tensor  # averaged likewise


class Relaxation:
    """`splits` is (units, batch): 1 where a ReLU's input is taken to be positive, -1 for negative, and otherwise 0."""

    def __init__(self, network: ReducedNetwork, objective: Objective, splits: Tensor | None = None) -> None:
        self.network, self.objective = network, objective
        self.splits = torch.zeros_like(network.is_relu) if splits is None else splits.to(network.is_relu.dtype)
        self.is_split, active, lines = self.splits.abs(), self.splits.relu(), network.lines
        whole = 1 - self.is_split
        self.is_free = network.is_relu * whole
        self.fixed_lower_slope = lines.lower_slope * (1 - network.is_relu) + active
        self.upper_slope, self.upper_offset = active.addcmul(lines.upper_slope, whole), lines.upper_offset * whole
        self.most = self.is_split * LARGEST_MULTIPLIER + whole

    def first_parameters(self) -> Tensor:
        return (self.network.lines.lower_slope * self.is_free).expand(-1, len(self.objective.bias)).contiguous()

    def evaluate(self, parameters: Tensor) -> Evaluation:
        network, weights = self.network, self.objective.weights.clone()
        coefficients = weights[network.pixels :]
        below, slopes = torch.empty_like(parameters), self.fixed_lower_slope.addcmul(self.is_free, parameters)
        bound = self.objective.bias.clone()
        for layer in reversed(network.layers):
            units = layer.units
            torch.sign(coefficients[units], out=below[units]).relu_()
            torch.lerp(self.upper_slope[units], slopes[units], below[units], out=slopes[units])
            on_inputs = (coefficients[units] * slopes[units]).addcmul_(self.splits[units], parameters[units], value=-1)
            earlier = layer.transposed @ on_inputs
            weights[: len(earlier)] += earlier
            bound += layer.bias @ on_inputs - layer.slack @ on_inputs.abs_()
        offsets = torch.lerp(self.upper_offset, network.lines.lower_offset, below)
        least, minimiser = network.threat.minimise(network.image, network.as_images(weights))
        bound += least + (coefficients * offsets).sum(0)
        return Evaluation(bound, minimiser, coefficients, below, slopes, offsets)

    def inputs_at(self, evaluation: Evaluation) -> Tensor:
        network, variables = self.network, torch.empty_like(self.objective.weights)
        variables[: network.pixels] = evaluation.minimiser.flatten(1).T
        inputs, outputs = torch.empty_like(evaluation.slopes), variables[network.pixels :]
        for layer in network.layers:
            units = layer.units
            inputs[units] = network.inputs_of(layer, variables)
            torch.addcmul(evaluation.offsets[units], evaluation.slopes[units], inputs[units], out=outputs[units])
        return inputs

    def optimise(self, parameters: Tensor, schedule: Schedule) -> Optimum:
        evaluation = self.evaluate(parameters)
        best, kept, parameters = evaluation.bound, parameters.clone(), parameters.clone()
        sizes = evaluation.coefficients.abs()
        rates = (sizes + sizes.mean(0)).mul_(self.is_split * schedule.multiplier_rate)
        rates.add_(self.is_free, alpha=schedule.slope_rate)
        mean, squares = torch.zeros_like(parameters), torch.full_like(parameters, 1e-20)
        mean_inputs, minimiser = torch.zeros_like(parameters), evaluation.minimiser
        for step in range(1, schedule.steps + 1):
            inputs = self.inputs_at(evaluation)
            mean_inputs.lerp_(inputs, 2 / (step + 1))
            gradient = evaluation.coefficients.relu().mul_(self.is_free).sub_(self.splits).mul_(inputs)
            mean.lerp_(gradient, 1 - MOMENTUM)
            squares.lerp_(gradient.square_(), 1 - SQUARES_MOMENTUM)
            size = schedule.decay ** (step - 1) * (1 - SQUARES_MOMENTUM**step) ** 0.5 / (1 - MOMENTUM**step)
            parameters.addcmul_(squares.rsqrt().mul_(mean), rates, value=size).relu_().clamp_(max=self.most)
            evaluation = self.evaluate(parameters)
            minimiser.lerp_(evaluation.minimiser, 2 / (step + 2))
            kept.lerp_(parameters, (evaluation.bound > best).to(kept.dtype))
            best = torch.fmax(best, evaluation.bound)
        return Optimum(best, kept, evaluation.coefficients, mean_inputs, minimiser)


def confirm(
    network: ReducedNetwork, objective: Objective, parameters: Tensor | None = None, splits: Tensor | None = None
) -> Tensor:
    """The bound in float64, which is what a proof rests on. Without parameters, it is CROWN's."""
    relaxation = Relaxation(network, objective, splits)
    given = relaxation.first_parameters() if parameters is None else parameters.double()
    bound = relaxation.evaluate(given.relu().clamp(max=relaxation.most)).bound
    return bound.nan_to_num(nan=-torch.inf, posinf=-torch.inf, neginf=-torch.inf)


def lower_bound(network: ReducedNetwork, objective: Objective, schedule: Schedule | None) -> Tensor:
    """CROWN's bound, with slopes of its own for each function if there is a schedule to optimise them by."""
    if schedule is None or not network.is_relu.any():
        return confirm(network, objective)
    relaxation = Relaxation(network.single, objective.float())
    return confirm(network, objective, relaxation.optimise(relaxation.first_parameters(), schedule).parameters)
