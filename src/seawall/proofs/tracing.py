"""Recording the operators that one real call of a model runs. That takes about as long as the call."""

import random
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from seawall.proofs.errors import UnprovableError

Model = Callable[[Tensor], Tensor]

# Bounds take about 30 bytes for each of these. No network of this size has been proved robust.
MOST_WEIGHTS = 20_000_000
MOST_VALUES = 4_000_000
MOST_CALLS = 20_000
# These read a tensor's shape, and none of its values.
BLANKS = {"empty_like", "zeros_like", "ones_like", "full_like", "new_empty", "new_zeros", "new_ones", "new_full"}
BLANKS |= {"_assert_tensor_metadata"}
EMPTIES = {"empty", "empty_like", "empty_strided", "new_empty"}
VALUE_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# These hand values to Python without running an operator.
COPIES = {Tensor.tolist, Tensor.__repr__, Tensor.__format__}
EXITS = COPIES | {
    *(Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage),
    *(Tensor.apply_, Tensor.map_, Tensor.map2_),
}
UNSEEN_WRITE = "it changes a tensor out of sight, as an assignment to `.data` or another thread does"
RANDOM = "it draws random numbers, as dropout does when it is left on"


@dataclass(frozen=True)
class Variable:
    """A tensor that depends on the image. The pixels have number 0, and the result of `calls[i]` has `i + 1`."""

    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Call:
    name: str  # of the operator; an update in place has the name of its pure form
    operator: OpOverload
    arguments: dict[str, Any]  # all of them, by name; a plain tensor is a constant
    position: int  # among the operator's results
    result: Variable

    @property
    def variables(self) -> list[Variable]:
        return [leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, Variable)]


@dataclass(frozen=True)
class Trace:
    pixels: Variable
    calls: list[Call]
    output: Variable | None  # None if no recorded path leads from the pixels to the scores
    scores: Tensor
    # Memory was changed through one tensor and read through another, so `calls` does not tell the whole story.
    aliased: bool

    def needed(self) -> list[Call]:
        """The calls that the scores may depend on."""
        if self.aliased or self.output is None:
            return self.calls
        wanted = {self.output.number}
        for call in reversed(self.calls):
            if call.result.number in wanted:
                wanted.update(variable.number for variable in call.variables)
        return [call for call in self.calls if call.result.number in wanted]


