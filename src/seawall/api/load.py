"""`seawall.load`: a model by any of its names."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from seawall.models.about import label
from seawall.models.foreign import open_foreign
from seawall.nets.normalise import Normalise, PerChannel, normalisation_of
from seawall.runtime import storage
from seawall.runtime.devices import Device, choose_device
from seawall.runtime.errors import InputError
from seawall.runtime.seeds import seeded
from seawall.training import runs


def load(
    source: storage.PathLike,
    device: Device = "cpu",
    *,
    weights: storage.PathLike | None = None,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    size: tuple[int, int, int] | None = None,
    backbone: str | nn.Module | None = None,
) -> nn.Module:
    """A model in eval mode: (batch, channels, height, width) pixels in [0, 1] to class scores.

    `source` is a run's folder, "file.py:function", "torchvision:NAME", "timm:NAME" or a torch.export file. The other
    options are for models that are not runs: `mean`, `std` and `size` replace those of the model's own configuration.
    A run that was built on the user's own code needs that `backbone` again.
    """
    chosen, folder = choose_device(device), Path(source).expanduser()
    if folder.is_dir() or (folder.name and storage.draft_of(folder).is_dir()):
        if any(option is not None for option in (weights, mean, std, size)):
            raise InputError(f"{source} is a run, which has its own weights, normalisation and image size.")
        if isinstance(backbone, str):
            record, whole = runs.read_run(source).plan.backbone, load(backbone)
            # A run that has stored its backbone's normalisation wants the bare network.
            backbone = whole[1] if record and record.mean and normalisation_of(whole) else whole  # type: ignore[index]
        return runs.load(source, backbone).to(chosen)
    if (mean is None) != (std is None):
        raise InputError("Give mean and std together.")
    with seeded(0):
        opened = open_foreign(str(source), None if weights is None else Path(weights).expanduser())
    given = {"weights": weights and str(weights), "mean": _listed(mean), "std": _listed(std)}
    model, known = opened.model, replace(opened.known, shape=size or opened.known.shape, opened_with=given)
    if mean is None:
        mean, std = opened.mean, opened.std
    if mean is not None and std is not None:
        model = nn.Sequential(Normalise(mean, std), model)
    return label(model.to(chosen), known)


def _listed(values: PerChannel | None) -> list[float] | None:
    return None if values is None else torch.as_tensor(values, dtype=torch.float64).flatten().tolist()
