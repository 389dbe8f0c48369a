"""Counterexamples as pictures."""

import io
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from seawall.auditing.result import AuditResult
from seawall.data.images import as_floats
from seawall.report.tables import Table
from seawall.runtime import storage
from seawall.runtime.errors import InputError

SHOWN = 12


@dataclass(frozen=True)
class Example:
    index: int
    label: str
    wrong_label: str
    image: bytes
    perturbation: bytes
    adversarial: bytes


def as_png(pixels: Tensor) -> bytes:
    """(channels, height, width) in [0, 1]."""
    levels = (pixels * 255).round().clamp(0, 255).byte()
    file = io.BytesIO()
    Image.fromarray((levels.permute(1, 2, 0) if len(levels) == 3 else levels[0]).numpy()).save(file, "png")
    return file.getvalue()


def examples(result: AuditResult) -> list[Example]:
    """The first break of each class, then the second of each, and so on."""
    broken = result.broken.nonzero()[:, 0]
    labels = result.labels[broken]
    turn = torch.zeros_like(labels)
    for label in labels.unique():
        turn[labels == label] = torch.arange(int((labels == label).sum()))
    return [_example(result, index) for index in broken[turn.argsort(stable=True)[:SHOWN]].tolist()]


def save_images(result: AuditResult, folder: Path) -> int:
    """Write the counterexamples that an 8-bit file keeps whole, in a folder for each true class. Returns how many."""
    if result.adversarial.shape[1] not in (1, 3):
        raise InputError("Only images with 1 or 3 channels can be saved as PNG.")
    rows = []
    for index in (result.broken & result.eight_bit).nonzero()[:, 0].tolist():
        label, predicted = int(result.labels[index]), int(result.adversarial_predictions[index])
        # Numbers alone, since a class's name may be no name for a file.
        file = f"{label}/{index}.png"
        storage.write_atomically(folder / file, as_png(result.adversarial[index]))
        rows.append((file, result.class_names[label], result.class_names[predicted] if predicted >= 0 else ""))
    storage.write_atomically(folder / "index.csv", Table(("file", "class", "classified as"), rows).csv())
    return len(rows)


def _example(result: AuditResult, index: int) -> Example:
    image, adversarial = as_floats(result.original[index]), result.adversarial[index]
    change, predicted = adversarial - image, int(result.adversarial_predictions[index])
    return Example(
        index,
        result.class_names[int(result.labels[index])],
        result.class_names[predicted] if predicted >= 0 else "NaN scores",
        *map(as_png, (image, 0.5 + change / (2 * change.abs().max().clamp_min(1e-12)), adversarial)),
    )
