"""A quicker gradient to the pixels, through any network's first convolution.

The CPU's convolution library works on eight channels at a time, so the way back to one or three wastes most of its
work. That can be half of an attack on a small network. A matrix product and a fold give the same gradient.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from seawall.runtime.devices import is_plain

MOST_CHANNELS = 3


class _ToPixels(torch.autograd.Function):
    """Joins a convolution's output to its pixels. The weights get their gradient in the usual way."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, pixels: Tensor, weight: Tensor, layer: nn.Conv2d) -> Tensor:
        ctx.mark_dirty(output)
        ctx.save_for_backward(weight)
        ctx.geometry = pixels.shape[2:], layer.kernel_size, layer.dilation, layer.padding, layer.stride
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        taps = ctx.saved_tensors[0].flatten(1).T.expand(len(gradient), -1, -1)
        return gradient, functional.fold(torch.bmm(taps, gradient.flatten(2)), *ctx.geometry), None, None


def suits(layer: nn.Conv2d) -> bool:
    plain = layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    # With more taps than this, folding them costs what the product saves.
    taps = layer.in_channels * layer.kernel_size[0] * layer.kernel_size[1]
    return plain and layer.in_channels <= MOST_CHANNELS and taps <= 2 * layer.out_channels


def forward(layer: nn.Conv2d, input: Tensor) -> Tensor:
    if not (is_plain(input) and input.requires_grad and torch.is_grad_enabled()):
        return nn.Conv2d.forward(layer, input)
    output: Tensor = _ToPixels.apply(nn.Conv2d.forward(layer, input.detach()), input, layer.weight, layer)
    return output
