"""The network of the ECOC paper's Table 5."""

import torch
from torch import Tensor, nn

from seawall.core.errors import InputError
from seawall.nets.spectral import SpectralConv2d

# The table's A, B, C and D.
GREY_FILTERS = (32, 32, 32, 4)
COLOUR_FILTERS = (32, 64, 128, 16)
FEWEST_FILTERS = 4


def _with_relus(*layers: nn.Module) -> list[nn.Module]:
    return [part for layer in layers for part in (layer, nn.ReLU(inplace=True))]


class Table5(nn.Module):
    """Nine shared convolutions, then `heads` copies of the last two convolutions and the linear layer.

    Maps (batch, *shape) to (batch, outputs); each head gives an equal share of the outputs. `width` scales the paper's
    filter counts: Fashion-MNIST's for grey images, and CIFAR-10's for others.
    """

    def __init__(self, shape: tuple[int, int, int], outputs: int, width: float = 1.0, heads: int = 1) -> None:
        super().__init__()
        if outputs % heads:
            raise InputError(f"{heads} heads cannot share {outputs} outputs equally.")
        channels, rows, columns = shape
        filters = GREY_FILTERS if channels == 1 else COLOUR_FILTERS
        a, b, c, d = (max(FEWEST_FILTERS, round(count * width)) for count in filters)
        self.trunk = nn.Sequential(
            *_with_relus(nn.Conv2d(channels, a, 5, 1, 2), SpectralConv2d(a, a, 5), nn.Conv2d(a, a, 3, 2, 1)),
            *_with_relus(nn.Conv2d(a, b, 3, 1, 1), nn.Conv2d(b, b, 3, 1, 1), nn.Conv2d(b, b, 3, 2, 1)),
            *_with_relus(nn.Conv2d(b, c, 3, 1, 1), nn.Conv2d(c, c, 3, 1, 1), nn.Conv2d(c, c, 3, 2, 1)),
        )
        features = d * -(-rows // 8) * -(-columns // 8)
        self.heads = nn.ModuleList(
            nn.Sequential(
                *_with_relus(nn.Conv2d(c, d, 2, 1, 1), nn.Conv2d(d, d, 2)),
                nn.Flatten(),
                nn.Linear(features, outputs // heads),
            )
            for _ in range(heads)
        )

    def forward(self, pixels: Tensor) -> Tensor:
        features = self.trunk(pixels)
        return torch.cat([head(features) for head in self.heads], dim=1)
