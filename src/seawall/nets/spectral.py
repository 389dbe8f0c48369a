"""A convolution that takes fewer multiplications on a CPU, by way of the Fourier transform.

The transforms are matrix products. On small images that beats an FFT, and the channels stay last in memory.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seawall.runtime.devices import is_plain

# Below this batch size, transforming the kernel costs more than it saves.
SMALLEST_BATCH = 12


class Basis(NamedTuple):
    """Real matrices for the transform. A complex number is two neighbouring rows or columns."""

    down: Tensor  # (2 * vertical frequencies, height)
    across: Tensor  # (2 * horizontal frequencies, 2 * width)
    taps: Tensor  # (2 * all frequencies, 2 * kernel area)


def _waves(period: int, frequencies: int, positions: Tensor) -> Tensor:
    return torch.exp(-2j * math.pi / period * torch.outer(torch.arange(frequencies), positions).double())


def _as_real(matrix: Tensor, sign: int) -> Tensor:
    blocks = torch.cat([matrix.real, -sign * matrix.imag], 1), torch.cat([sign * matrix.imag, matrix.real], 1)
    return torch.stack(blocks, 1).flatten(0, 1).float()


@lru_cache(maxsize=8)
def _basis(height: int, width: int, kernel: int) -> Basis:
    with torch.inference_mode(False):
        # The two edges share one strip of padding, because the transform wraps around.
        rows, columns = height + kernel // 2, width + kernel // 2
        kept = rows // 2 + 1
        down = _waves(rows, kept, torch.arange(height))
        offsets = kernel // 2 - torch.arange(kernel)
        # Real images have mirrored spectra, so each kept frequency also stands in for its twin.
        twins = torch.where(2 * torch.arange(kept) % rows == 0, 1, 2)[:, None]
        taps = torch.kron(twins * _waves(rows, kept, offsets), _waves(columns, columns, offsets)) / (rows * columns)
        return Basis(
            torch.stack([down.real, down.imag], 1).flatten(0, 1).float(),
            _as_real(_waves(columns, columns, torch.arange(width)), 1),
            _as_real(taps, -1),
        )


class _SwapLeading(torch.autograd.Function):
    """A transposed copy whose gradient is contiguous too, which the batched products need to be fast."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return values.transpose(0, 1).contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.transpose(0, 1).contiguous()


def _each(matrix: Tensor, batch: Tensor) -> Tensor:
    return torch.bmm(matrix.expand(len(batch), -1, -1), batch)


def _mixers(weight: Tensor, taps: Tensor) -> Tensor:
    """The kernel's transform: a real matrix from inputs to outputs, for each frequency."""
    kernel = weight.flatten(2).permute(2, 1, 0)
    blank = torch.zeros_like(kernel)
    kernel = torch.cat([torch.cat([kernel, blank], 2), torch.cat([blank, kernel], 2)])
    return (taps @ kernel.flatten(1)).view(-1, 2 * weight.shape[1], 2 * len(weight))


class Memo:
    """Keeps a kernel's transform for as long as the kernel and the image size stay the same."""

    def __init__(self) -> None:
        self.kept: tuple[Tensor, Tensor, Tensor] | None = None

    def mixers(self, weight: Tensor, taps: Tensor) -> Tensor:
        if not (self.kept and self.kept[0] is taps and torch.equal(self.kept[1], weight)):
            with torch.inference_mode(False):
                self.kept = taps, weight.clone(), _mixers(weight, taps)
        return self.kept[2]


def spectral_conv2d(pixels: Tensor, weight: Tensor, bias: Tensor, memo: Memo | None = None) -> Tensor:
    """`conv2d` with stride 1 and an odd, square kernel, padded to keep the size."""
    batch, inputs, height, width = pixels.shape
    outputs = len(weight)
    down, across, taps = _basis(height, width, weight.shape[-1])
    mixers = memo.mixers(weight, taps) if memo and not weight.requires_grad else _mixers(weight, taps)

    values = _each(down, pixels.permute(0, 2, 3, 1).reshape(batch, height, -1))
    values = _each(across, values.view(-1, 2 * width, inputs))
    values = _SwapLeading.apply(torch.bmm(values.view(batch, -1, 2 * inputs).transpose(0, 1), mixers))
    values = _each(across.T, values.view(-1, len(across), outputs))
    values = _each(down.T, values.view(batch, len(down), -1))
    return values.view(batch, height, width, outputs).permute(0, 3, 1, 2) + bias[:, None, None]


class SpectralConv2d(nn.Conv2d):
    """A size-keeping `Conv2d` that takes the spectral route where that is cheaper, in training and under attack.

    As deployed it is direct, because a proof allows only for a direct convolution's rounding.
    """

    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__(inputs, outputs, kernel, padding=kernel // 2)

    def forward(self, input: Tensor, memo: Memo | None = None) -> Tensor:
        is_deployed = not (self.training or (memo and input.requires_grad))
        if not is_deployed and self.bias is not None and is_plain(input) and self._pays(input):
            return spectral_conv2d(input, self.weight, self.bias, memo)
        return super().forward(input)

    def _pays(self, pixels: Tensor) -> bool:
        if len(pixels) < SMALLEST_BATCH:
            return False
        pairs = self.in_channels * self.out_channels
        transforms = (self.in_channels + self.out_channels) * (pixels.shape[2] + 2 * pixels.shape[3])
        # Multiplications per pixel. The direct form does each one about twice as fast.
        return 2 * (transforms + 2.5 * pairs) < self.kernel_size[0] ** 2 * pairs
