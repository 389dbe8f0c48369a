"""CROWN's bound on a reduced network, with optimised slopes (alpha-CROWN) and split ReLUs (beta-CROWN).

Each unit has one parameter. For a ReLU that is not split, it is the lower line's slope. For a split one, it is the
multiplier of the split. With cuts, each has a second: its cut's share in its upper bound. Any parameters within their
ranges give a true bound. The bound's gradient needs no autograd: it follows from one pass forwards, along the chosen
lines, from the bound's minimiser.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from seawall.proofs.cuts import Cut
from seawall.proofs.reduced import Objective, ReducedNetwork

# Branches are stored in float16.
LARGEST_MULTIPLIER = 2.0**15
MOMENTUM, SQUARES_MOMENTUM = 0.8, 0.99


class Schedule(NamedTuple):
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
    slopes: Tensor
    offsets: Tensor
    on_cuts: Tensor  # the share of each coefficient that went to the unit's cut; empty without cuts


class Optimum(NamedTuple):
    bound: Tensor
    parameters: Tensor
    coefficients: Tensor  # of the units' outputs, at the last step
    # These are averaged over the steps' minimisers.
    inputs: Tensor  # of the units
    variables: Tensor


class Relaxation:
    """`splits` is (units, batch): 1 where a ReLU's input is taken to be positive, -1 for negative, and otherwise 0."""

    def __init__(
        self, network: ReducedNetwork, objective: Objective, splits: Tensor | None = None, cuts: Sequence[Cut] = ()
    ) -> None:
        self.network, self.objective, self.cuts = network, objective, cuts
        self.splits = torch.zeros_like(network.is_relu) if splits is None else splits.to(network.is_relu.dtype)
        self.is_split, active, lines = self.splits.abs(), self.splits.relu(), network.lines
        whole = 1 - self.is_split
        self.is_free = network.is_relu * whole
        self.fixed_lower_slope = lines.lower_slope * (1 - network.is_relu) + active
        self.upper_slope, self.upper_offset = active.addcmul(lines.upper_slope, whole), lines.upper_offset * whole
        self.most = self.is_split * LARGEST_MULTIPLIER + whole
        if cuts:
            self.most = torch.cat([self.most, self.is_free])

    def first_parameters(self) -> Tensor:
        """CROWN's, which use no cut."""
        slopes = (self.network.lines.lower_slope * self.is_free).expand(-1, len(self.objective.bias))
        return torch.cat([slopes, torch.zeros_like(slopes)]) if self.cuts else slopes.contiguous()

    def evaluate(self, parameters: Tensor) -> Evaluation:
        network, weights = self.network, self.objective.weights.clone(memory_format=torch.contiguous_format)
        parameters, on_cuts = parameters[: network.units], parameters[network.units :]
        upper_slope, upper_offset = self.upper_slope, self.upper_offset
        if self.cuts:
            on_cuts = on_cuts * self.is_free
            upper_slope, upper_offset = (line.addcmul(line, on_cuts, value=-1) for line in (upper_slope, upper_offset))
        coefficients, bound = weights[network.pixels :], self.objective.bias.clone()
        # `below` is 1 where the lower line is taken, and 0 where the upper one is.
        below, slopes = torch.empty_like(parameters), self.fixed_lower_slope.addcmul(self.is_free, parameters)
        for layer, cut in reversed(list(zip_longest(network.layers, self.cuts))):
            units = layer.units
            torch.sign(coefficients[units], out=below[units]).relu_()
            torch.lerp(upper_slope[units], slopes[units], below[units], out=slopes[units])
            on_inputs = (coefficients[units] * slopes[units]).addcmul_(self.splits[units], parameters[units], value=-1)
            earlier = weights[: network.pixels + units.start]
            earlier += layer.transposed @ on_inputs
            bound += layer.bias @ on_inputs - layer.slack @ on_inputs.abs_()
            if cut:
                on_cut = on_cuts[units].addcmul_(on_cuts[units], below[units], value=-1) * coefficients[units]
                earlier += cut.transposed @ on_cut
                bound += cut.bias @ on_cut
        offsets = torch.lerp(upper_offset, network.lines.lower_offset, below)
        least, minimiser = network.threat.minimise(network.image, network.as_images(weights))
        bound += least + (coefficients * offsets).sum(0)
        return Evaluation(bound, minimiser, coefficients, slopes, offsets, on_cuts)

    def _forward(self, evaluation: Evaluation) -> tuple[Tensor, Tensor, Tensor]:
        """At the minimiser: the units' inputs, all the variables, and the bound's gradient."""
        network, coefficients = self.network, evaluation.coefficients
        variables = coefficients.new_empty(self.objective.weights.shape)
        variables[: network.pixels] = evaluation.minimiser.flatten(1).T
        inputs, outputs = torch.empty_like(coefficients), variables[network.pixels :]
        gradient = coefficients.new_empty(len(self.most), coefficients.shape[1])
        by_slope, by_share = gradient[: network.units], gradient[network.units :]
        for layer, cut in zip_longest(network.layers, self.cuts):
            units = layer.units
            earlier = variables[: network.pixels + units.start]
            torch.add(layer.weights @ earlier, layer.bias[:, None], out=inputs[units])
            torch.addcmul(evaluation.offsets[units], evaluation.slopes[units], inputs[units], out=outputs[units])
            if cut:
                torch.add(cut.weights @ earlier, cut.bias[:, None], out=by_share[units])
                outputs[units].addcmul_(evaluation.on_cuts[units], by_share[units])
        torch.mul(coefficients.relu().mul_(self.is_free).sub_(self.splits), inputs, out=by_slope)
        if self.cuts:
            by_share.sub_(self.upper_offset).addcmul_(self.upper_slope, inputs, value=-1)
            by_share.mul_(coefficients.clamp(max=0))
        return inputs, variables, gradient

    def optimise(self, parameters: Tensor, schedule: Schedule) -> Optimum:
        evaluation = self.evaluate(parameters)
        best, kept, parameters = evaluation.bound, parameters.clone(), parameters.clone()
        sizes = evaluation.coefficients.abs()
        rates = (sizes + sizes.mean(0)).mul_(self.is_split * schedule.multiplier_rate)
        rates.add_(self.is_free, alpha=schedule.slope_rate)
        if self.cuts:
            rates = torch.cat([rates, (self.is_free * schedule.slope_rate).expand_as(rates)])
        mean, squares = torch.zeros_like(parameters), torch.full_like(parameters, 1e-20)
        for step in range(1, schedule.steps + 1):
            inputs, variables, gradient = self._forward(evaluation)
            if step == 1:
                mean_inputs, mean_variables = inputs, variables
            else:
                mean_inputs.lerp_(inputs, 2 / (step + 1))
                mean_variables.lerp_(variables, 2 / (step + 1))
            mean.lerp_(gradient, 1 - MOMENTUM)
            squares.lerp_(gradient.square_(), 1 - SQUARES_MOMENTUM)
            size = schedule.decay ** (step - 1) * (1 - SQUARES_MOMENTUM**step) ** 0.5 / (1 - MOMENTUM**step)
            parameters.addcmul_(squares.rsqrt().mul_(mean), rates, value=size).relu_().clamp_(max=self.most)
            evaluation = self.evaluate(parameters)
            kept.lerp_(parameters, (evaluation.bound > best).to(kept.dtype))
            best = torch.fmax(best, evaluation.bound)
        return Optimum(best, kept, evaluation.coefficients, mean_inputs, mean_variables)


def confirm(
    network: ReducedNetwork,
    objective: Objective,
    parameters: Tensor | None = None,
    splits: Tensor | None = None,
    cuts: Sequence[Cut] = (),
) -> Tensor:
    """The bound in float64, which is what a proof rests on. Without parameters, it is CROWN's."""
    relaxation = Relaxation(network, objective, splits, cuts)
    given = relaxation.first_parameters() if parameters is None else parameters.double()
    bound = relaxation.evaluate(given.relu().clamp(max=relaxation.most)).bound
    return bound.nan_to_num(nan=-torch.inf, posinf=-torch.inf, neginf=-torch.inf)


def lower_bound(network: ReducedNetwork, objective: Objective, schedule: Schedule | None) -> Tensor:
    """CROWN's bound, with slopes of its own for each function if there is a schedule to optimise them by."""
    if schedule is None or not network.is_relu.any():
        return confirm(network, objective)
    relaxation = Relaxation(network.single, objective.float())
    return confirm(network, objective, relaxation.optimise(relaxation.first_parameters(), schedule).parameters)
