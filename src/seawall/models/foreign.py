"""Models from outside seawall: `file.py:function`, `torchvision:NAME`, `timm:NAME`, or a torch.export file."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from seawall.models.about import About
from seawall.models.weights import load_weights, read_weights
from seawall.nets.normalise import PerChannel
from seawall.runtime.errors import InputError, import_extra, look_up, unknown
from seawall.runtime.user_code import import_function

FORMS = "a run's folder, file.py:function, torchvision:NAME, timm:NAME or a .pt2 file from torch.export"
IMAGENET_CLASSES = 1000
CLASSES_FILE = "classes.json"


@dataclass(frozen=True)
class Foreign:
    """A model, and what its own configuration says of its input."""

    model: nn.Module
    known: About
    mean: PerChannel | None = None
    std: PerChannel | None = None


def runs_code(source: str) -> bool:
    return ".py:" in source or source.lower().endswith(".pt2")


def is_library(source: str) -> bool:
    return ":" in source and source.partition(":")[0] in LIBRARIES


def library_model(source: str, classes: int | None) -> Foreign:
    """With `classes`, a new network; without, the published one."""
    library, _, name = source.partition(":")
    return look_up("library", library, LIBRARIES)(name, classes)


def open_foreign(source: str, weights: Path | None = None) -> Foreign:
    """A library's network gets its published weights, unless a file gives others."""
    state = read_weights(weights) if weights else None
    place, _, name = source.rpartition(":")
    if source.lower().endswith(".pt2"):
        opened = _exported(Path(source).expanduser())
    elif place.endswith(".py"):
        opened = Foreign(call_builder(Path(place).expanduser(), name), About())
    elif place.isalpha() and len(place) > 1:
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


def _exported(path: Path) -> Foreign:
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
    return Foreign(program.module(), known)


def _download_failed(source: str, error: Exception) -> InputError:
    return InputError(f"Could not get the published weights of {source} ({error}). Give a weights file instead.")


def torchvision_model(name: str, classes: int | None) -> Foreign:
    from torchvision import models

    look_up("torchvision network", name, dict.fromkeys(models.list_models(models)))
    published = models.get_model_weights(name).DEFAULT
    settings = published.transforms()
    known = About()
    if classes in (None, IMAGENET_CLASSES):
        known = About(
            shape=(3, settings.crop_size[0], settings.crop_size[-1]), class_names=tuple(published.meta["categories"])
        )
    try:
        options = {"num_classes": classes} if classes else {"weights": published}
        if classes and name in ("inception_v3", "googlenet"):
            # Their published weights, and any that are tuned from those, expect this second normalisation.
            options |= {"transform_input": True, "init_weights": True}
        model = models.get_model(name, **options)
    except OSError as error:
        raise _download_failed(f"torchvision:{name}", error) from None
    return Foreign(model, known, settings.mean, settings.std)


def timm_model(name: str, classes: int | None) -> Foreign:
    timm = import_extra("timm")
    name = name.removeprefix("timm/")
    if not timm.is_model(name):
        raise unknown("timm network", name, timm.list_models())
    try:
        model = timm.create_model(name, pretrained=not classes, num_classes=classes)
    except Exception as error:  # the hub's client has error types of its own
        raise _download_failed(f"timm:{name}", error) from None
    settings, known = model.pretrained_cfg, About()
    if model.num_classes == settings["num_classes"]:
        known = About(shape=settings["input_size"])
        if subset := timm.data.infer_imagenet_subset(model):
            info = timm.data.ImageNetInfo(subset)
            names = tuple(description.split(",")[0] for description in info.label_descriptions())
            known = replace(known, class_names=names, aliases=tuple(info.label_names()))
    return Foreign(model, known, settings["mean"], settings["std"])


LIBRARIES: dict[str, Callable[[str, int | None], Foreign]] = {"torchvision": torchvision_model, "timm": timm_model}
