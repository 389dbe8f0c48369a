"""A network to train for proofs."""

import torch
from torch import nn

from seawall.nets.compact import scaled_counts

# Normal draws to this power leave each unit a few large weights.
SPARSITY_POWER = 15
# Larger feature maps get another convolution, or the hidden layer would dwarf the rest.
MOST_CELLS_ACROSS = 8
# A first convolution that keeps the image's size proves a point more. On larger images it would cost too much.
MOST_PIXELS_UNSTRIDED = 32


class SparseCNN(nn.Sequential):
    """Convolutions and a hidden layer, each with BatchNorm and ReLU.

    An interval grows with the sum of a unit's absolute weights, and a signal only with their root mean square. So
    dense weights start with bounds that are hundreds of times too wide, and these start sparse.
    """

    def __init__(self, shape: tuple[int, int, int], outputs: int, width: float = 1.0, *, strided: bool = False) -> None:
        first, later, hidden = scaled_counts(width, 32, 64, 256)
        channels, *sides = shape
        layers: list[nn.Module] = []
        while len(layers) < 6 or max(sides) > MOST_CELLS_ACROSS:
            filters = later if layers else first
            stride = 2 if layers or strided or max(sides) > MOST_PIXELS_UNSTRIDED else 1
            layers += [nn.Conv2d(channels, filters, 3, stride, 1, bias=False), nn.BatchNorm2d(filters), nn.ReLU()]
            channels, sides = filters, [-(-side // stride) for side in sides]
        features = channels * sides[0] * sides[1]
        layers += [nn.Flatten(), nn.Linear(features, hidden, bias=False), nn.BatchNorm1d(hidden), nn.ReLU()]
        for layer in layers:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                rows = torch.randn_like(layer.weight).pow(SPARSITY_POWER).flatten(1)
                layer.weight.data = nn.functional.normalize(rows, dim=1).view_as(layer.weight)
        super().__init__(*layers, nn.Linear(hidden, outputs))
