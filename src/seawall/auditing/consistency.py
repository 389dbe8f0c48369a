"""Whether a stored audit is whole, and where it contradicts itself."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from seawall.auditing.provenance import Provenance
from seawall.runtime.errors import InputError
from seawall.runtime.records import JSON_KINDS
from seawall.threats.catalogue import make_threat
from seawall.threats.threat import Threat

SUMMARY, TENSORS = "result.json", "examples.safetensors"
LONGEST_QUOTE = 60
NEVER_EMPTY = "curve", "class_names"
# The settings that loading and verifying read, with their types.
SETTINGS: dict[str, tuple[type, ...]] = {
    "eps": (list, NoneType),
    "norm": (str,),
    "effort": (str,),
    "seed": (int,),
    "mean": (list, NoneType),
    "std": (list, NoneType),
    "output": (int, str, NoneType),
    "scores": (str, NoneType),
    "layout": (str,),
    "batch size": (int, NoneType),
}
OPENED_WITH: dict[str, tuple[type, ...]] = {"weights": (str,), "mean": (list,), "std": (list,)}

# The types that a tensor may have, and its shape.
TensorKind = tuple[tuple[torch.dtype, ...], tuple[int, ...]]
FLAGS, WHOLE, FLOATS = (torch.bool,), (torch.int64,), (torch.float32, torch.float64)


def damaged(path: Path, fault: str) -> InputError:
    return InputError(f"{path} is damaged: {fault}. Restore it from a copy, or make it again.")


def require_settings(provenance: Provenance, path: Path) -> None:
    for name, kinds in SETTINGS.items():
        if not _is_of(provenance.settings.get(name, ...), kinds):
            raise damaged(path, f"provenance.settings.{name} is missing, empty or of the wrong type")
    batch_size = provenance.settings["batch size"]
    if batch_size is not None and batch_size < 1:
        raise damaged(path, "provenance.settings.batch size is not positive")
    for name, kinds in OPENED_WITH.items():
        if not _is_of(provenance.opened_with.get(name), (*kinds, NoneType)):
            raise damaged(path, f"provenance.opened_with.{name} is empty or of the wrong type")


def stored_threats(norm: str, radii: Iterable[float], path: Path) -> list[Threat]:
    try:
        return [make_threat(norm, eps) for eps in sorted(set(radii))]
    except InputError as error:
        raise damaged(path, f"its norm or eps is invalid ({error})") from None


def _is_of(value: Any, kinds: tuple[type, ...]) -> bool:
    """Each list among the settings is one of numbers."""
    if isinstance(value, list) and not (value and all(isinstance(part, int | float) for part in value)):
        return False
    return isinstance(value, kinds)


def stored_shape(tensors: Mapping[str, Tensor], name: str, axes: int, path: Path) -> tuple[int, ...]:
    if name not in tensors or tensors[name].ndim != axes:
        raise damaged(path, f"the tensor {name} is missing, or has the wrong number of axes")
    return tuple(tensors[name].shape)


def require_tensors(tensors: Mapping[str, Tensor], kinds: Mapping[str, TensorKind], path: Path) -> None:
    for name, (dtypes, shape) in kinds.items():
        if (found := stored_shape(tensors, name, len(shape), path)) != shape:
            raise damaged(path, f"the tensor {name} has the shape {found}, but the others call for {shape}")
        if tensors[name].dtype not in dtypes:
            raise damaged(path, f"the tensor {name} holds {tensors[name].dtype}")


def require_ranges(tensors: Mapping[str, Tensor], ranges: Mapping[str, range], path: Path) -> None:
    for name, allowed in ranges.items():
        if ((tensors[name] < allowed.start) | (tensors[name] >= allowed.stop)).any():
            raise damaged(path, f"the tensor {name} has values outside {allowed.start} to {allowed.stop - 1}")


def edited_fields(stored: Mapping[str, Any], derived: Mapping[str, Any], path: Path) -> list[str]:
    """One sentence for each field of result.json that the evidence contradicts. A field that is no field raises."""
    sentences = [f"{SUMMARY} has a field {name}, which the evidence does not." for name in stored.keys() - derived]
    for name, value in json.loads(json.dumps(derived)).items():
        for where, claimed, true in list(_differences(stored.get(name, ...), value, name, path))[:1]:
            if max(len(claim := json.dumps(claimed)), len(truth := json.dumps(true))) > LONGEST_QUOTE:
                sentences.append(f"{SUMMARY} disagrees with the evidence on {where}.")
            else:
                sentences.append(f"{SUMMARY} gives {where} as {claim}, but the evidence gives {truth}.")
    return sentences


def _differences(stored: Any, derived: Any, where: str, path: Path) -> Iterator[tuple[str, Any, Any]]:
    if stored is ...:
        raise damaged(path, f"required field missing at {where}")
    if derived is not None and JSON_KINDS[type(stored)] != JSON_KINDS[type(derived)]:
        raise damaged(path, f"expected {JSON_KINDS[type(derived)]} at {where}")
    if derived and (stored == "" or (where in NEVER_EMPTY and not stored)):
        raise damaged(path, f"empty field at {where}")
    if isinstance(derived, dict):
        for key, part in derived.items():
            yield from _differences(stored.get(key, ...), part, f"{where}.{key}", path)
        if stored.keys() - derived:
            yield where, stored, derived
    elif isinstance(derived, list) and len(stored) == len(derived):
        for index, (stored_part, part) in enumerate(zip(stored, derived, strict=True)):
            yield from _differences(stored_part, part, f"{where}[{index}]", path)
    elif stored != derived and not _is_rounding(stored, derived):
        yield where, stored, derived


def _is_rounding(stored: Any, derived: Any) -> bool:
    """Another version of SciPy may round an interval differently."""
    return isinstance(stored, float) and isinstance(derived, float) and math.isclose(stored, derived, rel_tol=1e-9)