def _memory(tensor: Tensor) -> int:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage().data_ptr()


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return _memory(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


def _is_shared(constant: Tensor) -> bool:
    """Whether code outside PyTorch, such as NumPy, can write to it."""
    with torch._C.DisableTorchFunction():
        return not (constant.requires_grad or constant.untyped_storage().resizable())


def _name(operator: OpOverload) -> str:
    name: str = operator.overloadpacket.__name__
    return name.removesuffix("_") if operator.namespace == "aten" else f"{operator.namespace}::{name}"


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _named(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    schema = operator._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    return {argument.name: given.get(argument.name, argument.default_value) for argument in schema}


def _keeps_values_in_place(self: Tensor, size: list[int], stride: list[int], storage_offset: int | None) -> bool:
    """Of `as_strided`, which a global pool calls to mark its result as channels-last."""
    if tuple(size) != self.shape or storage_offset not in (None, self.storage_offset()):
        return False
    return all(length == 1 or new == old for length, new, old in zip(size, stride, self.stride(), strict=True))


def _undefined(fresh: Tensor) -> Tensor:
    """Fresh memory holds anything. As NaN it is the same in each call, and spoils any proof that reads it."""
    return fresh.fill_(torch.nan if fresh.is_floating_point() else 0)


class _Recorder(TorchDispatchMode):
    def __init__(self, pixels: Tensor) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.rows, self.aliased = len(pixels), False
        # The model may catch an exception, so the cause is kept as well as raised.
        self.refusal: str | None = None
        self.variables: dict[int, tuple[Variable, Tensor]] = {}  # by id; holding the tensor keeps that id its own
        self.written: dict[int, int] = {}  # for each piece of memory, the variable that was last written to it
        self.constants: dict[int, int] = {}  # the size of each piece of memory that was read as a constant
        self.places: dict[int, tuple[tuple[Any, ...], Tensor]] = {}  # by id, where each tensor's values were last seen
        self.writes = Counter[int]()  # for each piece of memory
        self.values = 0
        self.bind(pixels, 0)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first call imports the compiler, which takes seconds."""
        return False

    def bind(self, tensor: Tensor, number: int) -> Variable:
        variable = Variable(number, tuple(tensor.shape), tensor.dtype)
        self.variables[id(tensor)], self.places[id(tensor)] = (variable, tensor), (_place(tensor), tensor)
        if _memory(tensor) not in self.written:
            self.written[_memory(tensor)] = number
            self.values += tensor.numel()
        return variable

    def is_variable(self, tensor: Tensor) -> bool:
        return id(tensor) in self.variables or (_memory(tensor) in self.written and tensor.numel() > 0)

    def read(self, tensor: Tensor) -> Variable | Tensor:
        if self.places.setdefault(id(tensor), (_place(tensor), tensor))[0] != _place(tensor):
            self.refuse(UNSEEN_WRITE)
        if _memory(tensor) not in self.written or not tensor.numel():
            return tensor.clone() if _is_shared(tensor) else tensor
        variable, _ = self.variables.get(id(tensor), (Variable(-1, tuple(tensor.shape), tensor.dtype), tensor))
        self.aliased |= variable.number < self.written[_memory(tensor)]
        return variable

    def refuse(self, cause: str) -> None:
        self.refusal = self.refusal or cause
        raise UnprovableError(self.refusal)

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, given = _name(func), _named(func, args, kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags and given.get("dropout_p") != 0:
            self.refuse(RANDOM)
        if name == "as_strided" and _keeps_values_in_place(**given):
            name = "alias"
        writes = [each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write]
        changed = _tensors([given[each] for each in writes])
        if any(_memory(tensor) in self.constants for tensor in changed):
            self.refuse("it changes a weight after using it")
        self.writes.update(map(_memory, changed))
        if name in BLANKS or not any(map(self.is_variable, _tensors(given))):
            return _undefined(func(*args, **kwargs)) if name in EMPTIES else func(*args, **kwargs)
        arguments = tree_map_only(Tensor, self.read, given)
        is_fixed_index = name == "index" and not any(map(self.is_variable, _tensors(given["indices"])))
        if (VALUE_TAGS & set(func.tags) and not is_fixed_index) or not func._schema.returns:
            self.refuse("it reads the image's values in Python, as a branch on the data or `.item()` does")
        arguments |= {each: tree_map_only(Tensor, Tensor.clone, arguments[each]) for each in writes}
        self.constants |= {_memory(tensor): tensor.numel() for tensor in _tensors(arguments) if tensor.numel()}
        results = func(*args, **kwargs)
        self.written |= {_memory(tensor): len(self.calls) + 1 for tensor in changed}
        for position, tensor in enumerate(_tensors(results)):
            self.calls.append(Call(name, func, arguments, position, self.bind(tensor, len(self.calls) + 1)))
        self._check_size()
        return results

    def check_writes(self) -> None:
        """After the call: no tensor that it used has moved, or has been written to more often than was seen."""
        for place, tensor in self.places.values():
            is_counted = place[0] in self.written and tensor.numel() and not tensor.is_inference()
            if place != _place(tensor) or (is_counted and tensor._version > self.writes[place[0]]):
                self.refuse(UNSEEN_WRITE)

    def _check_size(self) -> None:
        if self.values > MOST_VALUES * self.rows:
            self.refuse(f"it is too large: it computes more than {MOST_VALUES:,} values for one image")
        if len(self.calls) > MOST_CALLS:
            self.refuse(f"it is too large: it runs more than {MOST_CALLS:,} operators")
        if sum(self.constants.values()) > MOST_WEIGHTS:
            self.refuse(f"it is too large: it has more than {MOST_WEIGHTS:,} weights")


class _ExitWatcher(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in EXITS and _memory(args[0]) in self.recorder.written:
            self.recorder.refuse("it takes the image's values out of PyTorch, as NumPy code or ONNX Runtime does")
        if func in EXITS and _memory(args[0]) in self.recorder.constants and func not in COPIES:
            self.recorder.refuse("it hands a weight that it has used to code outside PyTorch, such as NumPy")
        return func(*args, **(kwargs or {}))


def _random_states() -> tuple[Any, bytes, Any]:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), rest


def uncompiled() -> AbstractContextManager[Any]:
    """Under this, a model from `torch.compile` runs its own operators."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def record(model: Model, images: Tensor) -> Trace:
    """Constants are the model's own tensors, not copies. With gradients on, they lead back to its parameters."""
    pixels, states = images.clone(memory_format=torch.contiguous_format), _random_states()
    recorder = _Recorder(pixels)
    first = recorder.variables[id(pixels)][0]
    try:
        with uncompiled(), _ExitWatcher(recorder), recorder:
            scores = model(pixels)
    finally:
        if recorder.refusal:
            raise UnprovableError(recorder.refusal) from None
    if _random_states() != states:
        raise UnprovableError(RANDOM)
    output = recorder.read(scores)
    recorder.check_writes()
    return Trace(first, recorder.calls, output if isinstance(output, Variable) else None, scores, recorder.aliased)


# Whether these run depends on the layout of memory or on the gradient mode, and none of them moves a value.
RESHAPES = {"view", "_unsafe_view", "squeeze", "unsqueeze", "clone", "alias", "detach", "_to_copy"}
# Their arguments include sizes, which grow with the batch.
SIZED = {"expand", "repeat", "as_strided"}


def _checksum(constant: Tensor) -> int:
    wide = constant.detach().to("cpu", torch.promote_types(constant.dtype, torch.float32))
    rows = np.ascontiguousarray(wide.numpy()).reshape(len(wide) if wide.ndim and wide.numel() else 1, -1).view(np.uint8)
    # A constant may be repeated for each image of the batch.
    is_repeated = np.array_equal(rows[0], rows[-1]) and (rows == rows[:1]).all()
    return zlib.crc32((rows[0] if is_repeated else rows).data)


def _only_reshapes(call: Call) -> bool:
    return call.name in RESHAPES and call.result.dtype == call.variables[0].dtype


def fingerprint(trace: Trace) -> Iterator[Any]:
    """Equal for two calls that ran the same operators on the same constants, whatever their batch sizes."""
    names, steps = {-1: -1, 0: 0}, 0
    for call in trace.needed():
        if _only_reshapes(call):
            names[call.result.number] = names[call.variables[0].number]
            continue
        steps += 1
        names[call.result.number] = steps
        arguments = call.variables if call.name in SIZED else tree_map_only(Tensor, _checksum, call.arguments)
        yield call.name, call.position, tree_map_only(Variable, lambda variable: names[variable.number], arguments)
    yield trace.output and names[trace.output.number]


def shapes(trace: Trace) -> list[tuple[int, ...]]:
    """What the fingerprint leaves out: the shapes that each of its operators takes and gives."""
    calls = [call for call in trace.needed() if not _only_reshapes(call)]
    return [variable.shape for call in calls for variable in (*call.variables, call.result)]


def is_batched(single: tuple[int, ...], shape: tuple[int, ...], rows: int) -> bool:
    """Whether `shape` is one image's shape, with one axis that is so many times as long."""
    return any(shape == (*single[:axis], rows * size, *single[axis + 1 :]) for axis, size in enumerate(single))
