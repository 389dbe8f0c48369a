"""A run on disk. Loading unpickles nothing and imports nothing."""

import json
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from seawall.data.seen import SeenImages
from seawall.models.about import About, label
from seawall.runtime import storage
from seawall.runtime.errors import InputError
from seawall.runtime.manifest import file_hash
from seawall.runtime.outputs import DraftFolder, OutputFolder, draft_folder, draft_of
from seawall.runtime.ranks import ALONE, Ranks
from seawall.runtime.records import Format
from seawall.training import migrations
from seawall.training.checkpoints import CHECKPOINTS, Metrics
from seawall.training.plan import Plan
from seawall.training.validation import Check

RECORD, WEIGHTS, SEEN, METRICS = "run.json", "weights.safetensors", "seen.safetensors", "metrics.jsonl"
FILES = RECORD, WEIGHTS, SEEN, METRICS, CHECKPOINTS.format("*")


@dataclass(frozen=True)
class Run:
    plan: Plan
    seconds: float = 0.0
    kept: Check | None = None  # the validation of the weights that were kept; None until the run is finished
    warnings: tuple[str, ...] = ()
    checksums: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each tensor file; 0.1.0 stored none
    device: str = ""  # that finished the training


RUN = Format(
    "seawall-run",
    Run,
    version=2,
    migrations={1: migrations.run_from_1},
    non_empty=tuple(
        f"plan.{name}"
        for name in (
            "name",
            "architecture",
            "settings",
            "data_digest",
            "inputs.class_names",
            "inputs.mean",
            "inputs.std",
        )
    ),
)


def run_folder(out: storage.PathLike, ranks: Ranks = ALONE) -> AbstractContextManager[DraftFolder]:
    """Lock a run's folder, and refuse one that training could not finish in."""
    return draft_folder(out, "run", record=RECORD, files=FILES, adopt=_unfinished_files, ranks=ranks)


def _unfinished_files(draft: Path) -> dict[str, bool] | None:
    """The files of an unfinished run that has no manifest, each with whether it is scratch."""
    try:
        if RUN.read(draft / RECORD).kept is not None:
            return None
    except InputError:
        return None
    files = {name: False for name in (RECORD, SEEN, METRICS) if (draft / name).is_file()}
    return files | {path.name: True for path in draft.glob(CHECKPOINTS.format("[0-9]"))}


def write_run(folder: OutputFolder, run: Run) -> None:
    folder.write(RECORD, RUN.encode(run))


def read_run(folder: storage.PathLike) -> Run:
    path = Path(folder).expanduser() / RECORD
    if not path.exists() and (draft_of(path.parent) / RECORD).exists():
        raise InputError(f"The run {folder} is unfinished. Repeat its training command to resume it.")
    return RUN.read(path)


def write_weights(folder: OutputFolder, model: nn.Module) -> None:
    with folder.writing(WEIGHTS) as path:
        storage.write_tensors(path, model.state_dict())


def write_seen(folder: OutputFolder, seen: SeenImages) -> None:
    with folder.writing(SEEN) as path:
        seen.write(path)


def checksums(folder: Path) -> dict[str, str]:
    return {name: file_hash(folder / name) for name in (WEIGHTS, SEEN)}


def _require_intact(path: Path, run: Run) -> None:
    if not run.checksums and (run.kept is None or run.plan.task is None):
        return  # an unfinished run has no checksums yet, and 0.1.0 stored none
    if run.checksums.get(path.name) != file_hash(path):
        raise InputError(
            f"{path} is damaged or has been replaced: it does not match the checksum in {RECORD}. "
            "Restore it from a copy, or train the run again."
        )


def read_seen(folder: Path) -> SeenImages:
    seen = SeenImages.read(folder / SEEN)
    _require_intact(folder / SEEN, read_run(folder))
    return seen


def write_metrics(folder: OutputFolder, lines: Metrics) -> None:
    """The whole file each time, so that a resumed run repeats no line."""
    folder.write(METRICS, "".join(json.dumps(line) + "\n" for line in lines))


def _read_metrics(path: Path) -> Metrics:
    try:
        lines = [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []
        for line in lines:
            if not isinstance(line, dict) or not isinstance(line.get("phase"), str) or "step" not in line:
                raise ValueError("a line has no phase or no step")
            if not all(isinstance(value, int | float) for key, value in line.items() if key != "phase"):
                raise ValueError("a value is not a number")
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Delete it; only the report's curves need it.") from None
    return lines


def labelled(model: nn.Module, run: Run, source: str, metrics: Metrics, seen: SeenImages) -> nn.Module:
    """In eval mode, and with what an audit needs to know of the run."""
    inputs = run.plan.inputs
    known = About(
        source, inputs.shape, inputs.class_names, seen=seen, plan=run.plan, metrics=metrics, warnings=run.warnings
    )
    return label(model, known)


def restore(model: nn.Module, folder: storage.PathLike) -> nn.Module:
    """Give a finished run's weights to a model that has its layers."""
    run, place = read_run(folder), Path(folder).expanduser()
    weights = storage.read_tensors(place / WEIGHTS)[0]
    _require_intact(place / WEIGHTS, run)
    try:
        model.load_state_dict(weights)
    except RuntimeError:
        maker = "your code builds" if run.plan.needs else f"{RECORD} describes"
        raise InputError(f"{place / WEIGHTS} does not hold the weights of the model that {maker}.") from None
    return labelled(model, run, str(folder), _read_metrics(place / METRICS), read_seen(place))
