"""Interval bounds to train on (Gowal et al., 2018). They have gradients to the weights, and are never a proof.

The prover bounds a frozen graph with its rounding errors. Here BatchNorm follows the batch, and speed counts for more.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from seawall.models.surgery import Plain
from seawall.nets.compact import Residual
from seawall.nets.normalise import Normalise
from seawall.runtime.errors import InputError
from seawall.threats.threat import Threat
from seawall.training.objectives import Batch

# A larger input never gives these a smaller output, so they map the two ends.
INCREASING = (
    *(nn.ReLU6, nn.ELU, nn.Softplus, nn.Sigmoid, nn.Tanh, nn.Hardtanh),
    *(nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, Normalise),
)


class Box(NamedTuple):
    centre: Tensor
    radius: Tensor

    @classmethod
    def between(cls, lower: Tensor, upper: Tensor) -> Box:
        centre = lower.lerp(upper, 0.5)
        return cls(centre, upper - centre)


def last_layer_inputs(network: nn.Module, batch: Batch, threat: Threat) -> tuple[Box, nn.Linear]:
    """The network's last layer, and a box round its inputs. The caller folds that layer into what it bounds."""
    *layers, last = _layers(network)
    if not isinstance(last, nn.Linear):
        raise InputError(f"To train for proofs, the network must end in nn.Linear, not in {type(last).__name__}.")
    eps = threat.eps * batch.strength
    return _through(layers, Box.between((batch.pixels - eps).clamp(min=0), (batch.pixels + eps).clamp(max=1))), last


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    if type(module).forward in (nn.Sequential.forward, Plain.forward):
        for part in module._modules.values():  # `children` skips the second use of a layer
            assert part is not None
            yield from _layers(part)
    elif not isinstance(module, nn.Identity):
        yield module


def _through(layers: list[nn.Module], box: Box) -> Box:
    for layer in layers:
        box = _step(layer, box)
    return box


def _step(layer: nn.Module, box: Box) -> Box:
    centre, radius = box
    if type(layer) is nn.ReLU:
        return Box(*_Relu.apply(centre, radius))
    if type(layer) is nn.Flatten:
        return Box(layer(centre), layer(radius))
    if type(layer) in INCREASING:
        return Box.between(layer(centre - radius), layer(centre + radius))
    if isinstance(layer, nn.Conv2d):
        return Box(layer(centre), layer._conv_forward(radius, layer.weight.abs(), None))
    if isinstance(layer, nn.Linear):
        return Box(layer(centre), functional.linear(radius, layer.weight.abs()))
    if isinstance(layer, _BatchNorm) and layer.running_var is not None and layer.affine and layer.momentum:
        if layer.training:
            centre, inverse_std = _Standardise.apply(centre, layer.weight, layer.bias, layer)
        else:
            centre, inverse_std = layer(centre), (layer.running_var + layer.eps).rsqrt()
        return Box(centre, radius * _per_channel(layer.weight.abs() * inverse_std, radius))
    if isinstance(layer, nn.Dropout):
        kept = layer(torch.ones_like(centre))
        return Box(centre * kept, radius * kept)
    if isinstance(layer, Residual):
        inner = _through([step for part in layer for step in _layers(part)], box)
        return Box(centre + inner.centre, radius + inner.radius)
    raise InputError(
        f"Training for proofs cannot bound {type(layer).__name__}. It takes an nn.Sequential of convolutions, linear "
        "layers, BatchNorm, pooling, dropout and increasing activations such as ReLU."
    )


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 2))


# Left to autograd, the next two steps take longer than the convolutions do.


class _Relu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, centre: Tensor, radius: Tensor) -> tuple[Tensor, ...]:
        lower, upper = (centre - radius).relu_(), (centre + radius).relu_()
        ctx.save_for_backward(lower, upper)
        return tuple(Box.between(lower, upper))

    @staticmethod
    def backward(ctx: Any, of_centre: Tensor, of_radius: Tensor) -> tuple[Tensor, Tensor]:
        lower, upper = ctx.saved_tensors
        # The masks are many times slower on a gradient that lies in memory in another order.
        of_upper = torch.lerp(of_centre, of_radius, 0.5, out=torch.empty_like(upper))
        of_lower = torch.sub(of_centre, of_upper, out=torch.empty_like(lower))
        of_lower = torch.ops.aten.threshold_backward(of_lower, lower, 0)
        of_upper = torch.ops.aten.threshold_backward(of_upper, upper, 0)
        return of_upper + of_lower, of_upper.sub_(of_lower)


class _Standardise(torch.autograd.Function):
    """BatchNorm by the centres' statistics, which spares a pass on the clean images. It also gives 1 / std."""

    @staticmethod
    def forward(ctx: Any, centre: Tensor, weight: Tensor, bias: Tensor, layer: _BatchNorm) -> tuple[Tensor, Tensor]:
        output, mean, inverse_std = torch.ops.aten.native_batch_norm(
            centre, weight, bias, layer.running_mean, layer.running_var, True, layer.momentum, layer.eps
        )
        ctx.save_for_backward(centre, weight, mean, inverse_std)
        ctx.eps = layer.eps
        return output, inverse_std

    @staticmethod
    def backward(ctx: Any, of_output: Tensor, of_inverse_std: Tensor) -> tuple[Tensor | None, ...]:
        centre, weight, mean, inverse_std = ctx.saved_tensors
        of_centre, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
            of_output, centre, weight, None, None, mean, inverse_std, True, ctx.eps, [True] * 3
        )
        slope = -of_inverse_std * inverse_std**3 * len(mean) / centre.numel()
        of_centre.addcmul_(centre, _per_channel(slope, centre)).sub_(_per_channel(slope * mean, centre))
        return of_centre, of_weight, of_bias, None
