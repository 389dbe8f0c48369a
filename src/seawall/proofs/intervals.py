"""Interval bound propagation (IBP), and the backward substitution that all tighter bounds share.

All of it is differentiable, and works in the precision of the graph.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from seawall.proofs.affine import LARGEST, Affine, Interval
from seawall.proofs.graph import PIXELS, Graph
from seawall.threats.threat import Threat

# The coefficients that one batch of rows may hold, over all the nodes that it passes.
MOST_COEFFICIENTS = 2**23


@dataclass
class Expansion:
    """Rows of linear functions of the pixels and of other nodes' outputs, each true to within its slack."""

    bias: Tensor
    slack: Tensor
    coefficients: dict[int, Tensor] = field(default_factory=dict)


def pixel_box(images: Tensor, threat: Threat) -> Interval:
    """How far each value can move, which is as far as it could if it were the whole image."""
    values = images.reshape(-1, *[1] * (images.ndim - 1))
    lower, negated = (threat.minimise(values, torch.full_like(values, sign))[0] for sign in (1, -1))
    return Interval(lower.view(len(images), -1), -negated.view(len(images), -1))


class Bounds:
    """An interval for each node of a graph, over the threat around each image."""

    def __init__(self, graph: Graph, images: Tensor, threat: Threat) -> None:
        self.graph, self.images, self.threat = graph, images, threat
        self.intervals = {PIXELS: pixel_box(images, threat)}
        self._errors: dict[int, Tensor] = {}

    def advance(self, number: int) -> None:
        node = self.graph.nodes[number]
        self.intervals[number] = node.operator.interval(*(self.intervals[source] for source in node.inputs))

    def tighten(self, number: int, other: Interval) -> None:
        own = self.intervals[number]
        self.intervals[number] = Interval(torch.maximum(own.lower, other.lower), torch.minimum(own.upper, other.upper))

    def in_range(self) -> Tensor:
        """For each image, whether the deployed model is sure to meet no overflow and no NaN."""
        sizes = [torch.maximum(-lower.amin(1), upper.amax(1)) for lower, upper in self.intervals.values()]
        return torch.stack(sizes).amax(0) < LARGEST

    def expand(
        self,
        start: int,
        coefficients: Tensor,
        owners: Tensor | None,
        through: Container[int],
        passing: Mapping[int, Tensor],
    ) -> Expansion:
        """Carry rows of coefficients back from a node. `owners` has each row's image, if there are several.

        They go through the affine nodes in `through`, and stop at any other node, but for the units of an activation
        that `passing` marks as equal to their input.
        """
        expansion = Expansion(coefficients.new_zeros(len(coefficients)), coefficients.new_zeros(len(coefficients)))
        pending = {start: coefficients}
        for number, node in reversed(self.graph.nodes.items()):
            if (rows := pending.pop(number, None)) is None:
                continue
            if number in through and isinstance(node.operator, Affine):
                error = self._error(number, node.operator)
                slack = rows.abs() @ error[0] if owners is None else (rows.abs() * error[owners]).sum(1)
                expansion.bias, expansion.slack = expansion.bias + rows @ node.operator.offset, expansion.slack + slack
                parts = node.operator.transpose(rows)
            else:
                expansion.coefficients[number] = rows
                parts = [rows * passing[number]] if number in passing else []
            for source, part in zip(node.inputs, parts, strict=False):
                pending[source] = pending[source] + part if source in pending else part
        expansion.coefficients |= pending
        return expansion

    def margins(self, owners: Tensor, labels: Tensor, rivals: Tensor) -> Tensor:
        """For each row, a lower bound on its label's score minus its rival's. The last affine layers are folded in."""
        rows = differences(labels, rivals, self.graph.classes).to(self.images.dtype)
        expansion = self.expand(self.graph.output, rows, owners, through=self.graph.head, passing={})
        least = expansion.bias - expansion.slack
        for number, coefficients in expansion.coefficients.items():
            if number == PIXELS:
                slopes = coefficients.unflatten(1, self.graph.image_shape)
                least = least + self.threat.minimise(self.images[owners], slopes)[0]
            else:
                lower, upper = self.intervals[number]
                least = least + torch.minimum(coefficients * lower[owners], coefficients * upper[owners]).sum(1)
        return least

    def _error(self, number: int, operator: Affine) -> Tensor:
        if number not in self._errors:
            inputs = self.graph.nodes[number].inputs
            self._errors[number] = operator.error(*(self.intervals[source] for source in inputs))
        return self._errors[number]


def differences(labels: Tensor, rivals: Tensor, classes: int) -> Tensor:
    return torch.nn.functional.one_hot(labels, classes) - torch.nn.functional.one_hot(rivals, classes)


def propagate(graph: Graph, images: Tensor, threat: Threat) -> Bounds:
    bounds = Bounds(graph, images, threat)
    for number in graph.nodes:
        bounds.advance(number)
    return bounds


def interval_margins(graph: Graph, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
    """(images, classes) lower bounds on the label's score minus each class's. They are -inf if it may overflow."""
    bounds = propagate(graph, images, threat)
    margins, most_rows = [], max(1, MOST_COEFFICIENTS // graph.head_values)
    for pairs in torch.arange(len(images) * graph.classes, device=images.device).split(most_rows):
        owners = pairs // graph.classes
        margins.append(bounds.margins(owners, labels[owners], pairs % graph.classes))
    return torch.cat(margins).view(len(images), -1).masked_fill(~bounds.in_range()[:, None], -torch.inf)
