"""A phase of training, and the batches that it learns from."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from seawall.data.augment import Augmentation
from seawall.data.images import ImageSet
from seawall.runtime.devices import evaluating, fits_on, in_batches_of
from seawall.runtime.seeds import stream
from seawall.runtime.spool import joined
from seawall.threats.threat import Threat
from seawall.training.objectives import Batch, Objective
from seawall.training.optimiser import Schedule

ENCODED_PIXELS = 2**17
# The most pixel values that become floats at once, outside a training step: 55 colour images of 224 x 224.
MOST_VALUES = 2**23


def _whole(model: Any) -> Any:
    return model


@dataclass(frozen=True)
class Phase:
    objective: Objective
    schedule: Schedule
    augmentation: Augmentation = field(default_factory=Augmentation)
    threat: Threat | None = None  # where given, the checkpoint that is most robust to it is kept
    eps_warmup: float = 0.0  # the share of the run over which eps grows from 0
    name: str = "training"  # for the progress bar and the metrics
    part: Callable[[Any], nn.Module] = _whole  # the classifier that this phase sees
    encoder: Callable[[Any], nn.Module] | None = None  # a frozen part whose outputs take the place of the pixels
    adjust: Callable[[nn.Module, ImageSet, bool], None] | None = None  # runs now and then, and with True at the end
    checked: bool = True  # whether the model is whole enough to validate
    precise: bool = False  # bfloat16 would spoil it


def batches_of(images: ImageSet, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Float pixels and their labels, in order. Large images come in smaller batches."""
    size = max(1, min(size, MOST_VALUES // math.prod(images.pixels.shape[1:])))
    for rows in torch.arange(len(images)).split(size):
        yield images.batch(rows)


def encode(encoder: nn.Module, images: ImageSet) -> ImageSet:
    device = next(encoder.parameters(), torch.zeros(())).device

    def features(size: int) -> Tensor:
        return joined(encoder(pixels.to(device, torch.float32)).cpu() for pixels, _ in batches_of(images, size))

    with evaluating(encoder), torch.no_grad():
        return ImageSet(in_batches_of(max(16, ENCODED_PIXELS // math.prod(images.shape)), features), images.labels)


class Batches:
    """Every draw depends on the seed, the learner and the step alone, so a resumed run ends the same."""

    def __init__(self, images: ImageSet, phase: Phase, seed: int, device: torch.device, learners: int) -> None:
        self.images = images.to(device) if fits_on(device, images.pixels.nbytes) else images
        self.phase, self.seed, self.device = phase, seed, device
        self.size, self.steps = min(phase.schedule.batch_size, len(images)), phase.schedule.steps(len(images))
        self._order = lru_cache(maxsize=2 * learners)(self._shuffle)

    def _shuffle(self, learner: int, epoch: int) -> Tensor:
        order = torch.randperm(len(self.images), generator=stream(self.seed, 1, learner, epoch), dtype=torch.int32)
        return order.to(self.images.labels.device)

    def _rows(self, learner: int, step: int) -> Tensor:
        epoch, first = divmod(step * self.size, len(self.images))
        rows = self._order(learner, epoch)[first : first + self.size]
        if len(rows) < self.size:
            rows = torch.cat([rows, self._order(learner, epoch + 1)[: self.size - len(rows)]])
        return rows

    def take(self, learners: Sequence[int], step: int, last_loss: float) -> Batch:
        """The batches of these learners, one after another."""
        phase = self.phase
        orders = [0 if phase.schedule.shared_order else learner for learner in learners]
        pixels, labels = self.images.batch(torch.cat([self._rows(order, step) for order in orders]))
        generator = stream(self.seed, 2, orders[0], step, device=self.device)
        pixels = pixels.to(self.device, torch.float32)
        if not phase.encoder:
            pixels = phase.augmentation(pixels, generator)
        strength = min(1.0, (step + 1) / max(1.0, phase.eps_warmup * self.steps))
        return Batch(pixels, labels.to(self.device), generator, strength, last_loss)
