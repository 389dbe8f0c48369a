"""Diagnose, then act: from the probes' findings to the guides that are worth trying."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from seawall.core.surface import Classifier, Scores, Surface, own_surface
from seawall.evaluation.campaign import Campaign, Guide
from seawall.evaluation.probes import Pilot, Slope, find_symptoms, is_saturated
from seawall.evaluation.skip_solver import SkippedSolver, find_field
from seawall.evaluation.stand_in import train_stand_in
from seawall.evaluation.unmask import Unmasked, unmask

PILOT_POINTS = 12
DRAWS = 8
OWN = "the model's own gradients"


@dataclass(frozen=True)
class Diagnosis:
    guides: list[Guide]  # to try beside the model's own gradients
    surrogates: list[Guide]
    symptoms: dict[str, str]
    differentiable: bool


def own_guide(campaign: Campaign) -> Guide:
    return Guide(OWN, own_surface(campaign.subject.scores), draws=DRAWS if campaign.randomised else 1)


def transfer(guide: Classifier, judge: Classifier) -> Surface:
    """Follow one model, and put every point on the way to another, whether or not the first was fooled."""

    def surface(pixels: Tensor, labels: Tensor) -> Scores:
        with torch.no_grad():
            deployed = judge(pixels.detach())
        return Scores(guide(pixels), deployed)

    return surface


def diagnose(campaign: Campaign) -> Diagnosis:
    ledger, subject, own = campaign.ledger, campaign.subject, own_guide(campaign)
    images = campaign.open_images()
    images = images[torch.arange(min(PILOT_POINTS, max(2, subject.batch_size))) % len(images)]
    pilot = Pilot.around(
        ledger.threat, ledger.origin[images], ledger.labels[images], campaign.clean[images], campaign.generator
    )
    slope = pilot.slope(own.surface)
    symptoms = find_symptoms(pilot, own.surface, slope, campaign.generator)
    if campaign.randomised:
        symptoms.pop("wrong", None)

    guides = [Guide(name, surface) for name, surface in subject.offered().items()]
    if not guides:
        if field := find_field(subject, pilot.points):
            guides = [Guide("the network with its ODE skipped", SkippedSolver(subject, field), doubt=SKIPPED)]
        guides = _distinct(guides + unmask(subject, pilot.points), pilot, slope)
        inner = next(
            (g.surface for g in guides if isinstance(g.surface, Unmasked) and g.surface.inner is not None), None
        )
        if inner and is_saturated(subject.scores(pilot.points)):
            guides = _rank_by(inner, guides, campaign)
    if "shattered" in symptoms and not campaign.randomised:
        guides.append(replace(own, name="gradients averaged over noise", draws=DRAWS, jitter=0.2, doubt=NOISY))
    surrogates = [
        Guide(f"surrogate {number}", transfer(surrogate.scores, campaign.scores))
        for number, surrogate in enumerate(campaign.surrogates, start=1)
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


def stand_in_guide(campaign: Campaign) -> Guide:
    surface = transfer(train_stand_in(campaign), campaign.scores)
    return replace(own_guide(campaign), name="a stand-in", surface=surface, doubt=IMITATED)


def _distinct(guides: list[Guide], pilot: Pilot, own: Slope | None) -> list[Guide]:
    """Those that have a gradient, and one unlike any before it. An honest model has none."""
    seen = [own] if own else []
    kept = []
    for guide in guides:
        slope = pilot.slope(guide.surface)
        if (
            slope
            and slope.gradient.any()
            and all((slope.agreement(other) < 0.99).float().mean() > 0.1 for other in seen)
        ):
            seen.append(slope)
            kept.append(guide)
    return kept


def _rank_by(inner: Unmasked, guides: list[Guide], campaign: Campaign) -> list[Guide]:
    """Measure progress on the logits inside the model from here on: its own scores show none until they flip."""
    campaign.scores = inner.scores
    campaign.clean = campaign.subject.batched(inner.scores, campaign.ledger.origin)
    campaign.ledger.gap.fill_(torch.inf)
    return [
        replace(guide, surface=own_surface(guide.surface.scores))
        for guide in guides
        if isinstance(guide.surface, Unmasked) and guide.surface.inner is not None
    ]
