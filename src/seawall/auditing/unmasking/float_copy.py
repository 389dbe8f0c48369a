"""Gradients for an int8 model: the same forward pass, with each quantised operator replaced by its float form."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from seawall.attacks.blur import call_name
from seawall.models.adapter import ModelAdapter

Weights = tuple[Tensor, Tensor | None]

# By the name of a quantised operator: the number of leading arguments that its float form takes, and that form.
ELEMENTWISE: dict[str, tuple[int, Callable[..., Tensor]]] = {
    "add": (2, torch.add),
    "add_scalar": (2, torch.add),
    "mul": (2, torch.mul),
    "mul_scalar": (2, torch.mul),
    "matmul": (2, torch.matmul),
    "hardswish": (1, functional.hardswish),
    "sigmoid": (1, torch.sigmoid),
    "relu6": (1, functional.relu6),
    "leaky": (2, functional.leaky_relu),
    "softmax": (2, torch.softmax),
}


class _AsFloat(TorchFunctionMode):
    def __init__(self, unpacked: dict[int, tuple[Any, Weights]]) -> None:
        super().__init__()
        self.unpacked = unpacked

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = call_name(func), kwargs or {}
        if name in ("quantize_per_tensor", "dequantize") and not args[0].is_quantized:
            return args[0]
        if not str(func).startswith("quantized."):
            return func(*args, **kwargs)
        plain = name.replace("_relu", "").replace("_dynamic", "").replace("_fp16", "")
        result = self._float_form(plain, args, kwargs)
        return functional.relu(result) if "_relu" in name and plain != "leaky" else result

    def _float_form(self, name: str, args: Any, kwargs: Any) -> Tensor:
        if name == "linear":
            return functional.linear(args[0], *self._weights(args[1]))
        if name in ("conv1d", "conv2d", "conv3d"):
            packed, (weight, bias) = args[1], self._weights(args[1])
            # A one-dimensional convolution is packed as a two-dimensional one.
            geometry = (part[2 - args[0].ndim :] for part in (packed.stride(), packed.padding(), packed.dilation()))
            weight = weight.squeeze(2) if weight.ndim > args[0].ndim else weight
            convolve: Callable[..., Tensor] = getattr(functional, name)
            return convolve(args[0], weight, bias, *geometry, packed.groups())
        if name.startswith("batch_norm"):
            values, weight, bias, mean, variance, eps = args[:6]
            return functional.batch_norm(values, mean, variance, weight, bias, eps=eps)
        if name == "layer_norm":
            return functional.layer_norm(*args[:2], **{key: kwargs[key] for key in ("weight", "bias", "eps")})
        if name == "cat":
            return torch.cat(args[0], kwargs.get("dim", args[1] if len(args) > 1 else 0))
        if name not in ELEMENTWISE:
            raise NotImplementedError(f"the quantised operator {name} has no float form here")
        count, function = ELEMENTWISE[name]
        return function(*args[:count])

    def _weights(self, packed: Any) -> Weights:
        if id(packed) not in self.unpacked:
            weight, bias = packed.unpack()
            weights = (
                weight.dequantize() if weight.is_quantized else weight.float(),
                None if bias is None else bias.detach(),
            )
            self.unpacked[id(packed)] = packed, weights
        return self.unpacked[id(packed)][1]


@dataclass(frozen=True, eq=False)
class FloatCopy:
    adapter: ModelAdapter
    unpacked: dict[int, tuple[Any, Weights]] = field(default_factory=dict)

    def __call__(self, pixels: Tensor) -> Tensor:
        with _AsFloat(self.unpacked):
            return self.adapter.scores(pixels)


def is_quantised(adapter: ModelAdapter) -> bool:
    return any(".quantized." in type(module).__module__ for module in adapter.guard.modules.values())
