"""From probes of the model's gradients to the guides that are worth trying, and the evidence for trusting one."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from seawall.auditing.context import AttackContext
from seawall.auditing.controls import by_progress
from seawall.auditing.guide import Guide, Transfer
from seawall.auditing.randomised import GRADIENT_DRAWS
from seawall.auditing.unmasking.agreement import agreeing_points
from seawall.auditing.unmasking.float_copy import FloatCopy, is_quantised
from seawall.auditing.unmasking.pixel_rounding import find_rounding
from seawall.auditing.unmasking.probes import ProbePoints, Slope, find_symptom, predicts_a_step, tied_share
from seawall.auditing.unmasking.repaired import find_repairs
from seawall.auditing.unmasking.skip_solver import SkippedSolver, find_field
from seawall.models.behaviour import tolerance
from seawall.models.offered import offered_surfaces
from seawall.models.surfaces import Surface, own_surface

PROBE_POINTS, FEW_POINTS = 12, 6
# Rounding to 8 bits leaves about 1e-5 of an image's variance unexplained.
NEARLY_EXACT, EXACT = 1e-4, 1e-10
LEAST_AGREEMENT = 0.85

APPROXIMATED = (
    "A step of the model that changes its data, such as rounding or compression, has no usable gradient and was "
    "taken as the identity. An attack built for that step may do better."
)
SKIPPED = (
    "The model has an ODE block, whose gradients mislead. The attacks went round it, but could not reach the "
    "backbone's own last layer. Pass the backbone as a surrogate."
)


@dataclass(frozen=True)
class Candidate:
    guide: Guide
    is_inside: bool = False  # made from the model's own computation, and so kept only if its gradient differs
    grades: bool = False  # its scores are class scores that can stand for the model's
    unexplained: float = 0.0
    caveat: str = ""  # why no probe could make it trusted


@dataclass(frozen=True)
class Diagnosis:
    symptom: str  # what is wrong with the model's own gradients, if anything
    guides: list[Guide]  # the model's own first, where it has a gradient
    trusted: Guide | None  # one whose gradients the evidence supports
    evidence: str
    saturated: bool  # the model's scores cannot show an attack's progress
    grader: Guide | None = None  # one whose scores can
    rounding: float | None = None  # the offset of the model's rounding of its input to 8 bits
    notes: dict[str, str] = field(default_factory=dict)


def own_guide(context: AttackContext) -> Guide:
    draws = GRADIENT_DRAWS if context.behaviour.randomised else 1
    return Guide("the model's own gradients", own_surface(context.adapter.scores), draws=draws)


def choose_probes(context: AttackContext) -> ProbePoints:
    """Spread from the open image that the attacks have moved least to the one that they have moved most."""
    ordered = by_progress(context)
    images = ordered[torch.linspace(0, len(ordered) - 1, PROBE_POINTS).round().long()]
    origin, labels = context.origin[images], context.labels[images]
    return ProbePoints(
        threat=context.threat,
        origin=origin,
        points=context.threat.scaled(0.5).sample(origin, context.generator).clamp(0.002, 0.998),
        labels=labels,
        targets=context.rivals(context.clean[images], images, 1)[0],
        batch_size=context.batch_size,
        precision=context.adapter.precision,
        draws=1 if context.behaviour.follows_seed else 4 * GRADIENT_DRAWS,
        generator=context.generator,
    )


def examine(context: AttackContext, probes: ProbePoints, guide: Guide) -> tuple[Slope | None, str]:
    """A guide's slope, and its symptom. One that fails has no slope."""
    with context.tolerating(guide.name):
        if not context.has_failed(guide):
            slope = probes.slope(guide.surface)
            return slope, find_symptom(probes, guide.surface, slope)
    return None, "The model cannot be differentiated: asking it for a gradient fails."


def diagnose(context: AttackContext) -> Diagnosis:
    probes, own = choose_probes(context), own_guide(context)
    slope, symptom = examine(context, probes, own)
    candidates = _distinct(context, probes, slope, _candidates(context, probes, own))
    guides = [candidate.guide for candidate in candidates]
    if slope and not slope.flat.all():
        guides.insert(0, own)
        if symptom and not context.behaviour.randomised:
            guides.append(replace(own, name="gradients averaged over noise", draws=GRADIENT_DRAWS, jitter=0.2))
    notes = {}
    if slope and slope.damaged:
        words = f"The gradient had NaN or infinite entries at {slope.damaged} of {PROBE_POINTS} probed points."
        notes["damaged"] = f"{words} Those entries were taken as zero."

    ties = tied_share(context.clean)
    stalled = bool(slope and slope.flat.any()) or ties * len(context.clean) >= max(2, 0.01 * len(context.clean))
    inner = next((candidate.guide for candidate in candidates if candidate.grades and candidate.is_inside), None)
    if not symptom:
        evidence = f"At {PROBE_POINTS} probed points, the model's gradients are steady, and match finite differences."
        return Diagnosis("", guides, own, evidence, saturated=False, grader=inner if stalled else None, notes=notes)

    rounding = find_rounding(probes, own.surface) if any(one.unexplained > EXACT for one in candidates) else None
    trusted, evidence = _find_trusted(context, probes, candidates, rounding is not None)
    saturated = ties > 0.5
    grader = trusted.guide if trusted and trusted.grades and (saturated or trusted.is_inside) else None
    if not grader and stalled:
        grader = inner
    return Diagnosis(symptom, guides, trusted.guide if trusted else None, evidence, saturated, grader, rounding, notes)


