"""`seawall.load`: a model by any of its names."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from seawall.defences import catalogue
from seawall.models.about import label
from seawall.models.foreign import is_transformers_folder, open_foreign
from seawall.nets.normalise import Normalise, PerChannel, normalisation_of
from seawall.runtime import storage
from seawall.runtime.devices import Device, choose_device
from seawall.runtime.errors import InputError
from seawall.runtime.outputs import draft_of
from seawall.runtime.seeds import seeded
from seawall.training import runs
from seawall.training.config import make_recipe, open_network, open_recipe
from seawall.training.networks import NetworkFunction
from seawall.training.plan import Plan
from seawall.training.rebuild import UserCode, rebuild
from seawall.training.recipe import RecipeFunction, Task


def load(
    source: storage.PathLike,
    device: Device = "cpu",
    *,
    weights: storage.PathLike | None = None,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    size: tuple[int, int, int] | None = None,
    backbone: str | nn.Module | None = None,
    recipe: str | RecipeFunction | None = None,
    network: str | NetworkFunction | None = None,
) -> nn.Module:
    """A model in eval mode: (batch, channels, height, width) pixels in [0, 1] to class scores.

    Args:
        source: A run's folder, "file.py:function", "torchvision:NAME", "timm:NAME", "hf:NAME", a
            Hugging Face model's folder, an ONNX file or a torch.export file.
        device: Where to put the model.
        weights: A state dict or a safetensors file, for a model that is not a run.
        mean: The mean that such a model subtracts from its pixels, in place of its own configuration's.
        std: The standard deviation that it divides by.
        size: The (channels, height, width) of its images, in place of its own configuration's.
        backbone: For a run that was built on your own model: that model again, or its "file.py:function".
        recipe: For a run whose model your own recipe builds: that function again, or its name as `train` took it.
        network: For a run that was trained with your own `network` setting: that function again, or its name.
    """
    chosen, folder = choose_device(device), Path(source).expanduser()
    if (folder.is_dir() or (folder.name and draft_of(folder).is_dir())) and not is_transformers_folder(str(source)):
        if any(option is not None for option in (weights, mean, std, size)):
            raise InputError(f"{source} is a run, which has its own weights, normalisation and image size.")
        return _load_run(source, {"recipe": recipe, "network": network, "backbone": backbone}).to(chosen)
    if recipe is not None or network is not None:
        raise InputError(f"recipe and network are for a run that was trained with your own, and {source} is no run.")
    if (mean is None) != (std is None):
        raise InputError("Give mean and std together.")
    with seeded(0):
        opened = open_foreign(str(source), None if weights is None else Path(weights).expanduser(), chosen)
    given = {"weights": weights and str(weights), "mean": _listed(mean), "std": _listed(std)}
    model, known = opened.model, replace(opened.known, shape=size or opened.known.shape, opened_with=given)
    if known.shape != opened.known.shape:
        known = replace(known, framing=None)
    if mean is None:
        mean, std = opened.mean, opened.std
    if mean is not None and std is not None:
        model = nn.Sequential(Normalise(mean, std), model)
    return label(model.to(chosen), known)


def _load_run(folder: storage.PathLike, given: dict[str, Any]) -> nn.Module:
    """Only the code in `given` is ever imported."""
    plan, registry = runs.read_run(folder).plan, catalogue.registry()
    if missing := [part for part in plan.needs if given.get(part) is None]:
        raise InputError(
            f"The run {folder} was built on your own code, which seawall never runs unless you name it. Give the same "
            f"{' and '.join(missing)} again: {' '.join(f'--{part} file.py:function' for part in missing)}, "
            f"or {' and '.join(f'{part}=' for part in missing)} in Python."
        )
    code = UserCode(
        recipe=make_recipe(open_recipe(given["recipe"], registry), plan.task or Task(), registry)
        if "recipe" in plan.needs
        else None,
        network=open_network(given["network"]) if "network" in plan.needs else None,
        backbone=_bare_backbone(given["backbone"], plan) if "backbone" in plan.needs else None,
    )
    return runs.restore(rebuild(plan, registry, code), folder)


def _bare_backbone(backbone: str | nn.Module, plan: Plan) -> nn.Module:
    """A run that has stored its backbone's normalisation wants the network without it."""
    if isinstance(backbone, nn.Module):
        return backbone
    whole = load(backbone)
    return list(whole.children())[1] if plan.backbone and plan.backbone.mean and normalisation_of(whole) else whole


def _listed(values: PerChannel | None) -> list[float] | None:
    return None if values is None else torch.as_tensor(values, dtype=torch.float64).flatten().tolist()
