"""A guide that skips an ODE solver inside a model that we did not build.

A solver shows itself by calling one module, its field, many times in a pass. A stable flow pulls nearby states
together, so its gradient says little. This guide leaves the values alone, and passes the gradient round the flow.
"""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from seawall.attacks.blur import call_name
from seawall.auditing.unmasking.gradient_repair import LAYERS
from seawall.models.adapter import ModelAdapter
from seawall.models.surfaces import Scores

FEWEST_CALLS = 6


def find_field(adapter: ModelAdapter, pixels: Tensor) -> nn.Module | None:
    calls: Counter[nn.Module] = Counter()
    with nn.modules.module.register_module_forward_pre_hook(lambda module, _: calls.update([module])):
        adapter.raw(pixels[:2])
    # A counter keeps the order of first calls, so a field comes before its own layers.
    return next(
        (module for module, count in calls.items() if count >= FEWEST_CALLS and any(True for _ in module.parameters())),
        None,
    )


class _Skip(TorchFunctionMode):
    """Ties the input of the first layer after the solver to the state that the field first saw."""

    def __init__(self) -> None:
        super().__init__()
        self.start: Tensor | None = None
        self.in_field = self.tied = False

    def enter_field(self, field: nn.Module, inputs: tuple[Any, ...]) -> None:
        self.in_field = True
        if self.start is None:
            self.start = next((value for value in inputs if isinstance(value, Tensor) and value.ndim > 1), None)

    def leave_field(self, *_: Any) -> None:
        self.in_field = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start, is_layer = self.start, call_name(func) in LAYERS
        waiting = is_layer and not (self.in_field or self.tied)
        if waiting and start is not None and isinstance(args[0], Tensor) and args[0].shape == start.shape:
            self.tied, args = True, (args[0].detach() + (start - start.detach()), *args[1:])
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class SkippedSolver:
    adapter: ModelAdapter
    field: nn.Module

    def __call__(self, pixels: Tensor, labels: Tensor) -> Scores:
        skip = _Skip()
        with ExitStack() as stack:
            stack.enter_context(self.field.register_forward_pre_hook(skip.enter_field))
            stack.enter_context(self.field.register_forward_hook(skip.leave_field))
            stack.enter_context(skip)
            scores = self.adapter.scores(pixels)
        return Scores(scores, scores)
