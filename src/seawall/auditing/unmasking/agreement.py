"""Whether a guide draws the decision boundary where the deployed model does. It needs the model's labels alone."""

from dataclasses import replace

import torch
from torch import Tensor

from seawall.attacks import losses
from seawall.attacks.engine import Attack, Rows
from seawall.attacks.steps import Cosine
from seawall.auditing.context import AttackContext
from seawall.auditing.guide import Guide
from seawall.auditing.unmasking.probes import ProbePoints
from seawall.models.scores import lead, predictions, without_class
from seawall.models.surfaces import Scores, Surface
from seawall.runtime.rows import unit, where_rows
from seawall.runtime.seeds import seeded, uniform

POINTS, BISECTIONS = 24, 14
# The starts are noisy, so that pixels which are the same in every image count too.
NOISE = 0.3
# An L2 length. Two linear models agree this closely only if their weights have a cosine of about 0.99.
TOLERANCE = 0.03


def agreeing_points(context: AttackContext, probes: ProbePoints, guide: Guide) -> tuple[int, int]:
    """Of some points on the guide's boundary, how many have the model's boundary close by; and how many were tried."""
    rows = torch.arange(POINTS, device=probes.origin.device) % len(probes.origin)
    near = (probes.origin[rows] + NOISE * uniform(probes.origin[rows], probes.generator)).clamp(0, 1)
    probes = replace(probes, points=near, labels=probes.labels[rows], targets=probes.targets[rows])
    labels = _read(probes, guide.surface, near).guide.argmax(1)
    probes = replace(probes, labels=labels)

    def alone(pixels: Tensor, labels: Tensor) -> Scores:
        scores = guide.surface(pixels, labels).guide
        return Scores(scores, scores)

    whole = context.threat.whole_box(context.adapter.pixels)
    attack = Attack(losses.margin, Cosine(0.1), steps=30, draws=guide.draws)
    far = context.run_engine(attack, alone, Rows(near, labels), whole).point
    for _ in range(BISECTIONS):
        middle = (near + far) / 2
        crossed = lead(_read(probes, guide.surface, middle).guide, labels) < 0
        near, far = where_rows(crossed, near, middle), where_rows(crossed, middle, far)
    probes = replace(
        probes, points=far, targets=without_class(_read(probes, guide.surface, far).guide, labels).argmax(1)
    )
    gradient = probes.slope(guide.surface).gradient
    # Half precision blurs the boundary itself.
    length = TOLERANCE + 2 * probes.precision * context.adapter.pixels**0.5
    step = length * unit(gradient)
    inside, outside = (
        predictions(_read(probes, guide.surface, (far + way * step).clamp(0, 1)).deployed) for way in (-1, 1)
    )
    return int(((inside == labels) & (outside != labels)).sum()), POINTS


def _read(probes: ProbePoints, surface: Surface, points: Tensor) -> Scores:
    parts = []
    for batch in zip(points.split(probes.batch_size), probes.labels.split(probes.batch_size), strict=True):
        with seeded(0):
            parts.append(surface(*batch))
    return Scores(*map(torch.cat, zip(*parts, strict=True)))
