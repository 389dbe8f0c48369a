"""A hash of a user's Python objects, so that stored work is not reused after their code has changed.

It follows what a function or a class refers to: its defaults, closure, globals and imports. Comments, line numbers and
unrelated parts of the same file do not count, so it works in a notebook too.
"""

import contextlib
import dis
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property, partial
from importlib import import_module
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, fx, nn

from seawall.runtime.storage import digest

# Known by name alone: an upgrade of one of these does not make stored work another's.
LIBRARIES = sys.stdlib_module_names | {"numpy", "scipy", "seawall", "timm", "torch", "torchdiffeq", "torchvision"}
INSTALLED = {"site-packages", "dist-packages"}
# What a module holds beside its settings: its weights; its mode, and what seawall knows of it.
WEIGHTS, MODULE_STATE = {"_parameters", "_buffers"}, {"_non_persistent_buffers_set", "training", "about"}


def code_digest(*objects: Any, with_weights: bool = False) -> str:
    """The SHA-256 of what these objects would compute. Modules' parameters and buffers count only on request."""
    description = _Description({}, left_out=MODULE_STATE if with_weights else MODULE_STATE | WEIGHTS)
    return hashlib.sha256("\0".join(description.of_all(objects)).encode(errors="replace")).hexdigest()


def _is_seawalls(value: Any) -> bool:
    """Whether seawall defines this function or class, or this object's class."""
    named = value if isinstance(value, type | FunctionType) else type(value)
    return named.__module__.partition(".")[0] == "seawall"


@cache
def _library(module_name: str) -> str | None:
    """What identifies the library that has this module, or None for a user's own files."""
    package = module_name.partition(".")[0]
    if package in LIBRARIES:
        return package
    file = Path(getattr(sys.modules.get(package), "__file__", None) or "")
    # An installed launcher, such as a profiler, runs the user's script under its own name.
    if package == "__main__" or not INSTALLED.intersection(file.parts):
        return None
    sources = sorted(file.parent.rglob("*.py")) if file.stem == "__init__" else [file]
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _imports(code: CodeType, package: str | None) -> Iterator[ModuleType]:
    """The user's modules that a function imports in its body."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME" and (level.argval or step.argval.partition(".")[0] not in LIBRARIES):
            with contextlib.suppress(ImportError):
                yield (module := import_module("." * level.argval + step.argval, package))
                for member in members.argval or ():
                    if not hasattr(module, member):
                        yield import_module(f"{module.__name__}.{member}")


class _Description:
    """Yields text that differs wherever two objects would behave differently."""

    def __init__(self, visited: Mapping[int, tuple[int, Any]], left_out: set[str]) -> None:
        self.left_out = left_out  # of a module's attributes
        # The objects are held, so that no other takes the same id.
        self.visited = dict(visited)

    def of_all(self, values: Iterable[Any]) -> Iterator[str]:
        yield "("
        for value in values:
            yield from self.of(value)
        yield ")"

    def of(self, value: Any) -> Iterator[str]:
        if value is None or isinstance(value, str | bytes | int | float | complex | Path | np.generic):
            yield repr(value)
        elif isinstance(value, Tensor):
            has_values = type(value) in (Tensor, nn.Parameter) and not (value.is_meta or value.is_sparse)
            yield digest([value.dequantize() if value.is_quantized else value]) if has_values else repr(value.shape)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            yield f"{value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
        elif isinstance(value, tuple):
            yield from self.of_all(value)
        elif isinstance(value, set | frozenset):
            yield from sorted("".join(_Description(self.visited, self.left_out).of(member)) for member in value)
        elif id(value) in self.visited:
            yield f"again {self.visited[id(value)][0]}"
        else:
            self.visited[id(value)] = len(self.visited), value
            yield from self._composite(value)

    def _composite(self, value: Any) -> Iterator[str]:
        match value:
            case list():
                yield from self.of_all(value)
            case Mapping():
                yield from self.of_all(value.items())
            case FunctionType():
                yield from self._function(value)
            case CodeType():
                yield from self.of((value.co_code, value.co_names, value.co_consts))
            case type():
                yield from self._class(value)
            case ModuleType():
                yield _library(value.__name__) or "module"
            case partial():
                yield from self.of((value.func, value.args, value.keywords))
            case MethodType():
                yield from self.of((value.__func__, value.__self__))
            case property():
                yield from self.of(value.fget)
            case cached_property():
                yield from self.of(value.func)
            case classmethod() | staticmethod():
                yield from self.of(value.__func__)
            case _:
                yield from self._instance(value)

    def _function(self, function: FunctionType) -> Iterator[str]:
        namespace = function.__globals__
        cells = []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # the variable has no value yet
                cells.append(cell.cell_contents)
        if library := _library(namespace.get("__name__") or "__main__"):
            # A library's decorator holds the user's function.
            yield from self.of((library, function.__qualname__, [cell for cell in cells if callable(cell)]))
            return
        codes = list(_with_nested(function.__code__))
        names = sorted({name for code in codes for name in code.co_names})
        loaded = {step.argval for code in codes for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
        used = [namespace[name] for name in sorted(loaded) if name in namespace]
        used += [module for code in codes for module in _imports(code, namespace.get("__package__"))]
        yield from self.of((function.__code__, function.__defaults__, function.__kwdefaults__))
        for value in *cells, *used:
            yield from self._as_used(value, names, ())

    def _as_used(self, value: Any, names: list[str], within: tuple[ModuleType, ...]) -> Iterator[str]:
        """Of a user's module, only the attributes that a function names."""
        if not isinstance(value, ModuleType) or _library(value.__name__):
            yield from self.of(value)
        elif value not in within:
            for name in names:
                if name in vars(value):
                    yield from self._as_used(vars(value)[name], names, (*within, value))

    def _class(self, kind: type) -> Iterator[str]:
        yield kind.__qualname__
        if library := _library(kind.__module__):
            yield library
            return
        yield from self.of(kind.__bases__)
        for name, member in sorted(vars(kind).items()):
            # The function behind the annotations holds the class's line number.
            if (inspect.isfunction(member) and name != "__annotate_func__") or not name.startswith(("__", "_abc_")):
                yield from self.of((name, member))

    def _instance(self, value: Any) -> Iterator[str]:
        yield from self.of(type(value))
        state = getattr(value, "__dict__", {})
        if isinstance(value, fx.GraphModule):
            # Its other attributes are the tracer's records, which differ from one trace to the next.
            yield from self.of((value.code, list(value.children())))
        elif isinstance(value, nn.Module):
            for name, held in state.items():
                if name not in self.left_out and not (isinstance(held, Mapping) and not held):
                    # A hook's key counts all the hooks that the process has made.
                    is_hooks = name.endswith("_hooks") and isinstance(held, Mapping)
                    yield from self.of((name, list(held.values()) if is_hooks else held))
        elif "__wrapped__" in state:
            yield from self.of(state["__wrapped__"])
        elif _is_seawalls(value) or not _library(type(value).__module__) or type(value).__name__.endswith("Namespace"):
            slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
            yield from self.of_all((state | slots).items())
        elif " at 0x" not in (text := repr(value)):
            yield text
