"""Gradients through a model that hides them, without editing the model.

`GradientRepair` watches the torch calls of one forward pass and leaves their values alone. It undoes `detach`,
`no_grad`, gradient hooks and custom backward passes, and treats rounding as the identity. Where the data leaves torch
and comes back, it ties the returning tensor to the earlier one that it resembles.
"""

from collections import OrderedDict, deque
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from seawall.attacks.blur import call_name

ROUNDING = {"round", "floor", "ceil", "trunc", "fix"}
EXITS = {"numpy", "__array__", "tolist", "__dlpack__", "__deepcopy__"}
CUTS = {"detach", "detach_", "data"}
LAYERS = {"conv1d", "conv2d", "linear", "matmul", "__matmul__", "mm", "addmm", "bmm", "einsum"}
AFFINE = {
    *("add", "sub", "mul", "div", "__rsub__", "__truediv__", "neg", "clone", "contiguous", "to", "float", "double"),
    *("view", "reshape", "flatten", "squeeze", "size", "dim", "shape", "dtype", "device", "ndim", "__len__", "cpu"),
    *("is_floating_point", "requires_grad", "grad_fn", "view_as", "register_hook", "unflatten", "numel", *CUTS),
}
# A step that explains less of its output's variance than this is not an approximate identity.
LEAST_RESEMBLANCE = 0.4
REMEMBERED = 24


def _name(func: Any) -> str:
    name = call_name(func)
    return getattr(func.__self__, "__name__", "") if name == "__get__" else name


def _tie(value: Tensor, source: Tensor) -> tuple[Tensor, float]:
    """`value`, with the gradient of the best affine fit to it from `source`; and the variance left unexplained."""
    source = source.to(value.device).reshape(value.shape)
    dims = (0, 2, 3) if value.ndim == 4 else tuple(range(value.ndim))
    given, found = (part.detach().float().nan_to_num(0, 0, 0) for part in (source, value))
    given, found = given - given.mean(dims, keepdim=True), found - found.mean(dims, keepdim=True)
    slope = (given * found).sum(dims, keepdim=True) / given.square().sum(dims, keepdim=True).clamp_min(1e-30)
    unexplained = ((found - slope * given).square().sum() / found.square().sum()).nan_to_num(1)
    return value.detach() + (slope * (source - source.detach())).to(value.dtype), float(unexplained)


class PossibleLogits(NamedTuple):
    """Class scores, in one or more rows for each image, that went into a step which is not affine."""

    values: Tensor
    step: str
    unexplained: float  # by the steps before it


class GradientRepair(TorchFunctionMode):
    def __init__(self, pixels: Tensor, classes: int, bypass: bool) -> None:
        """With `bypass`, all that comes before the first layer counts as the identity, whatever its gradient."""
        super().__init__()
        self.pixels, self.classes, self.bypass = pixels, classes, bypass
        self.recent = deque([pixels], maxlen=REMEMBERED)
        self.twins: dict[int, tuple[Tensor, Tensor]] = {}
        self.logits: list[PossibleLogits] = []
        # The largest share of its output's variance that a step which was taken as the identity added.
        self.unexplained = 0.0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name(func), kwargs or {}
        if not args or name == "_set_grad_enabled":
            return func(*args, **kwargs)
        hidden = not torch.is_grad_enabled()
        with torch.inference_mode(False) if hidden else nullcontext(), torch.enable_grad():
            result = self._call(func, name, args, kwargs)
            if isinstance(result, Tensor) and result.requires_grad:
                if hidden:
                    # Inside a custom autograd function, whose own backward will replace this result's history.
                    self.twins[id(result)] = result, result.clone()
                self.recent.append(self.twins[id(result)][1] if hidden else result)
        return result

    def _call(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        first = args[0]
        tracked = isinstance(first, Tensor) and first.requires_grad
        if tracked and name not in AFFINE and not name.endswith("_like") and self._may_be_logits(first):
            values = self.mend(first).reshape(-1, self.classes).clone()
            self.logits.append(PossibleLogits(values, name, self.unexplained))
        if name in EXITS:
            return func(first.detach(), *args[1:], **kwargs)
        if tracked and name in CUTS:
            return self.mend(first).view_as(first)
        if tracked and name == "register_hook":
            return RemovableHandle(OrderedDict())
        if tracked and name == "requires_grad_":
            return first
        if name in LAYERS and self.bypass:
            self.bypass = False
            args = tuple(self._from_pixels(arg) for arg in args)
        elif name in LAYERS or (tracked and isinstance(first.grad_fn, BackwardCFunction)) or name not in AFFINE:
            args = tuple(self.mend(arg) if isinstance(arg, Tensor) and not name.endswith("_") else arg for arg in args)
        if tracked and (name.rstrip("_") in ROUNDING or name == "__floordiv__" or kwargs.get("rounding_mode")):
            rounded, unexplained = _tie(func(first.detach().clone(), *args[1:], **kwargs), first)
            self.unexplained = max(self.unexplained, unexplained)
            return first.copy_(rounded) if name.endswith("_") and not name.startswith("_") else rounded
        return func(*args, **kwargs)

    def _may_be_logits(self, value: Tensor) -> bool:
        if self.classes == 1:
            return value.ndim <= 2 and value.numel() == len(self.pixels)
        whole_rows = value.numel() % (len(self.pixels) * self.classes) == 0
        return value.ndim in (2, 3) and value.shape[-1] == self.classes and whole_rows

    def _from_pixels(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or isinstance(value, torch.nn.Parameter):
            return value
        return self.mend(self._reattach(value, [self.pixels]))

    def mend(self, value: Tensor) -> Tensor:
        """The same values, with a gradient where they had lost it or been given a custom one."""
        if isinstance(value.grad_fn, BackwardCFunction):
            twin = self.twins.get(id(value))
            return twin[1] if twin and torch.equal(twin[1], value) else self._reattach(value, list(self.recent))
        if value.requires_grad or isinstance(value, torch.nn.Parameter):
            return value
        return self._reattach(value.clone() if value.is_inference() else value, [self.pixels, *self.recent])

    def _reattach(self, value: Tensor, sources: list[Tensor]) -> Tensor:
        if not value.is_floating_point() or value.ndim < 2 or len(value) != len(self.pixels):
            return value
        alike = [s for s in sources if s.numel() == value.numel() and not isinstance(s.grad_fn, BackwardCFunction)]
        # Among equal fits, the earliest source has passed through the fewest steps that might mislead.
        tied, unexplained = min((_tie(value, s) for s in alike), key=lambda fit: round(fit[1], 6), default=(value, 1))
        if unexplained > 1 - LEAST_RESEMBLANCE:
            return value
        self.unexplained = max(self.unexplained, unexplained)
        return tied
