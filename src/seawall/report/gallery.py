"""Counterexamples as pictures."""

import io
import math
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from seawall.auditing.result import AuditResult
from seawall.data.images import as_floats
from seawall.report.classes import answer_name, class_rows
from seawall.runtime.seeds import normal, stream
from seawall.threats.threat import Threat

SHOWN, BUDGETS_SHOWN = 12, 5


@dataclass(frozen=True)
class Example:
    index: int
    label: str
    wrong_label: str
    size: float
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
    threats = [threat for threat in result.evidence.threats if result.point_at(threat).breaks]
    found = {threat.eps: _examples(result, threat, max(1, SHOWN // len(threats))) for threat in threats}
    return {eps: examples for eps, examples in found.items() if examples}


def budgets(result: AuditResult, image: int) -> list[tuple[Threat, bytes]]:
    """One image as it is, and under a random change as large as each of a few threats allows."""
    origin = as_floats(result.original[image : image + 1])
    heading, threats = normal(origin, stream(0)), result.threats
    some = [result.threat.scaled(0), *threats[:: -math.ceil(len(threats) / BUDGETS_SHOWN)][::-1]]
    return [(threat, as_png(threat.leap(origin, origin, heading, 1.0)[0])) for threat in some]


def _examples(result: AuditResult, threat: Threat, count: int) -> list[Example]:
    """Only those that are still errors as 8-bit pictures. A randomised model has none such, and shows its others.

    With no eps, the nearest come first. Otherwise the first break of each class does, from the weakest class up.
    """
    evidence = result.evidence
    rows = evidence.example_at(threat)[evidence.correct & ~evidence.standing(threat)]
    rows = rows if evidence.randomised else rows[evidence.examples.eight_bit[rows]]
    images = evidence.examples.image[rows]
    order, labels, classes = result.distance[images], evidence.labels[images], class_rows(result)
    for place, row in enumerate(classes if result.has_eps else ()):
        order[labels == row.label] = place + len(classes) * torch.arange(int((labels == row.label).sum())).double()
    return [_example(result, row) for row in rows[order.argsort(stable=True)[:count]]]


def _example(result: AuditResult, row: Tensor) -> Example:
    examples = result.evidence.examples
    index = int(examples.image[row])
    image, adversarial = as_floats(result.original[index]), result.example_images(row[None])[0]
    change = adversarial - image
    return Example(
        index=index,
        label=result.class_names[int(result.labels[index])],
        wrong_label=answer_name(result, int(examples.predictions[row])),
        size=float(result.threat.size(change[None].double())),
        image=as_png(image),
        perturbation=as_png(0.5 + change / (2 * change.abs().max().clamp_min(1e-12))),
        adversarial=as_png(adversarial),
    )
