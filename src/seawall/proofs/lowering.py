"""From a trace of one image to a graph."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from seawall.proofs.builder import Builder, Value
from seawall.proofs.errors import UnprovableError
from seawall.proofs.graph import PIXELS, Graph
from seawall.proofs.operators import MOVES, RULES
from seawall.proofs.tracing import RESHAPES, Call, Trace, Variable

# As the last operator, these never rank a class first whose input is clearly below another's. So their inputs are
# bounded in their place, which is far tighter.
LAST_SOFTMAXES = {"_softmax": torch.softmax, "_log_softmax": torch.log_softmax}
# What "clearly" means there, as a number of roundings of the input and of this size.
LAST_OPERATIONS, SOFTMAX_SIZE = 32, 8.0
# A model may compute these, and pointwise operators, beside its scores. Any other might raise on some images, and so
# steer the model's own code.
HARMLESS = {"argmax", "argmin", "topk", "sort", "min", "amin", "std", "var", "linalg_vector_norm", *LAST_SOFTMAXES}


def _check_unused(call: Call) -> None:
    is_known = call.name in RULES.keys() | MOVES | HARMLESS or torch.Tag.pointwise in call.operator.tags
    if call.name not in RESHAPES and not (is_known and all(each.dtype.is_floating_point for each in call.variables)):
        raise UnprovableError(f"beside its scores it uses the operator `{call.name}`, which may fail on some images")


def _check_precision(variable: Variable) -> None:
    if variable.dtype.is_floating_point and variable.dtype not in (torch.float32, torch.float64):
        precision = str(variable.dtype).removeprefix("torch.")
        raise UnprovableError(f"it computes in {precision}, through its weights or autocast, and proofs need float32")


def _move(call: Call, arguments: dict[str, Any]) -> Tensor:
    """Upsampling finds its sources in the precision of its input, so one that falls on a border can go either way."""
    single = tree_map_only(Tensor, lambda given: given.float() if given.is_floating_point() else given, arguments)
    moved: Tensor = tree_leaves(call.operator(**arguments))[call.position]
    if not moved.float().allclose(tree_leaves(call.operator(**single))[call.position], 0, 0, equal_nan=True):
        raise UnprovableError(f"rounding decides which values its operator `{call.name}` reads")
    return moved


def _lower_call(builder: Builder, call: Call, values: dict[int, Value]) -> Value:
    _check_precision(call.result)
    if call.name not in RULES.keys() | MOVES | RESHAPES or (call.name in RULES and call.position):
        raise UnprovableError(f"it uses the operator `{call.name}`, which has no bounds")
    if not call.result.dtype.is_floating_point:
        raise UnprovableError("it turns values that depend on the image into whole numbers")
    arguments = tree_map_only(Variable, lambda variable: values[variable.number], call.arguments)
    unknown = UnprovableError(f"it uses a form of the operator `{call.name}` that has no bounds: {call.operator}")
    if "out" in arguments or call.operator is torch.ops.aten.view.dtype:
        raise unknown
    if call.name in RESHAPES:
        value = Value(arguments["self"].node, call.result.shape)
        narrows = call.result.dtype.itemsize < call.variables[0].dtype.itemsize
        return builder.sum(value.shape, (1, value)) if narrows else value
    if call.name in MOVES:
        return builder.move(partial(_move, call), arguments)
    try:
        bound = inspect.signature(RULES[call.name]).bind(builder, call.result.shape, **arguments)
    except TypeError:
        raise unknown from None
    return RULES[call.name](*bound.args, **bound.kwargs)


def _without_last_softmax(calls: list[Call]) -> tuple[list[Call], Callable[..., Tensor] | None]:
    """`calls` is all that the scores need, so whatever follows the last operator is a chain of reshapes."""
    last = next((call for call in reversed(calls) if call.name not in RESHAPES), None)
    if last is None or last.name not in LAST_SOFTMAXES:
        return calls, None
    shape = last.result.shape
    if not 1 < shape[last.arguments["dim"]] == torch.Size(shape).numel():
        return calls, None
    for call in calls:
        _check_precision(call.result)
    if not all(call.result.dtype.is_floating_point for call in calls):
        return calls, None
    return [call for call in calls if call.result.number < last.result.number], LAST_SOFTMAXES[last.name]


def lower(trace: Trace, dtype: torch.dtype = torch.float64, threshold: float = 0.0) -> Graph:
    """A model with one output predicts class 1 where that exceeds `threshold`."""
    if trace.aliased:
        raise UnprovableError("it changes a tensor in place in a way that cannot be followed, as circular padding does")
    if trace.output is None:
        raise UnprovableError("its scores do not come from the image by PyTorch's operators")
    _check_precision(trace.pixels)
    builder = Builder(dtype, trace.scores.device)
    calls, softmax = _without_last_softmax(trace.needed())
    last = Value(PIXELS, trace.pixels.shape)
    values = {trace.pixels.number: last}
    for call in calls:
        last = values[call.result.number] = _lower_call(builder, call, values)
    for call in trace.calls:
        if call.result.number not in values:
            _check_unused(call)

    scores = Value(last.node, (last.size,))
    as_returned: Callable[[Tensor], Tensor] = partial(softmax, dim=1) if softmax else torch.clone
    if scores.size == 1:
        scores = builder.move(torch.nn.functional.pad, scores, (1, 0), value=threshold)
        as_returned = partial(torch.narrow, dim=1, start=1, length=1)
    # Two terms that cancel add to the margin for rounding alone.
    size = SOFTMAX_SIZE / 2 if softmax else 0.0
    output = builder.sum(scores.shape, (1, scores), (1, size), (-1, size), operations=LAST_OPERATIONS)
    return builder.graph(trace.pixels.shape[1:], output, as_returned)
