"""Checks on the validation split, and what they say of a run's health."""

import copy
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from seawall.attacks import losses
from seawall.attacks.engine import Attack, Engine, Rows
from seawall.attacks.steps import Cosine
from seawall.data.images import ImageSet
from seawall.models.surfaces import OffersSurfaces, own_surface
from seawall.nets.frozen import frozen
from seawall.proofs.cheap import Allowance
from seawall.proofs.errors import UnprovableError
from seawall.proofs.prover import Prover
from seawall.runtime.devices import evaluating, in_batches_of, with_float64
from seawall.runtime.errors import TrainingError
from seawall.runtime.seeds import stream
from seawall.threats.threat import Threat
from seawall.training.objectives import ForProofs
from seawall.training.phase import Phase, batches_of

BATCH_SIZE = 50
# More images choose a checkpoint better, so a check attacks one for every 200 that were learnt since the last.
FEWEST_ATTACKED, MOST_ATTACKED, LEARNT_PER_ATTACKED = 200, 1000, 200
# A smaller lead over the last checkpoint is put down to chance.
CLEAR_LEAD = 0.0125
# Of the clean accuracy. Adversarial training that keeps less has failed.
LEAST_ROBUST_SHARE = 0.1
ATTACK = Attack(losses.margin, Cosine(1.0), steps=8)
ALL_INTERVALS = Allowance(per_image=math.inf, crown=False)
# A model has collapsed when its commonest answer also goes to this share of the images of the other classes. The share
# of all images would not do: where one class has 99% of them, a perfect model gives one answer that often.
COLLAPSED_SHARE = 0.9
# Where the validation split has fewer images of the other classes, training images make up the number.
FEWEST_OTHERS = 50


@dataclass(frozen=True)
class Check:
    step: int
    loss: float
    clean_accuracy: float
    commonest_share: float  # of the predictions
    collapsed: bool
    # Under a short attack: good for choosing a checkpoint, and too weak to publish. In training for proofs, it is
    # the share that intervals prove.
    robust_accuracy: float | None = None


@runtime_checkable
class DiagnosesTraining(Protocol):
    """A model that can go wrong in training in a way of its own."""

    def training_warnings(self, batches: Iterable[tuple[Tensor, Tensor]]) -> list[str]:
        """Sentences for the user, from batches of validation pixels and labels."""


