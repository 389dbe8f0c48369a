"""Checks on the model's plain behaviour, which no attack needs to run for."""

import torch
from torch import Tensor

from seawall.auditing.context import Record
from seawall.auditing.unmasking.probes import Steadiness, measure_steadiness
from seawall.models.adapter import ModelAdapter
from seawall.models.scores import NO_CLASS

# With fewer images, one prediction for all of them, or a low accuracy, may be chance.
ENOUGH_IMAGES = 10


def check_steadiness(adapter: ModelAdapter, pixels: Tensor, record: Record) -> Steadiness:
    pixels = pixels[: max(1, adapter.batch_size // 2)].to(adapter.device)
    steadiness = measure_steadiness(adapter.deployed, pixels, torch.finfo(adapter.dtype).eps)
    if steadiness.randomised:
        record.find(
            "randomised",
            "The model is randomised: two calls on one image give different scores. Gradients were averaged over "
            "several draws, and each image was scored on a fresh draw.",
        )
    if steadiness.batch_dependent:
        record.find(
            "batch mates",
            "The model's output for an image depends on its batch mates, so its accuracy depends on how images are "
            f"batched. The images were scored in order, in batches of up to {adapter.batch_size}.",
            doubt=True,
        )
    return steadiness


def check_verdicts(predicted: Tensor, labels: Tensor, classes: int, nan_images: int, record: Record) -> None:
    if nan_images:
        words = f"The model's scores were NaN for {nan_images} of {len(labels)} images, clean or perturbed."
        record.find("nan", f"{words} None of those counts as robust, or as correct where the clean scores were NaN.")
    accuracy, chance = float((predicted == labels).float().mean()), 1 / classes
    if len(labels) >= ENOUGH_IMAGES and accuracy < chance + min(0.1, 2 * chance):
        record.find(
            "chance",
            f"Clean accuracy is {accuracy:.1%}, near chance. Check the preprocessing (the mean and std options, and "
            "the channel order), and that the labels follow the model's class order.",
        )
    constant = len(predicted.unique()) == 1 and predicted[0] != NO_CLASS
    if constant and len(labels) >= ENOUGH_IMAGES and accuracy < 0.9:
        record.find(
            "collapse",
            f"The model has collapsed: it predicts class {int(predicted[0])} for every image. Its robust accuracy only "
            "measures that class's share of the images, and is not robustness.",
            doubt=True,
        )
    if record.cut_short:
        words = "The audit was cut short by its time budget. Its breaks are valid, but a full audit may find more."
        record.find("cut short", words, doubt=True)
