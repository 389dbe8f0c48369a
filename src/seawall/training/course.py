"""A run from start to finish: its phases in turn, with checkpoints, in a folder that is published at the end."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from seawall.data.images import ImageSet
from seawall.data.seen import SeenImages
from seawall.runtime import storage
from seawall.runtime.errors import InputError, import_extra
from seawall.runtime.progress import tell
from seawall.runtime.ranks import Ranks
from seawall.training import runs
from seawall.training.loop import Trainer
from seawall.training.phase import encode
from seawall.training.plan import Plan
from seawall.training.runs import Run
from seawall.training.validation import best_check, diagnose

CHECKPOINTS = "checkpoint-{}.safetensors"


def holds(folder: Path, plan: Plan, seen: SeenImages) -> bool:
    """Whether the folder has this very run. It is refused if it has anything else."""
    if not (folder / runs.RECORD).exists():
        storage.require_vacant(folder)
        return False
    stored = runs.read_run(folder).plan
    # The plan has the training images' hash, and `seen` covers the validation images too.
    if stored == plan and runs.read_seen(folder) == seen:
        return True
    before, now = (
        {"recipe": p.name, "data": p.data_digest, "seed": p.seed, "backbone": p.backbone, **p.recipe.settings()}
        for p in (stored, plan)
    )
    changes = ", ".join(key for key in now if before.get(key) != now[key]) or "code, classes or validation images"
    raise InputError(f"{folder} holds another run (it differs in: {changes}). Choose another folder, or remove it.")


class Course:
    """Only the first rank writes."""

    def __init__(
        self, plan: Plan, splits: tuple[ImageSet, ImageSet], out: Path | None, progress: bool, ranks: Ranks
    ) -> None:
        self.plan, (self.images, self.validation), self.out, self.progress = plan, splits, out, progress
        self.ranks, self.draft = ranks, storage.draft_of(out) if out else None
        self.metrics: list[dict[str, Any]] = []
        self.board: Any = None

    def run(self, model: nn.Module, device: torch.device, seen: SeenImages, tensorboard: Path | None) -> nn.Module:
        with ExitStack() as stack:
            if tensorboard and self.ranks.first:
                import_extra("tensorboard")
                self.board = stack.enter_context(import_extra("torch.utils.tensorboard").SummaryWriter(tensorboard))
            self.ranks.decide(lambda: self._begin(seen))
            run = self._train(model.to(device))
        for warning in run.warnings:
            tell(f"Warning: {warning}")
        self.ranks.decide(lambda: self._publish(model, run))
        return runs.finish(model.cpu(), run, self.out, self.metrics, seen)

    def _begin(self, seen: SeenImages) -> None:
        """A draft with no checkpoint holds no work, so a run with other settings may take its place."""
        if self.draft and not (any(self.draft.glob(CHECKPOINTS.format("*"))) and holds(self.draft, self.plan, seen)):
            if not (self.draft / runs.RECORD).exists():
                storage.require_vacant(self.draft)
            runs.write_run(self.draft, Run(self.plan))
            seen.write(self.draft / runs.SEEN)

    def _publish(self, model: nn.Module, run: Run) -> None:
        if self.out and self.draft:
            storage.write_tensors(self.draft / runs.WEIGHTS, model.state_dict())
            runs.write_run(self.draft, run)
            storage.publish(self.out)
            for checkpoint in self.out.glob(CHECKPOINTS.format("*")):
                checkpoint.unlink()

    def _train(self, model: nn.Module) -> Run:
        phases, seconds, warnings, features = self.plan.phases(), 0.0, [], None
        for number, phase in enumerate(phases):
            # A frozen backbone's features are computed once, for all the phases in a row that use them.
            started = time.monotonic()
            features = (features or encode(phase.encoder(model), self.images)) if phase.encoder else None
            seconds += time.monotonic() - started
            trainer = Trainer(phase.part(model), phase, features or self.images, self.plan.seed, self.ranks)
            title = f"Training {self.plan.name}" + f", {phase.name}" * (len(phases) > 1)
            earlier = list(self.metrics)
            position = trainer.fit(
                self.validation,
                checkpoint=self.draft and self.draft / CHECKPOINTS.format(number),
                title=title if self.progress else None,
                report=lambda lines, earlier=earlier: self._report(earlier + lines),  # type: ignore[misc]
                keep_checkpoint=phase is not phases[-1],
            )
            seconds += position.seconds
            warnings += diagnose(position.history) if position.history else []
        return Run(self.plan, seconds, best_check(position.history), tuple(warnings))

    def _report(self, lines: list[dict[str, Any]]) -> None:
        for line in lines[len(self.metrics) :] if self.board else ():
            for name in line.keys() - {"phase", "step"}:
                self.board.add_scalar(f"{line['phase']}/{name}", line[name], line["step"])
        self.metrics = lines
        if self.draft and self.ranks.first:
            runs.write_metrics(self.draft, lines)
