"""Small networks that train quickly on a CPU."""

from torch import Tensor, nn

# Larger feature maps are pooled, or the first linear layer would dwarf the rest.
MOST_CELLS_ACROSS = 6


def scaled_counts(width: float, *counts: int) -> list[int]:
    return [max(4, round(count * width)) for count in counts]


def _cells(shape: tuple[int, int, int], stride: int) -> int:
    return -(-shape[1] // stride) * -(-shape[2] // stride)


def cnn(shape: tuple[int, int, int], outputs: int, width: float = 1.0) -> nn.Module:
    """Three convolutions and two linear layers. Smooth activations suit adversarial training."""
    a, b, hidden = scaled_counts(width, 32, 64, 256)
    pool = -(-max(shape[1:]) // (8 * MOST_CELLS_ACROSS))
    pooling = [nn.AvgPool2d(pool, ceil_mode=True)] if pool > 1 else []
    return nn.Sequential(
        nn.Conv2d(shape[0], a, 5, 2, 2),
        nn.SiLU(),
        nn.Conv2d(a, b, 3, 2, 1),
        nn.SiLU(),
        nn.Conv2d(b, b, 3, 2, 1),
        nn.SiLU(),
        *pooling,
        nn.Flatten(),
        nn.Linear(b * _cells(shape, 8 * pool), hidden),
        nn.SiLU(),
        nn.Linear(hidden, outputs),
    )


def _normalised(inputs: int, outputs: int, stride: int, activation: type[nn.Module] = nn.ReLU) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), activation()]


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = input + super().forward(input)
        return output


def resnet(shape: tuple[int, int, int], outputs: int, width: float = 1.0) -> nn.Module:
    """Seven convolutions with BatchNorm, in two residual stages."""
    a, b, c = scaled_counts(width, 32, 64, 128)
    return nn.Sequential(
        *_normalised(shape[0], a, 2),
        *_normalised(a, b, 2),
        Residual(*_normalised(b, b, 1), *_normalised(b, b, 1)),
        *_normalised(b, c, 2),
        Residual(*_normalised(c, c, 1), *_normalised(c, c, 1)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(c, outputs),
    )


def smooth_resnet(shape: tuple[int, int, int], outputs: int, width: float = 1.0) -> nn.Module:
    """Five wide convolutions with BatchNorm and SiLU. Adversarial training gains more from width than from depth."""
    a, b, c = scaled_counts(width, 48, 96, 192)
    return nn.Sequential(
        *_normalised(shape[0], a, 2, nn.SiLU),
        *_normalised(a, b, 2, nn.SiLU),
        Residual(*_normalised(b, b, 1, nn.SiLU)),
        *_normalised(b, c, 2, nn.SiLU),
        Residual(*_normalised(c, c, 1, nn.SiLU)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(c, outputs),
    )
