"""Diagnose, then act: from the probes' findings to the guides that are worth trying."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from seawall.auditing.context import AttackContext
from seawall.auditing.guide import Guide
from seawall.auditing.unmasking.probes import ProbePoints, Slope, find_symptoms, is_saturated
from seawall.auditing.unmasking.repaired import Unmasked, unmask
from seawall.auditing.unmasking.skip_solver import SkippedSolver, find_field
from seawall.auditing.unmasking.substitute import train_stand_in
from seawall.models.surfaces import Classifier, Scores, Surface, own_surface

PILOT_POINTS = 12
DRAWS = 8
OWN = "the model's own gradients"


@dataclass(frozen=True)
class Diagnosis:
    guides: list[Guide]  # to try beside the model's own gradients
    surrogates: list[Guide]
    symptoms: dict[str, str]
    differentiable: bool


def own_guide(context: AttackContext) -> Guide:
    return Guide(OWN, own_surface(context.adapter.scores), draws=DRAWS if context.randomised else 1)


def transfer(guide: Classifier, judge: Classifier) -> Surface:
    """Follow one model, and put every point on the way to another, whether or not the first was fooled."""

    def surface(pixels: Tensor, labels: Tensor) -> Scores:
        with torch.no_grad():
            deployed = judge(pixels.detach())
        return Scores(guide(pixels), deployed)

    return surface


def diagnose(context: AttackContext) -> Diagnosis:
    ledger, adapter, own = context.ledger, context.adapter, own_guide(context)
    images = context.open_images()
    images = images[torch.arange(min(PILOT_POINTS, max(2, adapter.batch_size))) % len(images)]
    probes = ProbePoints.around(
        ledger.threat, ledger.origin[images], ledger.labels[images], context.clean[images], context.generator
    )
    slope = probes.slope(own.surface)
    symptoms = find_symptoms(probes, own.surface, slope, context.generator)
    if context.randomised:
        symptoms.pop("wrong", None)

    guides = [Guide(name, surface) for name, surface in adapter.offered().items()]
    if not guides:
        if field := find_field(adapter, probes.points):
            guides = [Guide("the network with its ODE skipped", SkippedSolver(adapter, field), doubt=SKIPPED)]
        guides = _distinct(guides + unmask(adapter, probes.points), probes, slope)
        inner = next(
            (g.surface for g in guides if isinstance(g.surface, Unmasked) and g.surface.inner is not None), None
        )
        if inner and is_saturated(adapter.scores(probes.points)):
            guides = _rank_by(inner, guides, context)
    if "shattered" in symptoms and not context.randomised:
        guides.append(replace(own, name="gradients averaged over noise", draws=DRAWS, jitter=0.2, doubt=NOISY))
    surrogates = [
        Guide(f"surrogate {number}", transfer(surrogate.scores, context.scores))
        for number, surrogate in enumerate(context.surrogates, start=1)
    ]
    guides, surrogates = ([replace(g, draws=max(g.draws, own.draws)) for g in some] for some in (guides, surrogates))
    return Diagnosis(guides, surrogates, symptoms, slope is not None)


SKIPPED = (
    "The model has an ODE block, whose gradients mislead. The attacks went round it, but could not reach the "
    "backbone's own last layer. Pass the backbone as a surrogate."
)
NOISY = "Only an average of rough gradients guided the attacks, so they may have missed counterexamples."
IMITATED = (
    "No gradient of the model was usable. The attacks leant on a stand-in and on black-box search, which are weaker."
)


def stand_in_guide(context: AttackContext) -> Guide:
    surface = transfer(train_stand_in(context), context.scores)
    return replace(own_guide(context), name="a stand-in", surface=surface, doubt=IMITATED)


def _distinct(guides: list[Guide], probes: ProbePoints, own: Slope | None) -> list[Guide]:
    """Those that have a gradient, and one unlike any before it. An honest model has none."""
    seen = [own] if own else []
    kept = []
    for guide in guides:
        slope = probes.slope(guide.surface)
        if (
            slope
            and slope.gradient.any()
            and all((slope.agreement(other) < 0.99).float().mean() > 0.1 for other in seen)
        ):
            seen.append(slope)
            kept.append(guide)
    return kept


def _rank_by(inner: Unmasked, guides: list[Guide], context: AttackContext) -> list[Guide]:
    """Measure progress on the logits inside the model from here on: its own scores show none until they flip."""
    context.scores = inner.scores
    context.clean = context.adapter.batched(inner.scores, context.ledger.origin)
    context.ledger.gap.fill_(torch.inf)
    return [
        replace(guide, surface=own_surface(guide.surface.scores))
        for guide in guides
        if isinstance(guide.surface, Unmasked) and guide.surface.inner is not None
    ]
