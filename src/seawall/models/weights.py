"""A user's weights file. Reading one never runs code from it."""

import pickle
import re
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from seawall.runtime import storage
from seawall.runtime.errors import InputError

NESTS = "state_dict", "model_state_dict", "model_state", "model", "net", "network", "weights"
# Left by DataParallel, torch.compile and Lightning.
PREFIXES = "module.", "_orig_mod.", "model."
OLD_DENSENET = re.compile(r"(denselayer\d+\.(?:norm|relu|conv))\.([12]\.)")


class _Ignored:
    """Takes the place of any object that a checkpoint holds beside its tensors, such as a script's arguments."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


def _stand_ins(path: Path) -> list[Any]:
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    return [(type("Ignored", (_Ignored,), {}), name) for name in names]


def read_weights(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist.")
    if path.suffix.lower() == ".safetensors":
        return storage.read_tensors(path)[0]
    try:
        with torch.serialization.safe_globals(_stand_ins(path)):
            stored: Any = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, TypeError, ValueError, struct.error:
        stored = _Ignored()
    if isinstance(stored, _Ignored):
        raise InputError(
            f"{path} is not a whole file of plain weights. It may be cut off, a web page, or a pickled model, which "
            "could run code and is never loaded. Save a model's weights with torch.save(model.state_dict(), path)."
        )
    while isinstance(stored, Mapping) and (key := next((k for k in NESTS if isinstance(stored.get(k), Mapping)), "")):
        stored = stored[key]
    if not isinstance(stored, Mapping) or not stored or not all(isinstance(v, Tensor) for v in stored.values()):
        keys = f" Its keys include {list(stored)[:5]}." if isinstance(stored, Mapping) else ""
        raise InputError(f"{path} holds no state dict.{keys}")
    return dict(stored)


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], path: Path) -> None:
    """Every weight must find its place: one left at random would make the audit meaningless."""
    wanted = model.state_dict().keys()
    while not weights.keys() <= wanted:
        if not (prefix := next((p for p in PREFIXES if all(name.startswith(p) for name in weights)), "")):
            break
        weights = {name.removeprefix(prefix): value for name, value in weights.items()}
    # torchvision's published DenseNets have names from when a layer's could hold a dot.
    weights = {name if name in wanted else OLD_DENSENET.sub(r"\1\2", name): value for name, value in weights.items()}
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"The weights in {path} do not fit the model: {' '.join(str(error).split())[:400]}") from None
