"""The allowed operators. A rule takes every argument of its operator by name, so one that it does not know refuses."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from seawall.proofs import activations
from seawall.proofs.activations import Activation, ReLU
from seawall.proofs.affine import Convolution, Dense, Geometry, Leaky, Pool
from seawall.proofs.builder import Builder, Operand, Shape, Value
from seawall.proofs.errors import UnprovableError

# A rule is called with the builder, the shape of the result, and the operator's arguments.
Rule = Callable[..., Value]

# These only move, copy or fill values, whatever their arguments.
MOVES = {
    *("permute", "transpose", "t", "expand", "repeat", "flip", "roll", "pixel_shuffle", "pixel_unshuffle"),
    *("slice", "select", "split", "split_with_sizes", "unbind", "index", "index_select", "unfold", "im2col"),
    *("cat", "stack", "copy", "fill", "zero", "slice_scatter", "select_scatter", "channel_shuffle"),
    *("constant_pad_nd", "reflection_pad2d", "replication_pad2d", "upsample_nearest2d"),
}


def _operand_rounding(backend: Any) -> float:
    """The error of a product whose factors are first cut to fewer bits, as a GPU's convolutions do by default."""
    bits = {"tf32": 10, "bf16": 7}.get(backend.fp32_precision)
    return 0.0 if bits is None else 2.1 * 2.0**-bits


