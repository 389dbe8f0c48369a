"""Cuts: for each open ReLU, a plane above it that depends on each variable, and not only on their weighted sum.

The usual upper line is furthest from the ReLU in the middle of its input's range, and many corners of the box lie
there. A plane can touch the ReLU at any one corner (Anderson et al., 2020; Tjandraatmadja et al., 2020).

Write the input as `z = sum(w * d) + z0`, where each `d` is a variable's distance from the centre of its range. Then
for any shares `t` in [0, 1], `relu(z) <= sum(t * w * d) + max(T, R - T + z0)`. Here `R` is the most that `sum(w * d)`
can be, and `T` is the most that `sum(t * w * d)` can be. So the shares decide only how tight a cut is.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from seawall.proofs.activations import OWN_ERROR
from seawall.proofs.intervals import pixel_box
from seawall.proofs.reduced import Layer, ReducedNetwork
from seawall.proofs.sparse import Layout, Matrix, Sparse

# How sharply a cut favours the variables that sit at one end of their range.
SHARPNESS = 24.0
NEWTON_STEPS = 2
TINY = 1e-30


class Cut(NamedTuple):
    """Of one layer. As deployed, its ReLUs' outputs are at most `weights @ variables + bias`."""

    weights: Matrix
    transposed: Matrix
    bias: Tensor

    def float(self) -> Cut:
        return Cut(self.weights.float(), self.transposed.float(), self.bias.float())


class _LayerCutter:
    def __init__(self, layer: Layer, centres: Tensor, radii: Tensor) -> None:
        self.entries = entries = layer.weights if isinstance(layer.weights, Sparse) else Sparse.of(layer.weights)
        self.layout, self.centres = Layout(entries, len(centres)), centres
        self.signed_columns = entries.columns + len(centres) * (entries.values < 0)
        self.reaches = entries.values.abs() * radii[entries.columns]
        self.reach = self._totals(self.reaches)
        self.at_centre = (entries @ centres[:, None])[:, 0] + layer.bias + layer.slack
        self.error = OWN_ERROR * (self.reach + self._totals((entries.values * centres[entries.columns]).abs()))
        # The cut is lowest where the two sides of its maximum are equal.
        self.target = ((self.reach + self.at_centre) / 2).clamp(torch.zeros_like(self.reach), self.reach)
        self.thresholds = -(self.target / (self.reach + TINY)).logit(1e-6)

    def _totals(self, values: Tensor) -> Tensor:
        return torch.segment_reduce(values, "sum", offsets=self.entries.starts, unsafe=True)

    def cut(self, position: Tensor) -> Cut:
        """A variable gets a small share where it raises the unit's input, and a large one where it lowers it."""
        rows = self.layout.rows
        logits = torch.cat([-position, position]).mul_(SHARPNESS).index_select(0, self.signed_columns)
        for _ in range(NEWTON_STEPS):
            shares = (logits - self.thresholds.index_select(0, rows)).sigmoid_()
            parts = shares * self.reaches
            total = self._totals(parts)
            slope = total - self._totals(parts.mul_(shares))
            self.thresholds += ((total - self.target) / (slope + TINY)).clamp_(-1, 1)
        # What Newton's method has left over is mended by a move of all shares towards 0 or towards 1.
        down, up = self.target / (total + TINY), (self.reach - self.target) / (self.reach - total + TINY)
        kept = torch.minimum(down, up).clamp_(0, 1)
        added = (1 - kept) * (total < self.target)
        shares = shares.mul_(kept.index_select(0, rows)).add_(added.index_select(0, rows)).clamp_(0, 1)
        return self._with_shares(shares)

    def _with_shares(self, shares: Tensor) -> Cut:
        values, total = shares * self.entries.values, self._totals(shares * self.reaches)
        at_centre = (replace(self.entries, values=values) @ self.centres[:, None])[:, 0]
        bias = torch.maximum(total, self.reach - total + self.at_centre) - at_centre + self.error
        return Cut(*self.layout.fill(values), bias)


class Cutter:
    """Keeps one cut for each open unit, and moves the cuts so that they are tight where the bounds' minimisers lie."""

    def __init__(self, network: ReducedNetwork) -> None:
        pixels, outputs = pixel_box(network.image, network.threat), network.outputs
        lower, upper = (torch.cat([ours[0], theirs[:, 0]]) for ours, theirs in zip(pixels, outputs, strict=True))
        self.centres, self.radii = (lower + upper) / 2, (upper - lower) / 2
        widths = [network.pixels + layer.units.start for layer in network.layers]
        self.layers = [
            _LayerCutter(layer, self.centres[:width], self.radii[:width])
            for layer, width in zip(network.layers, widths, strict=True)
        ]
        self.position = torch.zeros_like(self.centres)  # of each variable, from -1 to 1 over its range
        self.follow(self.centres, rate=0.0)

    def follow(self, variables: Tensor, rate: float) -> None:
        self.position.lerp_(((variables - self.centres) / (self.radii + TINY)).nan_to_num_().clamp_(-1, 1), rate)
        self.cuts = [layer.cut(self.position[: len(layer.centres)]) for layer in self.layers]
        self.single = [cut.float() for cut in self.cuts]