def _candidates(context: AttackContext, probes: ProbePoints, own: Guide) -> list[Candidate]:
    adapter, few = context.adapter, probes.points[: min(FEW_POINTS, probes.batch_size)]

    def guide(name: str, surface: Surface) -> Guide:
        return replace(own, name=name, surface=surface)

    found = []
    if is_quantised(adapter):
        copy = Transfer(own_surface(FloatCopy(adapter)), adapter.scores)
        found.append(Candidate(guide("a float copy of the int8 model", copy), grades=True))
    for repair in find_repairs(adapter, probes.points[: probes.batch_size] if context.behaviour.randomised else few):
        found.append(
            Candidate(
                guide(repair.name, repair.surface),
                is_inside=True,
                grades=repair.surface.inner is not None,
                unexplained=repair.unexplained,
                caveat=APPROXIMATED if repair.unexplained > NEARLY_EXACT else "",
            )
        )
    offered = offered_surfaces(adapter, context.report_failure)
    found += [
        Candidate(guide(name, _with_checked_scores(context, surface, few, probes.labels)))
        for name, surface in offered.items()
    ]
    if field := find_field(adapter, few):
        found.append(
            Candidate(guide("the network with its ODE skipped", SkippedSolver(adapter, field)), True, caveat=SKIPPED)
        )
    for number, surrogate in enumerate(context.surrogates, start=1):
        transfer = Transfer(own_surface(surrogate.scores), adapter.scores)
        found.append(Candidate(guide(f"surrogate {number}", transfer), grades=True))
    return found


def _with_checked_scores(context: AttackContext, surface: Surface, points: Tensor, labels: Tensor) -> Surface:
    """An offered surface also reports the model's scores, which saves a pass. That is believed only if they match."""
    expected = context.adapter.scores(points[:2])
    try:
        error = (surface(points[:2], labels[: len(expected)]).deployed - expected).abs().max()
    except Exception:  # it will fail again when it is probed, and be dropped with a finding
        return surface
    return surface if error <= 10 * tolerance(context.adapter, expected) else Transfer(surface, context.adapter.scores)


def _distinct(
    context: AttackContext, probes: ProbePoints, own: Slope | None, candidates: list[Candidate]
) -> list[Candidate]:
    """Those that work. One from inside the model must also show something that none before it does."""
    seen = [own] if own else []
    kept = []
    for candidate in candidates:
        with context.tolerating(candidate.guide.name):
            slope = probes.slope(candidate.guide.surface, probes.points[:FEW_POINTS])
            if not candidate.is_inside:
                kept.append(candidate)
            elif not slope.flat.all() and all(_shows_more(slope, other) for other in seen):
                seen.append(slope)
                kept.append(candidate)
    return kept


def _shows_more(slope: Slope, other: Slope) -> bool:
    """Whether its gradient differs somewhere, or its scores have fewer ties."""
    fewer_ties = tied_share(slope.scores) < tied_share(other.scores[: len(slope.scores)])
    return fewer_ties or bool((slope.agreement(other) < 0.99).any())


def _find_trusted(
    context: AttackContext, probes: ProbePoints, candidates: list[Candidate], rounds_pixels: bool
) -> tuple[Candidate | None, str]:
    """The first guide that passes the model's own probes and follows the deployed model, with the evidence."""
    reasons = []
    for candidate in candidates:
        with context.tolerating(candidate.guide.name):
            passed, words = _test_guide(context, probes, candidate, rounds_pixels)
            if passed:
                return candidate, words
            reasons.append(words)
    return None, " ".join(dict.fromkeys(reasons)) or "No other guide was found."


def _test_guide(
    context: AttackContext, probes: ProbePoints, candidate: Candidate, rounds_pixels: bool
) -> tuple[bool, str]:
    guide = candidate.guide
    if candidate.caveat:
        return False, candidate.caveat
    slope, symptom = examine(context, probes, guide)
    if slope is None or symptom:
        return False, f'The guide "{guide.name}" fails the same probes.'
    if candidate.unexplained > EXACT and not rounds_pixels and not predicts_a_step(probes, guide.surface):
        return False, APPROXIMATED
    if torch.equal(slope.scores, slope.deployed):
        return True, f'The guide "{guide.name}" has the model\'s own scores, and gradients that pass the same probes.'
    agreeing, tried = agreeing_points(context, probes, guide)
    words = f'The guide "{guide.name}" has the model\'s decision boundary at {agreeing} of {tried} probed points.'
    return agreeing >= LEAST_AGREEMENT * tried, words
