"""Options that several commands share, and their parsing."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from seawall.runtime.errors import InputError

if TYPE_CHECKING:
    from torch import nn

Model = Annotated[
    str,
    Argument(help="A run's folder, file.py:function, torchvision:NAME, timm:NAME, hf:NAME, or an .onnx or .pt2 file."),
]
Data = Annotated[
    str, Option(help="fashion-mnist, mnist, cifar10, cifar100, sample, or your own folder, CSV, .npz or Parquet.")
]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1. By default, a GPU where there is one.")]
Devices = Annotated[int, Option(min=1, help="Share the work among this many GPUs, or processes on a CPU.")]
Seed = Annotated[int, Option(help="The seed of every random choice.")]
Weights = Annotated[Path | None, Option(help="A state dict or a safetensors file for the model.")]
Mean = Annotated[str | None, Option(help="The mean that the model subtracts, such as 0.485,0.456,0.406.")]
Std = Annotated[str | None, Option(help="The standard deviation that the model divides by.")]
Size = Annotated[str | None, Option(help="The size to read images at: 224, 96x128, or 1x28x28 for grey.")]
Code = Annotated[str | None, Option("--backbone", help="For a run that was built on file.py:function: that name.")]
OwnRecipe = Annotated[str | None, Option("--recipe", help="For a run whose model your own recipe builds: its name.")]
OwnNetwork = Annotated[str | None, Option("--network", help="For a run that has your own network: its name.")]
Scores = Annotated[str | None, Option(help="logits or probabilities, for a single output that could be either.")]
Output = Annotated[str | None, Option(help="The scores' position or name, where the model returns several tensors.")]


def numbers(name: str, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.strip("()[] ").replace(",", " ").split()]
    except ValueError:
        raise InputError(f"--{name} takes numbers separated by commas, not {text!r}.") from None


def shape(text: str | None) -> tuple[int, int, int] | None:
    if text is None:
        return None
    if not re.fullmatch(r"([13]x(?=.*x))?[1-9]\d*(x[1-9]\d*)?", text.lower()):
        raise InputError(
            f"--size takes SIDE, HEIGHTxWIDTH, or CHANNELSxHEIGHTxWIDTH with 1 or 3 channels, not {text!r}."
        )
    sides = [int(side) for side in text.lower().split("x")]
    return (sides[0] if len(sides) == 3 else 3), sides[-min(2, len(sides))], sides[-1]


def classes(texts: list[str], known: Sequence[str] = ()) -> list[str]:
    """Commas part the classes, unless the whole text is one class's name."""
    return [part.strip() for text in texts for part in ([text] if text in known else text.split(","))]


def targets(texts: list[str], known: Sequence[str] = ()) -> Any:
    """As `audit` takes them. The key None stands for every label."""
    by_label: dict[str | None, list[str]] = {}
    for text in texts:
        label, equals, aimed = ("", "", text) if text in known else text.rpartition("=")
        by_label.setdefault(label.strip() if equals else None, []).extend(classes([aimed], known))
    return by_label or None


def settings(pairs: list[str] | None) -> dict[str, str]:
    if malformed := [pair for pair in pairs or () if "=" not in pair]:
        raise InputError(f"--set takes key=value, not {malformed[0]!r}.")
    return {key.strip().replace("-", "_"): value for key, _, value in (pair.partition("=") for pair in pairs or ())}


@dataclass(frozen=True)
class NamedModel:
    """A model as the command line names it."""

    source: str
    weights: Path | None = None
    mean: str | None = None
    std: str | None = None
    size: str | None = None
    backbone: str | None = None
    recipe: str | None = None
    network: str | None = None

    def open(self, device: str | None) -> nn.Module:
        from seawall.api.load import load

        mean, std = numbers("mean", self.mean), numbers("std", self.std)
        return load(
            self.source,
            device,
            weights=self.weights,
            mean=mean,
            std=std,
            size=shape(self.size),
            backbone=self.backbone,
            recipe=self.recipe,
            network=self.network,
        )


def run_on(devices: int, job: Callable[[], object]) -> bool:
    """Returns whether this process is the one to print the outcome."""
    from seawall.runtime.progress import is_first_rank
    from seawall.runtime.ranks import launch

    if devices > 1 and "LOCAL_RANK" in os.environ:
        raise InputError("torchrun has already started the ranks. Leave out --devices.")
    if devices > 1:
        launch(job, devices)
    else:
        job()
    return is_first_rank()
