"""A run on disk. Loading unpickles nothing and imports nothing."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cattrs
from torch import nn

from seawall.data.seen import SeenImages
from seawall.models.about import About, label
from seawall.runtime import storage
from seawall.runtime.errors import InputError
from seawall.runtime.seeds import seeded
from seawall.training.plan import Plan
from seawall.training.validation import Check

RECORD, WEIGHTS, SEEN, METRICS = "run.json", "weights.safetensors", "seen.safetensors", "metrics.jsonl"


@dataclass(frozen=True)
class Run:
    plan: Plan
    seconds: float = 0.0
    kept: Check | None = None  # the validation of the weights that were kept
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


def read_seen(folder: Path) -> SeenImages:
    return SeenImages.read(folder / SEEN)


def write_metrics(folder: Path, lines: list[dict[str, Any]]) -> None:
    """The whole file each time, so that a resumed run repeats no line."""
    storage.write_atomically(folder / METRICS, "".join(json.dumps(line) + "\n" for line in lines))


def _read_metrics(path: Path) -> list[dict[str, Any]]:
    try:
        return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Delete it; only the report's curves need it.") from None


def finish(
    model: nn.Module, run: Run, folder: storage.PathLike | None, metrics: list[dict[str, Any]], seen: SeenImages
) -> nn.Module:
    """Ready for use, and labelled with what an audit needs to read image files for it."""
    plan = run.plan
    source, inputs = plan.name if folder is None else str(folder), plan.inputs
    known = About(
        source, inputs.shape, inputs.class_names, seen=seen, plan=plan, metrics=metrics, warnings=run.warnings
    )
    return label(model, known)


def load(folder: storage.PathLike, code: nn.Module | None = None) -> nn.Module:
    """`code` is the user's own backbone, for a run that was built on one."""
    run, place = read_run(folder), Path(folder).expanduser()
    plan = run.plan
    if plan.backbone and plan.backbone.needs_code and code is None:
        raise InputError(
            f"The run {folder} was built on your own code, which seawall never runs unless you name it. "
            "Give the same backbone again: --backbone file.py:function, or backbone= in Python."
        )
    with seeded(0):
        model = plan.build(plan.backbone.rebuild(code) if plan.backbone else None)
    try:
        model.load_state_dict(storage.read_tensors(place / WEIGHTS)[0])
    except RuntimeError:
        raise InputError(f"{place / WEIGHTS} does not hold the weights of the model that {RECORD} describes.") from None
    return finish(model, run, folder, _read_metrics(place / METRICS), read_seen(place))
