"""The network of the ECOC paper's Table 5."""

import torch
from torch import Tensor, nn

from seawall.nets.spectral import SpectralConv2d
from seawall.runtime.errors import InputError

# The table's A, B, C and D.
GREY_FILTERS = (32, 32, 32, 4)
COLOUR_FILTERS = (32, 64, 128, 16)
FEWEST_FILTERS = 4


def _with_relus(*layers: nn.Module) -> list[nn.Module]:
    return [part for layer in layers for part in (layer, nn.ReLU(inplace=True))]


def _pass_through(layer: nn.Conv2d) -> None:
    """Mostly the identity or, where the layer has a stride, a local mean."""
    side = layer.kernel_size[0]
    taps = torch.tensor([1.0, 2.0, 1.0]) / 12**0.5 if layer.stride[0] > 1 else torch.eye(side)[side // 2]
    layer.weight.mul_(0.3).diagonal().add_(taps.outer(taps)[..., None])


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

    @torch.no_grad()
    def start_shallow(self) -> None:
        """Bend random weights so that the image reaches the last layer at once."""
        first, *others = (layer for layer in self.modules() if isinstance(layer, nn.Conv2d))
        # Edge filters in opposite pairs, so that the first ReLU loses nothing.
        half = len(first.weight) // 2
        first.weight.sub_(0.8 * first.weight.mean((2, 3), keepdim=True)).mul_(2)
        first.weight[half : 2 * half] = -first.weight[:half]
        for layer in others:
            if layer.in_channels == layer.out_channels:
                _pass_through(layer)
        for name, weight in self.heads.named_parameters():
            if weight.ndim == 2:
                weight.mul_(0.1)
            elif name.endswith(("0.bias", "2.bias")):
                # A head has as few as four filters, and cannot afford one that starts dead.
                weight.fill_(0.3)

    def forward(self, pixels: Tensor) -> Tensor:
        features = self.trunk(pixels)
        return torch.cat([head(features) for head in self.heads], dim=1)
