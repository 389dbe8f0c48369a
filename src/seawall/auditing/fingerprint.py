"""What a model or a guide computes, beyond its weights, so that stored work is never taken for another's.

It goes by what one call does: the user's code that runs, and torch's operators with their plain arguments. So a counter
or a flag that changes nothing does not stand in the way of a resume.
"""

import gc
import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from seawall.attacks.blur import call_name
from seawall.models.adapter import ModelAdapter
from seawall.models.offered import offered_surfaces
from seawall.models.surfaces import own_surface
from seawall.runtime.devices import full_precision
from seawall.runtime.seeds import seeded

# The packages whose code decides what an audit finds.
AUDIT_PACKAGES = "auditing", "attacks", "threats", "models", "proofs"
LIBRARIES = sys.stdlib_module_names | {"numpy", "PIL", "seawall", "torch"}
SCORES_KEPT = 4


@cache
def audit_version() -> str:
    root = Path(__file__).parents[1]
    files = sorted(file for package in AUDIT_PACKAGES for file in (root / package).rglob("*.py"))
    return hashlib.sha256("".join(file.read_text(encoding="utf-8") for file in files).encode()).hexdigest()[:16]


class _Operators(TorchFunctionMode):
    def __init__(self, seen: set[str]) -> None:
        super().__init__()
        self.seen = seen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        numbers = [f"{leaf:.6g}" for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, int | float)]
        self.seen.add(f"{call_name(func)} {numbers}")
        return func(*args, **(kwargs or {}))


def _describe(code: CodeType) -> str:
    """Without line numbers, so that a comment changes nothing."""
    constants = [
        sorted(map(repr, one)) if isinstance(one, frozenset) else one
        for one in code.co_consts
        if not isinstance(one, CodeType)
    ]
    return repr((code.co_code, code.co_names, constants))


@contextmanager
def _watching(seen: set[str]) -> Iterator[None]:
    ran: set[CodeType] = set()

    def note(frame: FrameType, event: str, argument: Any) -> None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in LIBRARIES:
            ran.add(frame.f_code)

    earlier, collects = sys.gettrace(), gc.isenabled()
    # A garbage collection runs finalisers and callbacks, which are no part of the model.
    gc.disable()
    sys.settrace(note)
    try:
        with _Operators(seen):
            yield
    finally:
        sys.settrace(earlier)
        if collects:
            gc.enable()
        seen.update(map(_describe, ran))


def fingerprint(adapters: list[ModelAdapter]) -> tuple[str, list[float]]:
    """A hash of what these models and the guides that they offer run, and some of their scores on a probe image."""
    seen: set[str] = set()
    scores: list[float] = []
    for adapter in adapters:
        surfaces = {
            "": own_surface(adapter.raw),
            **offered_surfaces(adapter, lambda name, _: seen.add(f"{name} fails")),
        }
        pixels, label = adapter.probes[:1], torch.zeros(1, dtype=torch.long, device=adapter.device)
        for name, surface in surfaces.items():
            seen.add(name)
            scores += _observe(lambda surface=surface, pixels=pixels, label=label: surface(pixels, label).guide, seen)
    return hashlib.sha256("\0".join(sorted(seen)).encode(errors="replace")).hexdigest(), scores


def _observe(call: Callable[..., Tensor], seen: set[str]) -> list[float]:
    try:
        with full_precision(), seeded(0):
            call()  # a first call may import or build what later ones reuse
            with _watching(seen):
                scores = call()
    except Exception as error:  # a guide may fail in any way, and the audit will say so
        seen.add(type(error).__name__)
        return []
    return scores[0, :SCORES_KEPT].nan_to_num(0, 0, 0).tolist()