def _convolution(
    builder: Builder,
    shape: Shape,
    input: Value,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Value:
    if transposed or len(shape) != 4:
        raise UnprovableError("it has a convolution that is transposed, or not two-dimensional")
    weight = builder.constant(weight)
    offset = builder.constant(0.0 if bias is None else builder.constant(bias).view(-1, 1, 1), shape).view(shape)
    backend = torch.backends.cudnn.conv if builder.device.type == "cuda" else torch.backends.mkldnn.conv  # type: ignore[attr-defined]
    geometry = Geometry(stride, padding, dilation, groups)
    operator = Convolution(weight, offset, geometry, input.shape[1:], _operand_rounding(backend))
    return builder.add(operator, [input], shape)


def _addmm(
    builder: Builder, shape: Shape, self: Operand, mat1: Value, mat2: Tensor, beta: float, alpha: float
) -> Value:
    if not isinstance(mat1, Value):
        raise UnprovableError("it has a matrix product whose weights are on the left")
    backend = torch.backends.cuda.matmul if builder.device.type == "cuda" else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    weight, offset = alpha * builder.constant(mat2).T, beta * builder.constant(self, shape)
    return builder.add(Dense(weight, offset, _operand_rounding(backend)), [mat1], shape)


def _mm(builder: Builder, shape: Shape, self: Value, mat2: Tensor) -> Value:
    return _addmm(builder, shape, 0.0, self, mat2, beta=1, alpha=1)


def _batch_norm(
    builder: Builder,
    shape: Shape,
    input: Value,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    eps: float,
    momentum: float,
    training: bool = False,
) -> Value:
    if training or running_mean is None or running_var is None:
        raise UnprovableError("it normalises by the statistics of its input, as BatchNorm without running ones does")

    def per_channel(given: Tensor | float) -> Tensor:
        return builder.constant(given).view(-1, *[1] * (len(shape) - 2))

    scale = per_channel(1.0 if weight is None else weight) / (per_channel(running_var) + eps).sqrt()
    shift = per_channel(0.0 if bias is None else bias)
    return builder.sum(shape, (scale, input), (-scale, per_channel(running_mean)), (1, shift), operations=12)


def _cudnn_batch_norm(
    builder: Builder, shape: Shape, exponential_average_factor: float, epsilon: float, **rest: Any
) -> Value:
    return _batch_norm(builder, shape, eps=epsilon, momentum=exponential_average_factor, **rest)


def _add(builder: Builder, shape: Shape, self: Operand, other: Operand, alpha: float) -> Value:
    return builder.sum(shape, (1, self), (alpha, other))


def _sub(builder: Builder, shape: Shape, self: Operand, other: Operand, alpha: float) -> Value:
    return builder.sum(shape, (1, self), (-alpha, other))


def _rsub(builder: Builder, shape: Shape, self: Operand, other: Operand, alpha: float) -> Value:
    return builder.sum(shape, (1, other), (-alpha, self))


def _mul(builder: Builder, shape: Shape, self: Operand, other: Operand) -> Value:
    value, factor = (self, other) if isinstance(self, Value) else (other, self)
    return builder.sum(shape, (builder.constant(factor), value))


def _div(builder: Builder, shape: Shape, self: Operand, other: Operand) -> Value:
    return builder.sum(shape, (1 / builder.constant(other), self))


def _neg(builder: Builder, shape: Shape, self: Value) -> Value:
    return builder.sum(shape, (-1, self))


def _reduce(
    mean: bool,
    builder: Builder,
    shape: Shape,
    self: Value,
    dtype: torch.dtype | None,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
) -> Value:
    dims = [axis % len(self.shape) + 1 for axis in dim or range(len(self.shape))]
    function = partial(torch.mean if mean else torch.sum, dim=dims)
    pool = Pool(function, self.shape, builder.constant(0.0, shape), terms=self.size // math.prod(shape))
    return builder.add(pool, [self], shape)


def _pair(sizes: Sequence[int] | int) -> tuple[int, int]:
    return (sizes, sizes) if isinstance(sizes, int) else (sizes[0], sizes[-1])


def _avg_pool(
    builder: Builder,
    shape: Shape,
    self: Value,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Value:
    if divisor_override is not None and divisor_override < 0:
        raise UnprovableError("it has an average pool with a negative divisor")

    def function(maps: Tensor) -> Tensor:
        steps = stride or kernel_size
        return functional.avg_pool2d(maps, kernel_size, steps, padding, ceil_mode, count_include_pad, divisor_override)

    pool = Pool(function, self.shape[-3:], builder.constant(0.0, shape), terms=math.prod(_pair(kernel_size)))
    return builder.add(pool, [self], shape)


def _adaptive_avg_pool(builder: Builder, shape: Shape, self: Value, output_size: list[int]) -> Value:
    function = partial(functional.adaptive_avg_pool2d, output_size=_pair(output_size))
    terms = math.prod(size // cells + 2 for size, cells in zip(self.shape[-2:], shape[-2:], strict=True))
    return builder.add(Pool(function, self.shape[-3:], builder.constant(0.0, shape), terms), [self], shape)


def _largest(builder: Builder, stacked: Value, shape: Shape) -> Value:
    """The maximum over the first dimension, as a knockout tournament."""
    while (count := stacked.shape[0]) > 1:
        half = -(-count // 2)
        first, second = (builder.move(Tensor.narrow, stacked, 0, start, half) for start in (0, count - half))
        stacked = builder.maximum(first, second)
    return Value(stacked.node, shape)


def _max_pool(
    builder: Builder,
    shape: Shape,
    self: Value,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> Value:
    def taps(axis: int) -> Tensor:
        """(kernel, outputs) positions. The result's shape tells what `ceil_mode` did."""
        starts = torch.arange(shape[axis]) * _pair(stride or kernel_size)[axis] - _pair(padding)[axis]
        positions = starts + _pair(dilation)[axis] * torch.arange(_pair(kernel_size)[axis])[:, None]
        inside = (positions >= 0) & (positions < self.shape[axis])
        if not inside.any(0).all():
            raise UnprovableError("it has a max-pool with a window that holds only padding")
        # Padding never wins, so another tap of the same window takes its place.
        return torch.where(inside, positions, (positions * inside).amax(0)).to(builder.device)

    def windows(maps: Tensor) -> Tensor:
        return maps[..., taps(-2)[:, None, :, None], taps(-1)[None, :, None, :]].flatten(-4, -3).movedim(-3, 0)

    return _largest(builder, builder.move(windows, self), shape)


def _amax(builder: Builder, shape: Shape, self: Value, dim: Sequence[int] | int, keepdim: bool) -> Value:
    dims = (dim,) if isinstance(dim, int) else tuple(dim or range(len(self.shape)))
    stacked = builder.move(lambda x: x.movedim(dims, tuple(range(len(dims)))).flatten(0, len(dims) - 1), self)
    return _largest(builder, stacked, shape)


def _adaptive_max_pool(builder: Builder, shape: Shape, self: Value, output_size: list[int]) -> Value:
    if any(size % cells for size, cells in zip(self.shape[-2:], shape[-2:], strict=True)):
        raise UnprovableError("it has an adaptive max-pool with windows of different sizes")
    kernel = [size // cells for size, cells in zip(self.shape[-2:], shape[-2:], strict=True)]
    return _max_pool(builder, shape, self, kernel, stride=kernel, padding=[0], dilation=[1], ceil_mode=False)


def _maximum(builder: Builder, shape: Shape, self: Operand, other: Operand) -> Value:
    if isinstance(self, Value) and isinstance(other, Value):
        return builder.maximum(builder.broadcast(self, shape), builder.broadcast(other, shape))
    value, floor = (self, other) if isinstance(self, Value) else (other, self)
    return _clamp(builder, shape, value, min=floor)


def _clamp(
    builder: Builder, shape: Shape, self: Operand, min: Operand | None = None, max: Operand | None = None
) -> Value:
    for side, limit in (1, min), (-1, max):
        if limit is not None:
            excess = builder.activate(ReLU(), builder.sum(shape, (side, self), (-side, limit)))
            self = builder.sum(shape, (side, excess), (1, limit))
    assert isinstance(self, Value)
    return self


def _hardtanh(builder: Builder, shape: Shape, self: Value, min_val: float, max_val: float) -> Value:
    return _clamp(builder, shape, self, min_val, max_val)


def _hardsigmoid(builder: Builder, shape: Shape, self: Value) -> Value:
    return _clamp(builder, shape, builder.sum(shape, (1 / 6, self), (1, 0.5)), 0.0, 1.0)


def _leaky_relu(builder: Builder, shape: Shape, self: Value, negative_slope: Tensor | float) -> Value:
    return builder.add(Leaky(builder.constant(negative_slope, shape)), [self, builder.activate(ReLU(), self)], shape)


def _prelu(builder: Builder, shape: Shape, self: Value, weight: Tensor) -> Value:
    return _leaky_relu(builder, shape, self, weight)


def _abs(builder: Builder, shape: Shape, self: Value) -> Value:
    return _leaky_relu(builder, shape, self, -1.0)


def _activation(activation: Activation, builder: Builder, shape: Shape, self: Value) -> Value:
    return builder.activate(activation, self)


def _gelu(builder: Builder, shape: Shape, self: Value, approximate: str) -> Value:
    return builder.activate({"none": activations.GELU(), "tanh": activations.TanhGELU()}[approximate], self)


def _softmax(builder: Builder, shape: Shape, self: Value, dim: int, half_to_float: bool) -> Value:
    """As `1 / sum(exp(others - own))`, which needs no product of two unknowns."""
    axis, count = dim % len(shape), shape[dim]
    others = builder.move(lambda x: x.movedim(axis, 0).unsqueeze(axis + 1), self)
    powers = builder.activate(activations.Exp(), builder.sum((count, *shape), (1, others), (-1, self)))
    shares = builder.activate(activations.Reciprocal(), _reduce(False, builder, shape, powers, None, dim=[0]))
    # The deployed kernel takes another route. Its error is counted on a size of 1, by two terms that cancel.
    return builder.sum(shape, (1, shares), (1, 0.5), (-1, 0.5), operations=2 * count + 32)


RULES: dict[str, Rule] = {
    "convolution": _convolution,
    "addmm": _addmm,
    "mm": _mm,
    "native_batch_norm": _batch_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "cudnn_batch_norm": _cudnn_batch_norm,
    "add": _add,
    "sub": _sub,
    "rsub": _rsub,
    "mul": _mul,
    "div": _div,
    "neg": _neg,
    "sum": partial(_reduce, False),
    "mean": partial(_reduce, True),
    "avg_pool2d": _avg_pool,
    "_adaptive_avg_pool2d": _adaptive_avg_pool,
    "max_pool2d_with_indices": _max_pool,
    "adaptive_max_pool2d": _adaptive_max_pool,
    "amax": _amax,
    "max": _amax,
    "maximum": _maximum,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": _clamp,
    "hardtanh": _hardtanh,
    "hardsigmoid": _hardsigmoid,
    "leaky_relu": _leaky_relu,
    "_prelu_kernel": _prelu,
    "abs": _abs,
    "relu": partial(_activation, ReLU()),
    "sigmoid": partial(_activation, activations.Sigmoid()),
    "tanh": partial(_activation, activations.Tanh()),
    "silu": partial(_activation, activations.SiLU()),
    "hardswish": partial(_activation, activations.Hardswish()),
    "sin": partial(_activation, activations.Sine()),
    "gelu": _gelu,
    "_softmax": _softmax,
}
