"""The state of an unfinished phase, on disk."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from seawall.runtime import storage
from seawall.runtime.errors import InputError
from seawall.runtime.outputs import OutputFolder
from seawall.runtime.records import Format
from seawall.training import migrations
from seawall.training.validation import Check

Metrics = list[dict[str, Any]]

CHECKPOINTS = "checkpoint-{}.safetensors"


@dataclass
class Position:
    """How far a phase has come."""

    last_losses: list[float]
    step: int = 0
    seconds: float = 0.0
    history: list[Check] = field(default_factory=list)
    metrics: Metrics = field(default_factory=list)
    unlogged: list[float] = field(default_factory=list)

    @property
    def loss(self) -> float:
        return sum(self.last_losses) / len(self.last_losses)


@dataclass(frozen=True)
class Checkpoint:
    position: Position
    model: dict[str, Tensor]
    best: dict[str, Tensor]  # the most robust weights so far
    optimisers: dict[int, dict[str, Tensor]]  # for each learner


@dataclass(frozen=True)
class _Note:
    position: Position
    checksum: str | None  # of the tensors; None in a checkpoint of seawall 0.1.0


NOTE = Format(
    "seawall-checkpoint",
    _Note,
    version=2,
    migrations={1: migrations.checkpoint_from_1},
    non_empty=("position.last_losses",),
)


def _checksum(tensors: dict[str, Tensor]) -> str:
    return storage.digest(tensors[name] for name in sorted(tensors))


@dataclass(frozen=True)
class CheckpointFile:
    folder: OutputFolder
    phase: int

    @property
    def path(self) -> Path:
        return self.folder.path / CHECKPOINTS.format(self.phase)

    def write(self, checkpoint: Checkpoint) -> None:
        groups = {"model": checkpoint.model, "best": checkpoint.best}
        groups |= {f"optimiser{number}": state for number, state in checkpoint.optimisers.items()}
        tensors = {f"{group}/{name}": value for group, values in groups.items() for name, value in values.items()}
        with self.folder.writing(self.path.name, scratch=True) as path:
            storage.write_tensors(path, tensors, NOTE.encode(_Note(checkpoint.position, _checksum(tensors))))

    def read(self) -> Checkpoint:
        tensors, text = storage.read_tensors(self.path)
        note = NOTE.decode(text, self.path)
        if note.checksum not in (None, _checksum(tensors)):
            raise InputError(f"{self.path} is damaged: it fails its checksum. Remove its folder to train afresh.")
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, value in tensors.items():
            group, _, name = key.partition("/")
            groups[group][name] = value
        optimisers = {number: groups[f"optimiser{number}"] for number in range(len(note.position.last_losses))}
        return Checkpoint(note.position, groups["model"], groups["best"], optimisers)
