"""Counterexamples as pictures."""

import io
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from seawall.auditing.result import AuditResult
from seawall.data.images import as_floats
from seawall.threats.threat import Threat

SHOWN = 12


@dataclass(frozen=True)
class Example:
    index: int
    label: str
    wrong_label: str
    eight_bit: bool
    image: bytes
    perturbation: bytes
    adversarial: bytes


def as_png(pixels: Tensor) -> bytes:
    """(channels, height, width) in [0, 1]."""
    levels = (pixels * 255).round().clamp(0, 255).byte()
    file = io.BytesIO()
    Image.fromarray((levels.permute(1, 2, 0) if len(levels) == 3 else levels[0]).numpy()).save(file, "png")
    return file.getvalue()


def galleries(result: AuditResult) -> dict[float, list[Example]]:
    """Some counterexamples for each eps that has any. The radii share one allowance of pictures."""
    evidence = result.evidence
    threats = [threat for threat, point in zip(evidence.threats, result.curve, strict=True) if point.breaks]
    return {threat.eps: _examples(result, threat, max(1, SHOWN // len(threats))) for threat in threats}


def answer_name(result: AuditResult, predicted: int) -> str:
    return result.class_names[predicted] if predicted >= 0 else "NaN scores"


def _examples(result: AuditResult, threat: Threat, count: int) -> list[Example]:
    """The first break of each class, then the second of each, and so on. The 8-bit ones come first."""
    evidence = result.evidence
    broken = evidence.correct & ~evidence.standing(threat)
    rows, labels = evidence.example_at(threat)[broken], evidence.labels[broken]
    turn = torch.zeros_like(labels)
    for label in labels.unique():
        turn[labels == label] = torch.arange(int((labels == label).sum()))
    turn[~evidence.examples.eight_bit[rows]] += len(rows)
    return [_example(result, row) for row in rows[turn.argsort(stable=True)[:count]]]


def _example(result: AuditResult, row: Tensor) -> Example:
    examples = result.evidence.examples
    index = int(examples.image[row])
    image, adversarial = as_floats(result.original[index]), result.example_images(row[None])[0]
    change = adversarial - image
    return Example(
        index=index,
        label=result.class_names[int(result.labels[index])],
        wrong_label=answer_name(result, int(examples.predictions[row])),
        eight_bit=bool(examples.eight_bit[row]),
        image=as_png(image),
        perturbation=as_png(0.5 + change / (2 * change.abs().max().clamp_min(1e-12))),
        adversarial=as_png(adversarial),
    )
