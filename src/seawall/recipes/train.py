"""From a recipe's name and some data to a trained model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from seawall.core import storage
from seawall.core.errors import InputError, look_up
from seawall.core.progress import tell
from seawall.core.runtime import Device, choose_device
from seawall.core.threat import Eps, parse_eps
from seawall.data.images import ImageSet
from seawall.data.named import NAMED
from seawall.data.sources import Data, load_training
from seawall.recipes.catalogue import RECIPES, Task
from seawall.training import runs
from seawall.training.architecture import Inputs, choose_code
from seawall.training.loop import Trainer
from seawall.training.runs import Plan, Run
from seawall.training.validation import diagnose


def train(
    recipe: str,
    data: Data,
    out: storage.PathLike | None = None,
    *,
    epochs: float | None = None,
    eps: Eps | None = None,
    paper: bool = False,
    settings: Mapping[str, Any] | None = None,
    seed: int = 0,
    device: Device = None,
    progress: bool = True,
) -> nn.Module:
    """Train a model, and return it on the CPU in eval mode, as `load` would.

    With `out`, the run is saved there. The same call again resumes an unfinished run, or loads a finished one.
    """
    look_up("recipe", recipe, RECIPES)
    chosen = choose_device(device)
    images, validation = load_training(data)
    given = {key: value for key, value in {"epochs": epochs, "eps": eps}.items() if value is not None}
    name = data if isinstance(data, str) and data in NAMED else ""
    plan = make_plan(recipe, name, images, paper, {**(settings or {}), **given}, seed)
    return carry_out(plan, images, validation, None if out is None else Path(out).expanduser(), chosen, progress)


def make_plan(name: str, data: str, images: ImageSet, paper: bool, settings: Mapping[str, Any], seed: int) -> Plan:
    eps = parse_eps(settings["eps"]) if "eps" in settings else None
    if eps is None and str(settings.get("norm", "linf")).lower() != "linf":
        raise InputError("The default eps is an Linf bound. Give an eps with any other norm.")
    task = Task(data, images.shape[0] > 1, len(images.names), len(images), paper, eps)
    recipe = RECIPES[name](task).changed(settings)
    std, mean = torch.std_mean(images.sample(1000, seed=0).batch()[0].double(), dim=(0, 2, 3))
    # Rounded, so that the plan is the same on every machine.
    mean_and_std = (tuple(round(value, 3) for value in values.tolist()) for values in (mean, std.clamp_min(0.01)))
    inputs = Inputs(images.shape, images.names, *mean_and_std)
    code = choose_code(recipe.architecture, task.classes, seed)
    words = () if code is None else tuple("".join(map(str, row)) for row in (code > 0).int().tolist())
    return Plan(name, recipe, inputs, words, images.digest(), seed)


def carry_out(
    plan: Plan, images: ImageSet, validation: ImageSet, out: Path | None, device: torch.device, progress: bool
) -> nn.Module:
    if out and _holds(out, plan):
        if progress:
            tell(f"{out} already holds this run.")
        return runs.load(out)
    model = plan.build().to(device)
    draft = storage.draft_of(out) if out else None
    if draft and not _holds(draft, plan):
        runs.write_run(draft, Run(plan))

    trainer = Trainer(model, plan.recipe.phase(), images, plan.seed)
    position = trainer.fit(validation, draft and draft / runs.CHECKPOINT, f"Training {plan.name}" if progress else None)
    run = Run(plan, position.seconds, tuple(position.history), tuple(diagnose(position.history)))
    for warning in run.warnings:
        tell(f"Warning: {warning}")
    if out and draft:
        storage.write_tensors(draft / runs.WEIGHTS, model.state_dict())
        runs.write_run(draft, run)
        storage.publish(out)
        (out / runs.CHECKPOINT).unlink(missing_ok=True)
    return runs.finish(model.cpu(), plan, out)


def _holds(folder: Path, plan: Plan) -> bool:
    """Whether the folder has this very run. It is refused if it has anything else."""
    if not (folder / runs.RECORD).exists():
        storage.require_vacant(folder)
        return False
    stored = runs.read_run(folder).plan
    if stored == plan:
        return True
    before, now = (
        {"recipe": p.name, "data": p.data_digest, "seed": p.seed, **p.recipe.settings()} for p in (stored, plan)
    )
    changes = ", ".join(key for key in now if before[key] != now[key]) or "code or classes"
    raise InputError(f"{folder} holds another run (it differs in: {changes}). Choose another folder, or remove it.")
