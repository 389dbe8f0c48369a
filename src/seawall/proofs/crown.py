"""CROWN: bound each open unit by the units before it, depth after depth. That also builds the reduced network."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from seawall.proofs.activations import OWN_ERROR, Activation, Lines, ReLU
from seawall.proofs.affine import Interval
from seawall.proofs.graph import PIXELS, Graph
from seawall.proofs.intervals import MOST_COEFFICIENTS, Bounds, differences, propagate
from seawall.proofs.reduced import Objective, ReducedNetwork
from seawall.proofs.relaxation import Schedule, lower_bound
from seawall.proofs.sparse import Sparse
from seawall.threats.threat import Threat

# Of the reduced network, which takes 40 bytes for each.
MOST_ENTRIES = 12_000_000


@dataclass(frozen=True)
class Reduction:
    network: ReducedNetwork
    margins: Objective  # the label's score minus each rival's
    least: Tensor  # a lower bound on each margin
    intervals: Mapping[int, Interval]


class _Units(NamedTuple):
    """Some open units, on their way into a layer."""

    weights: Sparse
    bias: Tensor
    slack: Tensor
    inputs: Interval
    lines: Lines
    is_relu: Tensor


def _is_open(activation: Activation, inputs: Interval) -> Tensor:
    linear = (inputs.lower >= 0) | (inputs.upper <= 0)
    return ~linear if isinstance(activation, ReLU) else torch.ones_like(linear)


class Reducer:
    """Its generators pause after each batch. Before a layer, they yield an estimate of its multiplications."""

    def __init__(self, graph: Graph, image: Tensor, threat: Threat, schedule: Schedule | None = None) -> None:
        self.graph, self.schedule = graph, schedule
        self.bounds, self.network = Bounds(graph, image, threat), ReducedNetwork.of_pixels(image, threat)
        self.entries = 0
        self.result: Reduction | None = None
        # For each activation that is in the network: its open units, and a mask of those that equal their input.
        self.open: dict[int, Tensor] = {}
        self.passing: dict[int, Tensor] = {}

    @property
    def batch_size(self) -> int:
        return max(1, min(self.network.batch_size, MOST_COEFFICIENTS // self.graph.values))

    def forecast(self) -> int:
        """About the multiplications of `run`, from the units that intervals leave open."""
        intervals, total = propagate(self.graph, self.bounds.images, self.bounds.threat).intervals, 0
        for node in self.graph.nodes.values():
            if isinstance(node.operator, Activation):
                total += self._cost(int(_is_open(node.operator, intervals[node.inputs[0]]).sum()), node.inputs[0])
        return total

    def run(self, label: int, rivals: Tensor, known: Mapping[int, Interval] | None = None) -> Iterator[int]:
        """Sets `result`, unless the model may overflow or the network is too large. `known` is an earlier result's."""
        for depth, group in groupby(self.graph.nodes, key=lambda number: self.graph.nodes[number].depth):
            numbers = list(group)
            if depth:
                yield from self._add_layer(numbers, known or {})
            if self.entries > MOST_ENTRIES:
                return
            for number in numbers:
                self.bounds.advance(number)
        if not self.bounds.in_range() or len(rivals) * (self.network.pixels + self.network.units) > MOST_ENTRIES:
            return
        weights, biases, least = [], [], []
        yield self._cost(len(rivals), self.graph.output)
        for some in rivals.split(self.batch_size):
            labels = torch.full_like(some, label)
            dense, bias, slack = self._expand(self.graph.output, differences(labels, some, self.graph.classes).double())
            weights.append(dense.T.contiguous())
            biases.append(bias - slack)
            by_lines = lower_bound(self.network, Objective(weights[-1], biases[-1]), self.schedule)
            least.append(torch.maximum(by_lines, self.bounds.margins(torch.zeros_like(some), labels, some)))
            yield 0
        margins = Objective(torch.cat(weights, 1), torch.cat(biases))
        self.result = Reduction(self.network, margins, torch.cat(least), self.bounds.intervals)

    def _add_layer(self, numbers: list[int], known: Mapping[int, Interval]) -> Iterator[int]:
        parts, opened, passing = [], {}, {}
        for number in numbers:
            activation, (source, *_) = self.graph.nodes[number].operator, self.graph.nodes[number].inputs
            if not isinstance(activation, Activation):
                continue
            if source in known:
                self.bounds.tighten(source, known[source])
            inputs = Interval(*(side[0].clone() for side in self.bounds.intervals[source]))
            candidates = _is_open(activation, inputs).nonzero()[:, 0]
            yield self._cost(len(candidates), source)
            for units in candidates.split(self.batch_size) if len(candidates) else ():
                refined, part = self._refine(activation, source, units, Interval(*(side[units] for side in inputs)))
                inputs.lower[units], inputs.upper[units] = refined
                parts.append(part)
                self.entries += len(part.weights.values)
                if self.entries > MOST_ENTRIES:
                    return
                yield 0
            self.bounds.tighten(source, inputs)
            is_open = _is_open(activation, inputs)
            opened[number] = is_open.nonzero()[:, 0]
            if (mask := ~is_open & (inputs.lower >= 0)).any():
                passing[number] = mask.double()
        self.open |= opened
        self.passing |= passing
        if any(len(part.bias) for part in parts):
            self.network = self.network.with_layer(
                weights=Sparse.stack([part.weights for part in parts]),
                bias=torch.cat([part.bias for part in parts]),
                slack=torch.cat([part.slack for part in parts]),
                inputs=Interval(*map(torch.cat, zip(*(part.inputs for part in parts), strict=True))),
                lines=Lines(*map(torch.cat, zip(*(part.lines for part in parts), strict=True))),
                is_relu=torch.cat([part.is_relu for part in parts]),
            )

    def _refine(self, activation: Activation, source: int, units: Tensor, old: Interval) -> tuple[Interval, _Units]:
        """Tighter bounds on these units' inputs, and those of the units that stay open."""
        size = self.bounds.intervals[source].lower.shape[1]
        dense, bias, slack = self._expand(source, old.lower.new_zeros(len(units), size).scatter_(1, units[:, None], 1))
        slack = slack + OWN_ERROR
        weights = dense.T.contiguous()
        lower = lower_bound(self.network, Objective(weights, bias - slack), self.schedule)
        upper = -lower_bound(self.network, Objective(-weights, -bias - slack), self.schedule)
        new = Interval(torch.maximum(old.lower, lower), torch.minimum(old.upper, upper))
        stays = _is_open(activation, new)
        inputs = Interval(new.lower[stays], new.upper[stays])
        is_relu = torch.full_like(inputs.lower, isinstance(activation, ReLU))
        return new, _Units(
            Sparse.of(dense[stays]), bias[stays], slack[stays], inputs, activation.lines(inputs), is_relu
        )

    def _expand(self, start: int, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """These rows of a node's coefficients as (rows, variables) weights, with their bias and slack."""
        expansion = self.bounds.expand(start, rows, owners=None, through=self.graph.nodes, passing=self.passing)
        found = expansion.coefficients
        blocks = [found[PIXELS] if PIXELS in found else rows.new_zeros(len(rows), self.network.pixels)]
        for number, units in self.open.items():
            blocks.append(
                found[number].index_select(1, units) if number in found else rows.new_zeros(len(rows), len(units))
            )
        return torch.cat(blocks, 1), expansion.bias, expansion.slack

    def _cost(self, rows: int, start: int) -> int:
        evaluations = 2 * (1 + (self.schedule.steps if self.schedule else 0))
        return rows * (self.graph.work[start] + evaluations * self.network.work)
