"""Checks on the validation split, and what they say of a run's health."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from seawall.attacks import losses
from seawall.attacks.engine import Attack, Engine, Rows
from seawall.attacks.steps import Cosine
from seawall.data.images import ImageSet
from seawall.defences.ecoc.model import ECOC
from seawall.models.surfaces import OffersSurfaces, own_surface
from seawall.nets.frozen import frozen
from seawall.runtime.devices import evaluating, in_batches_of
from seawall.runtime.seeds import stream
from seawall.threats.threat import Threat

BATCH_SIZE = 50
# More images choose a checkpoint better, so a check attacks one for every 200 that were learnt since the last.
FEWEST_ATTACKED, MOST_ATTACKED, LEARNT_PER_ATTACKED = 200, 1000, 200
# A smaller lead over the last checkpoint is put down to chance.
CLEAR_LEAD = 0.0125
ATTACK = Attack(losses.margin, Cosine(1.0), steps=8)


@dataclass(frozen=True)
class Check:
    step: int
    loss: float
    clean_accuracy: float
    commonest_share: float  # of the predictions
    stuck_bits: int  # ECOC bits that give one answer for every image
    # Under a short attack: good for choosing a checkpoint, and too weak to publish.
    robust_accuracy: float | None = None


def validate(model: nn.Module, images: ImageSet, threat: Threat | None, step: int, loss: float, learnt: int) -> Check:
    """`learnt` counts the training images between two checks."""
    attacked = images.sample(min(MOST_ATTACKED, max(FEWEST_ATTACKED, learnt // LEARNT_PER_ATTACKED)), seed=0)
    return in_batches_of(BATCH_SIZE, partial(_validate, model, images, attacked, threat, step, loss))


def _validate(
    model: nn.Module, images: ImageSet, attacked: ImageSet, threat: Threat | None, step: int, loss: float, size: int
) -> Check:
    device = next(model.parameters()).device
    with evaluating(model), torch.no_grad():
        forward = model.bits if isinstance(model, ECOC) else model
        batches = (images.batch(rows)[0].to(device, torch.float32) for rows in torch.arange(len(images)).split(size))
        outputs = torch.cat([forward(pixels) for pixels in batches])
        predicted = (model.decode(outputs) if isinstance(model, ECOC) else outputs).argmax(1).cpu()
        return Check(
            step,
            loss,
            clean_accuracy=_share(predicted == images.labels),
            commonest_share=int(predicted.bincount().max()) / len(images),
            stuck_bits=int(((outputs > 0) == (outputs[0] > 0)).all(0).sum()) if isinstance(model, ECOC) else 0,
            robust_accuracy=_robust_share(model, attacked, threat, device, size) if threat else None,
        )


def _share(flags: Tensor) -> float:
    return int(flags.sum()) / len(flags)


def _robust_share(model: nn.Module, images: ImageSet, threat: Threat, device: torch.device, size: int) -> float:
    pixels, labels = images.batch()
    surface = next(iter(model.surfaces().values())) if isinstance(model, OffersSurfaces) else own_surface(model)
    rows = Rows(pixels.to(device, torch.float32), labels.to(device))
    with frozen(model.modules()):
        return _share(Engine(threat, stream(0), size).run(ATTACK, surface, rows).gap > 0)


def most_robust(history: list[Check]) -> Check:
    return max(reversed(history), key=_merit)


def best_check(history: list[Check]) -> Check:
    """The most robust check, unless the last is about as good. A collapsed model is never robust."""
    best, last = most_robust(history), history[-1]
    return best if _merit(best) > _merit(last) + CLEAR_LEAD else last


def _collapsed(check: Check) -> bool:
    return check.commonest_share > 0.98


def _merit(check: Check) -> float:
    return 0.0 if _collapsed(check) else check.robust_accuracy or 0.0


def diagnose(history: list[Check]) -> list[str]:
    kept, last = best_check(history), history[-1]
    warnings = []
    if _collapsed(last):
        warnings.append(
            f"Training collapsed: at its end, the model gave one class to {last.commonest_share:.0%} of the validation "
            "images. Train for longer, or lower the learning rate or eps."
        )
    elif _merit(last) < _merit(kept) - 0.15 and last.clean_accuracy >= kept.clean_accuracy - 0.05:
        warnings.append(
            f"Catastrophic overfitting: validation robust accuracy fell from {_merit(kept):.0%} to {_merit(last):.0%} "
            "while clean accuracy held. The model learnt to fool its own training attack; raise attack_steps."
        )
    if kept.stuck_bits and not _collapsed(kept):
        warnings.append(f"{kept.stuck_bits} of the code's bits collapsed: each gives one answer for every image.")
    if kept is not last:
        warnings.append(f"The weights of step {kept.step} were kept, as the most robust on validation images.")
    return warnings
