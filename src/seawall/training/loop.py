"""The one training loop."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from seawall.data.images import ImageSet
from seawall.runtime.devices import Mapper, workers
from seawall.runtime.errors import TrainingError
from seawall.runtime.progress import progress_bar
from seawall.runtime.ranks import ALONE, Ranks
from seawall.runtime.seeds import seeded
from seawall.training.checkpoints import Checkpoint, CheckpointFile, Metrics, Position
from seawall.training.parallel import ParallelLearners
from seawall.training.phase import Batches, Phase
from seawall.training.validation import Validator, best_check, most_robust

CHECKPOINT_SECONDS = 60
LOSSES_LOGGED = 100
ADJUST_EVERY = 200
# Reading a loss makes the host wait for a GPU, so it is done for many steps at once.
UNREAD_STEPS = 25
NO_LOSS_YET = 1e9  # finite, because a checkpoint stores it as JSON


@contextmanager
def _learning(model: nn.Module, learners: list[nn.Module]) -> Iterator[None]:
    """All else stays in eval mode, BatchNorm's statistics included, and gathers no gradients."""
    trained = {weight for learner in learners for weight in learner.parameters()}
    frozen = [weight for weight in model.parameters() if weight.requires_grad and weight not in trained]
    for module in model.modules():
        module.training = False
    for module in (part for learner in learners for part in learner.modules()):
        module.training = True
    for weight in frozen:
        weight.requires_grad_(False)
    try:
        yield
    finally:
        for weight in frozen:
            weight.requires_grad_(True)


class Trainer:
    def __init__(self, model: nn.Module, phase: Phase, images: ImageSet, seed: int, ranks: Ranks = ALONE) -> None:
        self.model, self.phase, self.images, self.seed, self.ranks = model, phase, images, seed, ranks
        self.device = next(model.parameters()).device
        learners = phase.objective.learners(model)
        batches = Batches(images, phase, seed, self.device, len(learners))
        self.parallel = ParallelLearners(model, learners, batches, ranks)
        self.steps, checks = batches.steps, phase.schedule.checks
        self.position = Position(last_losses=[NO_LOSS_YET] * len(learners))
        self._checks = {math.ceil(self.steps * (index + 1) / checks) for index in range(checks)}
        self._best: dict[str, Tensor] = {}
        self._unread: list[Tensor] = []
        self._saved, self._time_to_save = time.monotonic(), False

    def fit(
        self,
        validator: Validator,
        *,
        checkpoint: CheckpointFile | None,
        title: str | None,
        report: Callable[[Metrics], None],
        keep_checkpoint: bool,
    ) -> Position:
        if checkpoint and self.ranks.decide(checkpoint.path.exists):
            self._restore(checkpoint.read())
        phase, position = self.phase, self.position
        started = time.monotonic() - position.seconds
        bar = progress_bar(title or "", title is not None, position.step / self.steps)
        with _learning(self.model, self.parallel.learners), bar as update:
            while position.step < self.steps:
                with workers(self.parallel.jobs, self.device) as mapper:
                    while True:
                        self.advance(mapper)
                        status = f"loss {position.loss:.3f}" if position.loss < NO_LOSS_YET else ""
                        update(position.step / self.steps, status)
                        if position.step in self._checks or self._time_to_save:
                            break
                self.parallel.exchange_weights()
                _require_finite(self.model, position.step)
                finished = position.step == self.steps
                if finished and phase.adjust:
                    phase.adjust(self.model, self.images, True)
                if position.step in self._checks and phase.checked:
                    self._check(validator)
                position.seconds = time.monotonic() - started
                if self._time_to_save or (finished and keep_checkpoint):
                    self._save(checkpoint)
                report(position.metrics)
        report(position.metrics)
        if position.history and best_check(position.history) is not position.history[-1]:
            self.model.load_state_dict(self._best)
        return position

    def advance(self, mapper: Mapper = map) -> None:
        """One step of every learner."""
        position = self.position
        if self.phase.adjust and position.step % ADJUST_EVERY == 0:
            self.phase.adjust(self.model, self.images, False)
        with seeded(self.seed, position.step, self.ranks.rank), torch.enable_grad():
            self._unread.append(self.parallel.step(position.step, position.last_losses, mapper))
        position.step += 1
        if self.device.type == "cpu" or len(self._unread) == UNREAD_STEPS or position.step in self._checks:
            self._read_losses()

    def _read_losses(self) -> None:
        position, losses = self.position, torch.stack(self._unread).cpu()
        # The ranks' clocks differ, so their votes on a checkpoint travel with the losses.
        late = torch.full((1, losses.shape[1]), float(time.monotonic() - self._saved > CHECKPOINT_SECONDS))
        *steps, votes = self.ranks.total(torch.cat([losses, late])).tolist()
        self._unread, self._time_to_save = [], any(votes)
        for step, values in enumerate(steps, start=position.step - len(steps) + 1):
            position.last_losses = values
            if not math.isfinite(position.loss):
                raise TrainingError(f"The loss became {position.loss} at step {step}. Lower the learning rate.")
            position.unlogged.append(position.loss)
            if len(position.unlogged) >= self.steps / LOSSES_LOGGED:
                self._log(step, loss=sum(position.unlogged) / len(position.unlogged))
                position.unlogged.clear()

    def _log(self, step: int, **values: float | None) -> None:
        known = {name: value for name, value in values.items() if value is not None}
        self.position.metrics.append({"phase": self.phase.name, "step": step, **known})

    def _check(self, validator: Validator) -> None:
        position, threat = self.position, self.phase.threat
        learnt = self.steps * self.phase.schedule.batch_size // len(self._checks)
        check = self.ranks.decide(lambda: validator.check(self.model, self.phase, position.step, position.loss, learnt))
        position.history.append(check)
        self._log(position.step, clean_accuracy=check.clean_accuracy, robust_accuracy=check.robust_accuracy)
        if threat and most_robust(position.history) is check:
            self._best = {name: value.clone() for name, value in self.model.state_dict().items()}

    def _save(self, file: CheckpointFile | None) -> None:
        if file:
            optimisers = dict(enumerate(self.parallel.all_states()))
            checkpoint = Checkpoint(self.position, self.model.state_dict(), self._best, optimisers)
            self.ranks.decide(lambda: file.write(checkpoint))
        self._saved, self._time_to_save = time.monotonic(), False

    def _restore(self, checkpoint: Checkpoint) -> None:
        self.position = checkpoint.position
        self.model.load_state_dict(checkpoint.model)
        self._best = {name: value.clone() for name, value in checkpoint.best.items()}
        for number, state in self.parallel.own_states().items():
            for name, value in state.items():
                value.copy_(checkpoint.optimisers[number][name])


def _require_finite(model: nn.Module, step: int) -> None:
    """A finite loss can still have a gradient that is not."""
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise TrainingError(f"Some weights became NaN or infinite by step {step}. Lower the learning rate.")
