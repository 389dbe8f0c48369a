"""A user's weights file. Reading one never runs code from it."""

import pickle
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from seawall.runtime import storage
from seawall.runtime.errors import InputError

NESTS = "state_dict", "model_state_dict", "model", "net"
# Left by DataParallel, torch.compile and Lightning.
PREFIXES = "module.", "_orig_mod.", "model."


def read_weights(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist.")
    if path.suffix.lower() == ".safetensors":
        return storage.read_tensors(path)[0]
    try:
        stored: Any = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, ValueError, struct.error:
        raise InputError(
            f"{path} is not a whole file of plain weights. It may be cut off, a web page, or a pickled model, which "
            "could run code and is never loaded. Save a model's weights with torch.save(model.state_dict(), path)."
        ) from None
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
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"The weights in {path} do not fit the model: {' '.join(str(error).split())[:400]}") from None
