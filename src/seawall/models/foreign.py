"""Models from outside seawall: `file.py:function`, a library's by its name, an ONNX file or a torch.export file."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export.passes import move_to_device_pass

from seawall.data.classes import IMAGENET_CLASSES
from seawall.models.about import About
from seawall.models.libraries import Foreign, is_library, library_model
from seawall.models.onnx_model import open_onnx
from seawall.models.weights import load_weights, read_weights
from seawall.runtime.errors import InputError
from seawall.runtime.user_code import import_function

FORMS = "a run's folder, file.py:function, torchvision:NAME, timm:NAME, hf:NAME, an .onnx file or a .pt2 file"
CLASSES_FILE = "classes.json"


def runs_code(source: str) -> bool:
    return ".py:" in source or source.lower().endswith(".pt2")


def is_transformers_folder(source: str) -> bool:
    return (Path(source).expanduser() / "config.json").is_file()


def open_foreign(source: str, weights: Path | None, device: torch.device) -> Foreign:
    """A library's network gets its published weights, unless a file gives others."""
    state = read_weights(weights) if weights else None
    place, _, name = source.rpartition(":")
    if source.lower().endswith(".pt2"):
        opened = _exported(Path(source).expanduser(), device)
    elif source.lower().endswith(".onnx") and not is_library(source):
        if weights:
            raise InputError(f"{source} has its own weights. Leave out the weights file.")
        opened = open_onnx(Path(source).expanduser())
    elif is_transformers_folder(source):
        opened = library_model(f"hf:{source}", _classes_in(state) if state else None)
    elif place.endswith(".py"):
        opened = Foreign(call_builder(Path(place).expanduser(), name), About())
    elif is_library(source) or (place.isalpha() and len(place) > 1):
        opened = library_model(source, _classes_in(state) if state else None)
    elif source.endswith(".py"):
        raise InputError(f"Name the function that builds the model, as in {source}:build.")
    elif Path(source).expanduser().is_file():
        raise InputError(f"{source} is not a model. Name the model as {FORMS}, and give a weights file as --weights.")
    else:
        raise InputError(f"There is no model at {source}. Give {FORMS}.")
    if weights and state:
        load_weights(opened.model, state, weights)
    return replace(opened, known=replace(opened.known, source=source))


def _classes_in(weights: dict[str, Tensor]) -> int:
    heads = [v for k, v in weights.items() if k.endswith("weight") and {"fc", "classifier", "head"} & {*k.split(".")}]
    matrices = [value for value in heads if value.ndim > 1] or [v for v in weights.values() if v.ndim > 1]
    return len(matrices[-1]) if matrices else IMAGENET_CLASSES


def call_builder(path: Path, name: str) -> nn.Module:
    builder = import_function(f"{path}:{name}")
    try:
        model = builder if isinstance(builder, nn.Module) else builder()
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{path}:{name} failed with {type(error).__name__}: {error}") from error
    if not callable(model):
        raise InputError(f"{path}:{name} must return a model, not {type(model).__name__}.")
    return model if isinstance(model, nn.Module) else _Function(model)


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, pixels: Tensor) -> Any:
        return self.function(pixels)


def _exported(path: Path, device: torch.device) -> Foreign:
    names = {CLASSES_FILE: ""}
    try:
        with path.open("rb") as file:
            program = torch.export.load(file, extra_files=names)
    except Exception as error:  # it raises many kinds, for a file that is not what it expects
        raise InputError(f"{path} is not a whole torch.export file: {error}") from None
    batch, *shape = program.example_inputs[0][0].shape if program.example_inputs else (0,)
    if batch and not program.range_constraints:
        raise InputError(f"{path} takes batches of {batch} alone. Export it with a dynamic first dimension.")
    known = About(shape=tuple(shape) or None, class_names=tuple(json.loads(names[CLASSES_FILE] or "[]")))
    # Moving a module moves neither its constants, nor the devices that its graph names.
    if device.type != "cpu" and (program.constants or any("device" in node.kwargs for node in program.graph.nodes)):
        program = move_to_device_pass(program, device)
    return Foreign(program.module(), known)
