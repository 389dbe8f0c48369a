"""A run from start to finish: its phases in turn, with checkpoints, in a folder that is published at the end."""

import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from seawall.data.images import ImageSet
from seawall.data.seen import SeenImages
from seawall.models.about import about
from seawall.runtime.errors import InputError, import_extra
from seawall.runtime.outputs import DraftFolder
from seawall.runtime.progress import tell
from seawall.runtime.ranks import ALONE, Ranks
from seawall.training import runs
from seawall.training.checkpoints import CHECKPOINTS, CheckpointFile, Metrics
from seawall.training.config import RunConfig
from seawall.training.loop import Trainer
from seawall.training.phase import encode
from seawall.training.runs import Run
from seawall.training.validation import Validator, best_check


class TrainingRun:
    """Only the first rank writes."""

    def __init__(
        self,
        config: RunConfig,
        splits: tuple[ImageSet, ImageSet],
        *,
        folder: DraftFolder | None,
        source: str,
        progress: bool,
        ranks: Ranks = ALONE,
    ) -> None:
        """`source` is how the user named the folder, or the recipe where there is none."""
        self.config, self.folder, self.source, self.progress, self.ranks = config, folder, source, progress, ranks
        self.images, self.validator = splits[0], Validator(*splits)
        self.seen = SeenImages.of(splits).including(about(config.backbone).seen)
        self.metrics: Metrics = []
        self.board: Any = None

    def run(self, device: torch.device, tensorboard: Path | None = None) -> nn.Module:
        """Train the model or resume its training. A finished run is loaded."""
        folder = self.folder
        if folder and folder.finished:
            self.ranks.decide(lambda: self._require_same(folder.path))
            if self.progress:
                tell(f"{self.source} already holds this run.")
            return runs.restore(self.config.build(), self.source)
        model = self.config.build()
        with ExitStack() as stack:
            if tensorboard:
                self.ranks.decide(lambda: self._open_board(tensorboard, stack))
            if folder:
                self.ranks.decide(lambda: self._begin(folder))
            if self.progress:
                tell(f"Training on {device}.")
            run = replace(self._train(model.to(device)), device=str(device))
        for warning in run.warnings:
            tell(f"Warning: {warning}")
        if folder:
            self.ranks.decide(lambda: _publish(folder, model, run))
        return runs.labelled(model.cpu(), run, self.source, self.metrics, self.seen)

    def _require_same(self, place: Path) -> None:
        differences = self.config.plan.differences(runs.read_run(place).plan)
        # The plan has the training images' hash, and `seen` covers the validation images too.
        if not differences and runs.read_seen(place) != self.seen:
            differences = ["validation images"]
        if differences:
            raise InputError(
                f"{place} holds another run (it differs in: {', '.join(differences)}). "
                "Choose another folder, or remove it."
            )

    def _open_board(self, place: Path, stack: ExitStack) -> None:
        import_extra("tensorboard")
        for home in (self.folder.destination, self.folder.path) if self.folder else ():
            for part in place.resolve(), *place.resolve().parents:
                if part.parent == home and any(map(part.match, runs.FILES)):
                    raise InputError(f"{part.name} is one of the run's own files. Give TensorBoard another folder.")
        try:
            self.board = stack.enter_context(import_extra("torch.utils.tensorboard").SummaryWriter(place))
        except OSError as error:
            raise InputError(f"TensorBoard cannot write to {place}: {error.strerror}. Choose another folder.") from None

    def _begin(self, folder: DraftFolder) -> None:
        """A draft with no checkpoint holds no work, so a run with other settings may take its place."""
        if any(folder.path.glob(CHECKPOINTS.format("*"))):
            self._require_same(folder.path)
        else:
            runs.write_run(folder, Run(self.config.plan))
            runs.write_seen(folder, self.seen)

    def _train(self, model: nn.Module) -> Run:
        plan, phases = self.config.plan, self.config.phases()
        seconds, warnings, features = 0.0, [], None
        for number, phase in enumerate(phases):
            # A frozen backbone's features are computed once, for all the phases in a row that use them.
            started = time.monotonic()
            features = (features or encode(phase.encoder(model), self.images)) if phase.encoder else None
            seconds += time.monotonic() - started
            trainer = Trainer(phase.part(model), phase, features or self.images, plan.seed, self.ranks)
            title = f"Training {plan.name}, {phase.name}" if len(phases) > 1 else f"Training {plan.name}"
            position = trainer.fit(
                self.validator,
                checkpoint=CheckpointFile(self.folder, number) if self.folder else None,
                title=title if self.progress else None,
                report=partial(self._report, list(self.metrics)),
                keep_checkpoint=phase is not phases[-1],
            )
            seconds += position.seconds
            if position.history:
                warnings += self.ranks.decide(partial(self.validator.warnings, trainer.model, position.history))
        return Run(plan, seconds, best_check(position.history), tuple(dict.fromkeys(warnings)))

    def _report(self, earlier_phases: Metrics, this_phase: Metrics) -> None:
        lines = earlier_phases + this_phase
        if self.board:
            for line in lines[len(self.metrics) :]:
                for name in line.keys() - {"phase", "step"}:
                    self.board.add_scalar(f"{line['phase']}/{name}", line[name], line["step"])
        self.metrics = lines
        if self.folder and self.ranks.first:
            runs.write_metrics(self.folder, lines)


def _publish(folder: DraftFolder, model: nn.Module, run: Run) -> None:
    runs.write_weights(folder, model)
    runs.write_run(folder, replace(run, checksums=runs.checksums(folder.path)))
    folder.publish()
