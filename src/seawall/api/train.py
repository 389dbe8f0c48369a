"""`seawall.train`: from a recipe and some data to a trained model."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from seawall.api.load import load
from seawall.data.decoding import Shape
from seawall.data.named import NAMED
from seawall.data.sources import Data, load_training
from seawall.defences import catalogue
from seawall.models.about import about
from seawall.runtime import storage
from seawall.runtime.devices import Device, choose_device
from seawall.runtime.errors import InputError, require_whole
from seawall.runtime.ranks import together
from seawall.threats.catalogue import Eps
from seawall.training.backbones import open_backbone
from seawall.training.config import configure, open_recipe
from seawall.training.recipe import RecipeFunction
from seawall.training.runner import TrainingRun
from seawall.training.runs import run_folder


def train(
    recipe: str | RecipeFunction,
    data: Data,
    out: storage.PathLike | None = None,
    *,
    epochs: float | None = None,
    eps: Eps | None = None,
    backbone: storage.PathLike | nn.Module | None = None,
    paper: bool = False,
    settings: Mapping[str, Any] | None = None,
    size: Shape | None = None,
    enlarge: bool = True,
    seed: int = 0,
    device: Device = None,
    tensorboard: storage.PathLike | None = None,
    distributed: bool | None = None,
    progress: bool = True,
) -> nn.Module:
    """Train a model, and return it on the CPU in eval mode, as `load` would.

    Args:
        recipe: A name that `seawall recipes` lists, or your own function from a `pieces.Task` to a `pieces.Recipe`,
            which may be named as "file.py:function" or "package.module:function".
        data: A pair (images, labels), a Dataset, a DataLoader, a path or a data set's name.
        out: The run's folder. The same call again resumes an unfinished run, or loads a finished one.
        epochs: The length of training, which may be a fraction. By default, the recipe's.
        eps: The radius of adversarial training in pixel units, such as 0.03 or "8/255". A named set has a usual one.
        backbone: A trained model to start from, or any name that `load` takes. It is copied, and never changed.
        paper: Use the published settings, and not the best that we know.
        settings: Values in place of the recipe's own; `seawall recipes RECIPE` lists them. One that would have no
            effect is refused. `network` also takes your own function `(shape, outputs)`, or its name as for `recipe`.
        size: The (channels, height, width) to read image files at. By default, the backbone's or their usual one.
        enlarge: Enlarge small images inside the model, to suit a backbone from torchvision or timm.
        seed: The seed of every random choice.
        device: Where to train. By default, on a GPU where there is one.
        tensorboard: Also write the metrics to this folder, for TensorBoard.
        distributed: Share the work among the ranks. By default, under torchrun, unless you made the process group.
        progress: Show the progress on standard error.
    """
    registry = catalogue.registry()
    source = open_recipe(recipe, registry)
    require_whole(seed=seed)
    chosen = choose_device(device)
    options = {key: value for key, value in {"epochs": epochs, "eps": eps}.items() if value is not None}
    with torch.inference_mode(False), together(distributed) as ranks, ExitStack() as stack:
        folder = None if out is None else stack.enter_context(run_folder(out, ranks))
        start = backbone if backbone is None or isinstance(backbone, nn.Module) else load(backbone)
        splits = load_training(data, size or about(start).shape)
        if size and splits[0].shape != size:
            raise InputError(f"Only image files are resized. These images have the shape {splits[0].shape}.")
        config = configure(
            source,
            splits[0],
            registry,
            data_name=data if isinstance(data, str) and data in NAMED else "",
            paper=paper,
            settings={**(settings or {}), **options},
            seed=int(seed),
            backbone=None if start is None else open_backbone(start, splits[0].shape, registry, enlarge=enlarge),
            ranks=ranks,
        )
        name = config.plan.name if out is None else str(Path(out).expanduser())
        run = TrainingRun(config, splits, folder=folder, source=name, progress=progress, ranks=ranks)
        return run.run(chosen, None if tensorboard is None else Path(tensorboard).expanduser())
