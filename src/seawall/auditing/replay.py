"""Putting an audit's stored points to the model again."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from seawall.auditing.evidence import Evidence
from seawall.auditing.journal import Journal
from seawall.auditing.models import Models
from seawall.auditing.question import Question
from seawall.auditing.randomised import as_asked, draw_afresh
from seawall.auditing.result import AuditResult
from seawall.data.images import as_floats
from seawall.models.adapter import ModelAdapter
from seawall.models.behaviour import tolerance
from seawall.models.scores import NO_CLASS, class_score
from seawall.runtime.seeds import stream
from seawall.threats.threat import ROUNDING_SLACK

# A model that rounds, or gives labels alone, shows no near tie in its scores. It is shown the point again with each
# pixel moved by this much, which is a 400th of an 8-bit level.
NUDGE, NUDGES = 1e-5, 4
# The audit's own draws have other keys.
DRAW_KEY = 4


@dataclass(frozen=True)
class Replay:
    """`evidence` has the model's answers now, but the stored ones where the two differ only by rounding."""

    evidence: Evidence
    close_calls: int


def replay(adapter: ModelAdapter, result: AuditResult) -> Replay:
    stored = result.evidence
    clean = [
        _answers(adapter, result.question, as_floats(result.original[rows]), stored.clean_predictions[rows])
        for rows in _runs(adapter, result.images)
    ]
    attacked = [
        _answers(adapter, result.question, result.example_images(rows), stored.examples.predictions[rows])
        for rows in _runs(adapter, len(stored.examples.image))
    ]
    answers = torch.tensor([answer for some, _ in clean + attacked for answer in some])
    examples = replace(stored.examples, predictions=answers[result.images :])
    return Replay(
        replace(stored, clean_predictions=answers[: result.images], examples=examples),
        close_calls=sum(close for _, close in clean + attacked),
    )


def count_outside(adapter: ModelAdapter, result: AuditResult) -> int:
    """How many stored points lie outside the smallest threat that they count for."""
    evidence, count = result.evidence, 0
    for rows in _runs(adapter, len(evidence.examples.image)):
        origin, points = as_floats(result.original[evidence.examples.image[rows]]), result.example_images(rows)
        outside = ~result.threat.reaches(evidence.sizes[rows])
        for threat in evidence.threats:
            inside = threat.scaled(1 + ROUNDING_SLACK).contains(origin, points)
            outside |= threat.reaches(evidence.sizes[rows]) & ~inside
        count += int(outside.sum())
    if evidence.randomised:
        within = [threat.reaches(evidence.sizes[_rows_at(result, at)]) for at, threat in enumerate(evidence.threats)]
        count = max(count, int((~torch.cat(within)).sum()))
    return count


def redraw(models: Models, result: AuditResult) -> Tensor:
    """A randomised model's fresh draws at the stored points, in the form of `Evidence.draws`."""
    adapter, evidence, parts = models.adapter, result.evidence, []
    journal = Journal((result.seed,), adapter.counter, adapter.device, None)
    for number, rows in enumerate(_runs(adapter, result.images)):
        points = [as_floats(result.original[rows])]
        for at, threat in enumerate(evidence.threats):
            if evidence.randomised:
                points.append(result.example_images(_rows_at(result, at)[rows]))
            else:
                points.append(result.attacked_images(rows, threat))
        keys = result.seed, number, DRAW_KEY
        clean, *attacked = (
            draw_afresh(models, result.question, journal, one.to(adapter.device), keys).cpu() for one in points
        )
        roles = result.question.of_images(rows).roles(result.labels[rows], adapter.classes)
        drawn = [clean, *(as_asked(one, clean, result.labels[rows], roles) for one in attacked)]
        parts.append(torch.stack(drawn, dim=1) == result.labels[rows, None, None])
    return torch.cat(parts)


def _rows_at(result: AuditResult, radius: int) -> Tensor:
    """A randomised model's examples for one eps. Each image has one for each, from the smallest up."""
    return result.evidence.examples.image.argsort(stable=True).view(result.images, -1)[:, radius]


def _runs(adapter: ModelAdapter, count: int) -> tuple[Tensor, ...]:
    return torch.arange(count).split(adapter.rows_per_run) if count else ()


def _answers(adapter: ModelAdapter, question: Question, points: Tensor, stored: Tensor) -> tuple[list[int], int]:
    """The class of each point, and how many got their stored class only within rounding."""
    points, stored = points.to(adapter.device), stored.to(adapter.device)
    scores = adapter.deployed(points)
    answers = question.answers(scores)
    differs = answers != stored
    gap = class_score(scores, answers.clamp_min(0)) - class_score(scores, stored.clamp_min(0))
    close = differs & (stored != NO_CLASS) & (gap <= tolerance(adapter, scores))
    generator = stream(0)
    for _ in range(NUDGES):
        nudge = NUDGE * torch.randn(points.shape[1:], generator=generator).sign().to(points)
        for change in nudge, -nudge:
            if len(rows := (differs & ~close).nonzero()[:, 0]):
                close[rows] = question.answers(adapter.deployed((points[rows] + change).clamp(0, 1))) == stored[rows]
    return torch.where(close, stored, answers).tolist(), int(close.sum())
