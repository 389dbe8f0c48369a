"""A network to train for proofs."""

from itertools import pairwise

import torch
from torch import nn

from seawall.nets.compact import scaled_counts

# Normal draws to this power leave each unit a few large weights.
SPARSITY_POWER = 15
# Larger feature maps get another convolution, or the first hidden layer would dwarf the rest.
MOST_CELLS_ACROSS = 8


class SparseCNN(nn.Sequential):
    """Strided convolutions and two hidden layers, each with BatchNorm and ReLU.

    An interval grows with the sum of a unit's absolute weights, and a signal only with their root mean square. So
    dense weights start with bounds that are hundreds of times too wide, and these start sparse.
    """

    def __init__(self, shape: tuple[int, int, int], outputs: int, width: float = 1.0) -> None:
        first, later, *hidden = scaled_counts(width, 32, 64, 256, 128)
        channels, *sides = shape
        layers: list[nn.Module] = []
        while len(layers) < 6 or max(sides) > MOST_CELLS_ACROSS:
            filters = later if layers else first
            layers += [nn.Conv2d(channels, filters, 3, 2, 1, bias=False), nn.BatchNorm2d(filters), nn.ReLU()]
            channels, sides = filters, [-(-side // 2) for side in sides]
        layers.append(nn.Flatten())
        for features, units in pairwise([channels * sides[0] * sides[1], *hidden]):
            layers += [nn.Linear(features, units, bias=False), nn.BatchNorm1d(units), nn.ReLU()]
        for layer in layers:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                rows = torch.randn_like(layer.weight).pow(SPARSITY_POWER).flatten(1)
                layer.weight.data = nn.functional.normalize(rows, dim=1).view_as(layer.weight)
        super().__init__(*layers, nn.Linear(hidden[-1], outputs))
