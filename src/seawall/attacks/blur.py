"""Smoother gradients from an unchanged forward pass.

A ReLU that is off, or a saturated tanh, passes no gradient, however close it is to mattering. Adversarial training
exploits that. Under `Blur`, each activation passes back its mean slope over a window around its input.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from seawall.runtime.rows import lengths, per_row

OTHER_ACTIVATIONS = {
    *("leaky_relu", "prelu", "relu6", "hardtanh", "hardswish", "hardsigmoid", "elu", "selu", "celu"),
    *("silu", "gelu", "mish", "softplus", "softsign", "tanh", "sigmoid"),
}


def call_name(func: Any) -> str:
    """The same for a function, a method, and the operator that an exported model calls, such as relu.default."""
    return str(getattr(func, "__name__", "")).partition(".")[0]


class _WithSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, activation: Callable[[Tensor], Tensor], slope: Tensor) -> Tensor:
        ctx.save_for_backward(slope)
        output = activation(values)
        if output is values:
            ctx.mark_dirty(values)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * ctx.saved_tensors[0], None, None


class Blur(TorchFunctionMode):
    """`reach` is half the window's width, as a share of the root mean square of the layer's input."""

    def __init__(self, reach: float) -> None:
        super().__init__()
        self.reach = reach

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = call_name(func).removesuffix("_")
        known = name == "relu" or name in OTHER_ACTIVATIONS
        if not (known and args and args[0].requires_grad and args[0].ndim > 1 and args[0].numel()):
            return func(*args, **kwargs)

        def activation(values: Tensor) -> Tensor:
            output: Tensor = func(values, *args[1:], **kwargs)
            return output

        values = args[0].detach()
        reach = per_row(lengths(values) * (self.reach / values[0].numel() ** 0.5), values).clamp_(min=1e-6)
        if name == "relu":
            slope = functional.hardsigmoid(values * (3 / reach), inplace=True)
        else:
            slope = activation(values + reach).sub_(activation(values - reach)).div_(2 * reach)
        return _WithSlope.apply(args[0], activation, slope)