@dataclass(frozen=True)
class Validator:
    training: ImageSet
    validation: ImageSet

    def check(self, model: nn.Module, phase: Phase, step: int, loss: float, learnt: int) -> Check:
        """`learnt` counts the training images between two checks."""
        count = min(MOST_ATTACKED, max(FEWEST_ATTACKED, learnt // LEARNT_PER_ATTACKED))
        attacked = self.validation.sample(count, seed=0)
        measure = _proved_share if isinstance(phase.objective, ForProofs) else _robust_share

        def check(size: int) -> Check:
            predicted = _predict(model, self.validation, size)
            return Check(
                step,
                loss,
                clean_accuracy=_share(predicted == self.validation.labels),
                commonest_share=int(predicted.bincount().max()) / len(predicted),
                collapsed=self._has_collapsed(model, predicted, size),
                robust_accuracy=measure(model, attacked, phase.threat, size) if phase.threat else None,
            )

        with evaluating(model), torch.no_grad():
            return in_batches_of(BATCH_SIZE, check)

    def _has_collapsed(self, model: nn.Module, predicted: Tensor, size: int) -> bool:
        commonest = predicted.bincount().argmax()
        answers = predicted[self.validation.labels != commonest]
        rows = (self.training.labels != commonest).nonzero().flatten()
        in_doubt = int((answers != commonest).sum()) < (1 - COLLAPSED_SHARE) * FEWEST_OTHERS
        if in_doubt and len(answers) < FEWEST_OTHERS and len(rows):
            rows = rows[torch.randperm(len(rows), generator=stream(0))[: FEWEST_OTHERS - len(answers)]]
            answers = torch.cat([answers, _predict(model, self.training.subset(rows), size)])
        return len(answers) > 0 and _share(answers == commonest) > COLLAPSED_SHARE

    def warnings(self, model: nn.Module, history: list[Check]) -> list[str]:
        """What went wrong in a phase. `model` has the weights that were kept."""
        found = diagnose(history)
        if isinstance(model, DiagnosesTraining) and not best_check(history).collapsed:
            with evaluating(model), torch.no_grad():
                found += in_batches_of(
                    BATCH_SIZE, lambda size: model.training_warnings(_on(model, self.validation, size))
                )
        return found


def _on(model: nn.Module, images: ImageSet, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches on the model's device."""
    device = next(model.parameters()).device
    for pixels, labels in batches_of(images, size):
        yield pixels.to(device, torch.float32), labels.to(device)


def _predict(model: nn.Module, images: ImageSet, size: int) -> Tensor:
    return torch.cat([model(pixels).argmax(1) for pixels, _ in _on(model, images, size)]).cpu()


def _share(flags: Tensor) -> float:
    return int(flags.sum()) / len(flags)


def _robust_share(model: nn.Module, images: ImageSet, threat: Threat, size: int) -> float:
    surface = next(iter(model.surfaces().values())) if isinstance(model, OffersSurfaces) else own_surface(model)
    engine = Engine(threat, stream(0), size)
    with frozen(model.modules()):
        gaps = [engine.run(ATTACK, surface, Rows(*batch)).gap for batch in _on(model, images, len(images))]
    return _share(torch.cat(gaps) > 0)


def _proved_share(model: nn.Module, images: ImageSet, threat: Threat, size: int) -> float:
    if with_float64(device := next(model.parameters()).device) != device:
        model = copy.deepcopy(model).cpu()
    batches = list(_on(model, images, len(images)))
    try:
        prover = Prover(model, batches[0][0][:2], batch_size=size, allow_tf32=False)
        proved = [prover.bound(pixels, labels, threat, allowance=ALL_INTERVALS) for pixels, labels in batches]
    except UnprovableError as error:
        raise TrainingError(f"No audit could prove this model, because {error}.") from error
    return _share(torch.cat(proved).sum(1) == prover.classes - 1)


def most_robust(history: list[Check]) -> Check:
    return max(reversed(history), key=_merit)


def best_check(history: list[Check]) -> Check:
    """The most robust check, unless the last is about as good. A collapsed model is never robust."""
    best, last = most_robust(history), history[-1]
    return best if _merit(best) > _merit(last) + CLEAR_LEAD else last


def _merit(check: Check) -> float:
    return 0.0 if check.collapsed else check.robust_accuracy or 0.0


def diagnose(history: list[Check]) -> list[str]:
    kept, last = best_check(history), history[-1]
    warnings = []
    if last.collapsed:
        warnings.append(
            f"Training collapsed: at its end, the model gave one class to {last.commonest_share:.0%} of the validation "
            "images, and to nearly all images of the other classes. Train for longer, or lower the learning "
            "rate or eps."
        )
    elif _merit(last) < _merit(kept) - 0.15 and last.clean_accuracy >= kept.clean_accuracy - 0.05:
        warnings.append(
            f"Catastrophic overfitting: validation robust accuracy fell from {_merit(kept):.0%} to {_merit(last):.0%} "
            "while clean accuracy held. The model learnt to fool its own training attack; raise attack_steps."
        )
    elif kept.robust_accuracy is not None and kept.robust_accuracy < LEAST_ROBUST_SHARE * kept.clean_accuracy:
        warnings.append(
            f"The model did not become robust: of the validation images, {kept.clean_accuracy:.0%} are right, and "
            f"{kept.robust_accuracy:.0%} are robust. Train for longer, raise the learning rates, or lower eps."
        )
    if kept is not last:
        warnings.append(f"The weights of step {kept.step} were kept, as the most robust on validation images.")
    return warnings
