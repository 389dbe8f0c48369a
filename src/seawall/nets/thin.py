"""A quicker gradient to the pixels, through any network's first convolution.

The CPU's convolution library works on eight or more channels at a time, so the way back to one or three wastes most of
its work. That can be half of an attack on a small network. Two other routes give the same gradient.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from seawall.runtime.devices import is_plain

MOST_CHANNELS = 3


def _has_few_taps(layer: nn.Conv2d) -> bool:
    """With more, folding them costs what the matrix product saves."""
    return layer.in_channels * layer.kernel_size[0] * layer.kernel_size[1] <= 2 * layer.out_channels


def _by_folding(gradient: Tensor, weight: Tensor, layer: nn.Conv2d, size: torch.Size) -> Tensor:
    taps = weight.flatten(1).T.expand(len(gradient), -1, -1)
    geometry: Any = size, layer.kernel_size, layer.dilation, layer.padding, layer.stride
    return functional.fold(torch.bmm(taps, gradient.flatten(2)), *geometry)


def _by_phases(gradient: Tensor, weight: Tensor, layer: nn.Conv2d, size: torch.Size) -> Tensor:
    """A stride of 2 is a stride of 1 on an image whose 2 x 2 blocks have become channels."""
    (rows, columns), (top, left) = layer.kernel_size, map(int, layer.padding)
    phases = functional.pixel_unshuffle(functional.pad(weight, (0, columns % 2, 0, rows % 2)), 2)
    padded = functional.pixel_shuffle(functional.conv_transpose2d(gradient, phases), 2)
    return functional.pad(padded, (-left, size[1] + left - padded.shape[3], -top, size[0] + top - padded.shape[2]))


class _ToPixels(torch.autograd.Function):
    """Joins a convolution's output to its pixels. The weights get their gradient in the usual way."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, pixels: Tensor, weight: Tensor, layer: nn.Conv2d) -> Tensor:
        ctx.mark_dirty(output)
        ctx.save_for_backward(weight)
        ctx.layer, ctx.size = layer, pixels.shape[2:]
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        route = _by_folding if _has_few_taps(ctx.layer) else _by_phases
        return gradient, route(gradient, ctx.saved_tensors[0], ctx.layer, ctx.size), None, None


def suits(layer: nn.Conv2d) -> bool:
    plain = layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    has_phases = layer.stride == (2, 2) and layer.dilation == (1, 1)
    return plain and layer.in_channels <= MOST_CHANNELS and (_has_few_taps(layer) or has_phases)


def forward(layer: nn.Conv2d, input: Tensor) -> Tensor:
    if not (is_plain(input) and input.requires_grad and torch.is_grad_enabled()):
        return nn.Conv2d.forward(layer, input)
    output: Tensor = _ToPixels.apply(nn.Conv2d.forward(layer, input.detach()), input, layer.weight, layer)
    return output
