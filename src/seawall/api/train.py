"""From a recipe's name and some data to a trained model."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from seawall.api.backbones import Given, open_backbone
from seawall.api.catalogue import RECIPES, Task, for_backbone, for_few_images
from seawall.api.load import load
from seawall.data.decoding import Shape
from seawall.data.images import ImageSet
from seawall.data.named import NAMED
from seawall.data.seen import SeenImages
from seawall.data.sources import Data, load_training
from seawall.models.about import about
from seawall.runtime import storage
from seawall.runtime.devices import Device, choose_device
from seawall.runtime.errors import InputError, look_up, require_whole
from seawall.runtime.progress import tell
from seawall.runtime.ranks import ALONE, Ranks, together
from seawall.threats.catalogue import Eps, parse_eps
from seawall.training import runs
from seawall.training.architecture import Inputs, choose_code
from seawall.training.course import Course, holds
from seawall.training.plan import Plan


def train(
    recipe: str,
    data: Data,
    out: storage.PathLike | None = None,
    *,
    epochs: float | None = None,
    eps: Eps | None = None,
    backbone: storage.PathLike | nn.Module | None = None,
    paper: bool = False,
    settings: Mapping[str, Any] | None = None,
    size: Shape | None = None,
    seed: int = 0,
    device: Device = None,
    tensorboard: storage.PathLike | None = None,
    distributed: bool | None = None,
    progress: bool = True,
) -> nn.Module:
    """Train a model, and return it on the CPU in eval mode, as `load` would.

    Args:
        out: The run's folder. The same call again resumes an unfinished run, or loads a finished one.
        backbone: A trained model to start from, or any name that `load` takes. It is copied, and never changed.
        settings: Values in place of the recipe's own; `seawall recipes RECIPE` lists them.
        size: The (channels, height, width) to read image files at. By default, the backbone's or their usual one.
        distributed: Share the work among the ranks. By default, under torchrun, unless you made the process group.
    """
    look_up("recipe", recipe, RECIPES)
    require_whole(seed=seed)
    chosen, folder = choose_device(device), None if out is None else Path(out).expanduser()
    if folder and not (folder / runs.RECORD).exists():
        storage.require_publishable(folder)
    start = backbone if backbone is None or isinstance(backbone, nn.Module) else load(backbone)
    with torch.inference_mode(False), together(distributed) as ranks:
        splits = load_training(data, size or about(start).shape)
        if size and splits[0].shape != size:
            raise InputError(f"Only image files are resized. These images have the shape {splits[0].shape}.")
        given = None if start is None else open_backbone(start, splits[0].shape)
        options = {key: value for key, value in {"epochs": epochs, "eps": eps}.items() if value is not None}
        name = data if isinstance(data, str) and data in NAMED else ""
        changes = {**(settings or {}), **options}
        plan = ranks.decide(lambda: make_plan(recipe, name, splits[0], paper, changes, int(seed), given))
        board = None if tensorboard is None else Path(tensorboard).expanduser()
        return carry_out(plan, splits, folder, chosen, progress, given, board, ranks)


def make_plan(
    name: str,
    data: str,
    images: ImageSet,
    paper: bool,
    settings: Mapping[str, Any],
    seed: int,
    given: Given | None = None,
) -> Plan:
    eps = parse_eps(settings["eps"]) if "eps" in settings else None
    if eps is None and str(settings.get("norm", "linf")).lower() != "linf":
        raise InputError("The default eps is an Linf bound. Give an eps with any other norm.")
    task = Task(data, images.shape[0] > 1, len(images.names), len(images), paper, eps)
    recipe = RECIPES[name](task)
    if given and recipe.head and eps:
        raise InputError("A head learns from clean images, so with a backbone it takes no eps. Give a robust backbone.")
    if not paper:
        recipe = for_few_images(for_backbone(recipe) if given else recipe, len(images))
    recipe = recipe.changed(settings)
    std, mean = torch.std_mean(images.sample(200, seed=0).batch()[0].double(), dim=(0, 2, 3))
    # Rounded, so that the plan is the same on every machine.
    mean_and_std = (tuple(round(value, 3) for value in values.tolist()) for values in (mean, std.clamp_min(0.01)))
    inputs = Inputs(images.shape, images.names, *mean_and_std)
    code = choose_code(recipe.architecture, task.classes, seed)
    words = () if code is None else tuple("".join(map(str, row)) for row in (code > 0).int().tolist())
    plan = Plan(name, recipe, inputs, words, images.digest(), seed)
    return replace(plan, backbone=given.record) if given else plan


def carry_out(
    plan: Plan,
    splits: tuple[ImageSet, ImageSet],
    out: Path | None,
    device: torch.device,
    progress: bool,
    given: Given | None = None,
    tensorboard: Path | None = None,
    ranks: Ranks = ALONE,
) -> nn.Module:
    start = given.model if given else None
    seen = SeenImages.of(splits).including(about(start).seen)
    if out and ranks.decide(lambda: holds(out, plan, seen)):
        if progress:
            tell(f"{out} already holds this run.")
        return runs.load(out, given.code if given else None)
    return Course(plan, splits, out, progress, ranks).run(plan.build(start), device, seen, tensorboard)
