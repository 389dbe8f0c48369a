"""A run on disk: `run.json` and `weights.safetensors`. Loading unpickles nothing and imports nothing."""

from dataclasses import dataclass
from pathlib import Path

import cattrs
import torch
from torch import nn

from seawall.core import storage
from seawall.core.errors import InputError
from seawall.core.runtime import seeded
from seawall.models.about import About, label
from seawall.training.architecture import Inputs, build
from seawall.training.recipe import Recipe
from seawall.training.validation import Check

RECORD, WEIGHTS, CHECKPOINT = "run.json", "weights.safetensors", "checkpoint.safetensors"


@dataclass(frozen=True)
class Plan:
    """Two runs with equal plans are the same run."""

    name: str
    recipe: Recipe
    inputs: Inputs
    code: tuple[str, ...]  # one string of 0 and 1 for each class; empty without ECOC
    data_digest: str
    seed: int

    def build(self) -> nn.Module:
        code = torch.tensor([[int(bit) for bit in word] for word in self.code]) if self.code else None
        with seeded(self.seed):
            return build(self.recipe.architecture, self.inputs, code)


@dataclass(frozen=True)
class Run:
    plan: Plan
    seconds: float = 0.0
    history: tuple[Check, ...] = ()
    warnings: tuple[str, ...] = ()


def write_run(folder: Path, run: Run) -> None:
    storage.write_atomically(folder / RECORD, storage.encode("seawall-run", cattrs.unstructure(run)))


def read_run(folder: storage.PathLike) -> Run:
    path = Path(folder).expanduser() / RECORD
    if not path.exists() and (storage.draft_of(path.parent) / RECORD).exists():
        raise InputError(f"The run {folder} is unfinished. Repeat its training command to resume it.")
    fields = storage.read_record("seawall-run", path)
    try:
        return cattrs.structure(fields, Run)
    except cattrs.BaseValidationError as error:
        raise InputError(f"{path} is damaged: {'; '.join(cattrs.transform_error(error))}") from None


def finish(model: nn.Module, plan: Plan, folder: storage.PathLike | None) -> nn.Module:
    """Ready for use, and labelled with what an audit needs to read image files for it."""
    source = plan.name if folder is None else str(folder)
    return label(model, About(source, plan.inputs.shape, plan.inputs.class_names, trained_on=plan.data_digest))


def load(folder: storage.PathLike) -> nn.Module:
    plan, path = read_run(folder).plan, Path(folder).expanduser() / WEIGHTS
    model = plan.build()
    try:
        model.load_state_dict(storage.read_tensors(path)[0])
    except RuntimeError:
        raise InputError(f"{path} does not hold the weights of the model that {RECORD} describes.") from None
    return finish(model, plan, folder)
