"""The one training loop."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import cattrs
import torch
from torch import Tensor, nn

from seawall.core import storage
from seawall.core.errors import TrainingError
from seawall.core.progress import progress_bar
from seawall.core.runtime import Mapper, evaluating, seeded, stream, workers
from seawall.core.threat import Threat
from seawall.data.augment import Augmentation
from seawall.data.images import ImageSet
from seawall.training.objectives import Batch, Objective
from seawall.training.optimiser import Optimiser, Schedule
from seawall.training.validation import Check, best_check, most_robust, validate

CHECKPOINT_SECONDS = 60
LOSSES_LOGGED = 100
ADJUST_EVERY = 200
ENCODED_PIXELS = 2**18

Metrics = list[dict[str, Any]]


def _whole(model: Any) -> Any:
    return model


@dataclass(frozen=True)
class Phase:
    objective: Objective
    schedule: Schedule
    augmentation: Augmentation = field(default_factory=Augmentation)
    threat: Threat | None = None  # where given, the checkpoint that is most robust to it is kept
    eps_warmup: float = 0.0  # the share of the run over which eps grows from 0
    name: str = "training"
    part: Callable[[Any], nn.Module] = _whole  # the classifier that this phase sees
    encoder: Callable[[Any], nn.Module] | None = None  # a frozen part whose outputs take the place of the pixels
    adjust: Callable[[nn.Module, ImageSet, bool], None] | None = None  # runs now and then, and with True at the end
    checked: bool = True  # whether the model is whole enough to validate


@dataclass
class Position:
    """How far a phase has come."""

    last_losses: list[float]
    step: int = 0
    seconds: float = 0.0
    history: list[Check] = field(default_factory=list)
    metrics: Metrics = field(default_factory=list)
    unlogged: list[float] = field(default_factory=list)


def encode(encoder: nn.Module, images: ImageSet) -> ImageSet:
    device = next(encoder.parameters(), torch.zeros(())).device
    batches = torch.arange(len(images)).split(max(16, ENCODED_PIXELS // math.prod(images.shape)))
    with evaluating(encoder), torch.no_grad():
        features = torch.cat([encoder(images.batch(rows)[0].to(device, torch.float32)).cpu() for rows in batches])
    return ImageSet(features, images.labels)


@contextmanager
def _learning(model: nn.Module, learners: list[nn.Module]) -> Iterator[None]:
    """All else stays in eval mode, BatchNorm's statistics included, and gathers no gradients."""
    taught = {weight for learner in learners for weight in learner.parameters()}
    frozen = [weight for weight in model.parameters() if weight.requires_grad and weight not in taught]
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
    """Every random draw depends on the seed, the learner and the step alone, so a resumed run ends the same."""

    def __init__(self, model: nn.Module, phase: Phase, images: ImageSet, seed: int) -> None:
        self.model, self.phase, self.images, self.seed = model, phase, images, seed
        self.device = next(model.parameters()).device
        self.learners = phase.objective.learners(model)
        self.optimisers = [Optimiser(learner, phase.schedule) for learner in self.learners]
        self.steps = phase.schedule.steps(len(images))
        self.position = Position(last_losses=[1e9] * len(self.learners))
        self.best: dict[str, Tensor] = {}
        self._order = lru_cache(maxsize=2 * len(self.learners))(self._shuffle)

    def fit(
        self,
        validation: ImageSet,
        checkpoint: Path | None,
        title: str | None,
        report: Callable[[Metrics], None],
        keep_checkpoint: bool,
    ) -> Position:
        if checkpoint and checkpoint.exists():
            self._restore(checkpoint)
        phase, position = self.phase, self.position
        due = {math.ceil(self.steps * (index + 1) / phase.schedule.checks) for index in range(phase.schedule.checks)}
        saved = time.monotonic()
        started = saved - position.seconds
        bar = progress_bar(title or "", title is not None, position.step / self.steps)
        with _learning(self.model, self.learners), bar as update:
            while position.step < self.steps:
                with workers(self._jobs(), self.device) as mapper:
                    while True:
                        loss = self.advance(mapper)
                        update(position.step / self.steps, f"loss {loss:.3f}")
                        if position.step in due or time.monotonic() - saved > CHECKPOINT_SECONDS:
                            break
                finished = position.step == self.steps
                if finished and phase.adjust:
                    phase.adjust(self.model, self.images, True)
                if position.step in due and phase.checked:
                    self._check(validation, loss)
                position.seconds = time.monotonic() - started
                if time.monotonic() - saved > CHECKPOINT_SECONDS or (finished and keep_checkpoint):
                    if checkpoint:
                        self._save(checkpoint)
                    saved = time.monotonic()
                report(position.metrics)
        report(position.metrics)
        if position.history and best_check(position.history) is not position.history[-1]:
            self.model.load_state_dict(self.best)
        return position

    def _jobs(self) -> int:
        """Dropout draws from one global stream, which threads would read in no fixed order."""
        random = any("Drop" in type(m).__name__ and getattr(m, "p", 1) for m in self.model.modules())
        return 1 if random else len(self.learners)

    def advance(self, mapper: Mapper = map) -> float:
        """One step of every learner. Returns their mean loss."""
        position = self.position
        if self.phase.adjust and position.step % ADJUST_EVERY == 0:
            self.phase.adjust(self.model, self.images, False)
        with seeded(self.seed, position.step), torch.enable_grad():
            position.last_losses = list(mapper(partial(self.teach, position.step), range(len(self.learners))))
        position.step += 1
        if not math.isfinite(loss := sum(position.last_losses) / len(self.learners)):
            raise TrainingError(f"The loss became {loss} at step {position.step}. Lower the learning rate.")
        position.unlogged.append(loss)
        if len(position.unlogged) >= self.steps / LOSSES_LOGGED:
            self._log(loss=sum(position.unlogged) / len(position.unlogged))
            position.unlogged.clear()
        return loss

    def _log(self, **values: float | None) -> None:
        known = {name: value for name, value in values.items() if value is not None}
        self.position.metrics.append({"phase": self.phase.name, "step": self.position.step, **known})

    def _shuffle(self, learner: int, epoch: int) -> Tensor:
        return torch.randperm(len(self.images), generator=stream(self.seed, 1, learner, epoch), dtype=torch.int32)

    def _batch(self, learner: int, step: int) -> Batch:
        phase, count = self.phase, len(self.images)
        order = 0 if phase.schedule.shared_order else learner
        size = min(phase.schedule.batch_size, count)
        epoch, first = divmod(step * size, count)
        rows = self._order(order, epoch)[first : first + size]
        if len(rows) < size:
            rows = torch.cat([rows, self._order(order, epoch + 1)[: size - len(rows)]])
        pixels, labels = self.images.batch(rows)
        generator = stream(self.seed, 2, order, step)
        pixels = pixels.to(self.device, torch.float32)
        if not phase.encoder:
            pixels = phase.augmentation(pixels, generator)
        strength = min(1.0, (step + 1) / max(1.0, phase.eps_warmup * self.steps))
        return Batch(pixels, labels.to(self.device), generator, strength, self.position.last_losses[learner])

    def teach(self, step: int, learner: int) -> float:
        """One step of one learner."""
        total = 0.0
        for loss in self.phase.objective.losses(self.learners[learner], self._batch(learner, step)):
            torch.autograd.backward(loss)
            total += loss.item()
        self.optimisers[learner].step(step, self.steps)
        return total

    def _check(self, validation: ImageSet, loss: float) -> None:
        history = self.position.history
        history.append(validate(self.model, validation, self.phase.threat, self.position.step, loss))
        self._log(clean_accuracy=history[-1].clean_accuracy, robust_accuracy=history[-1].robust_accuracy)
        if self.phase.threat and most_robust(history) is history[-1]:
            self.best = {name: value.clone() for name, value in self.model.state_dict().items()}

    def _state(self) -> dict[str, Tensor]:
        groups = {"model": self.model.state_dict()} | {f"optimiser{i}": o.state for i, o in enumerate(self.optimisers)}
        return {f"{group}/{name}": value for group, values in groups.items() for name, value in values.items()}

    def _save(self, path: Path) -> None:
        tensors = self._state() | {f"best/{name}": value for name, value in self.best.items()}
        storage.write_tensors(path, tensors, storage.encode("seawall-checkpoint", cattrs.unstructure(self.position)))

    def _restore(self, path: Path) -> None:
        tensors, note = storage.read_tensors(path)
        self.position = cattrs.structure(storage.decode("seawall-checkpoint", note, path), Position)
        for name, value in self._state().items():
            value.copy_(tensors[name])
        # Loading also runs the hooks by which a module follows its buffers.
        self.model.load_state_dict(self.model.state_dict())
        self.best = {name.removeprefix("best/"): value for name, value in tensors.items() if name.startswith("best/")}
