"""The audit's own protocol: attack, probe the gradients, search with the guides that work, and check the search."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from seawall.attacks import losses
from seawall.attacks.engine import Attack, Rows, StepRule
from seawall.attacks.steps import Cosine, EightBit
from seawall.auditing import checks, controls, proving
from seawall.auditing.checks import Check, verdict
from seawall.auditing.context import AttackContext
from seawall.auditing.guide import Graded, Guide, Transfer
from seawall.auditing.randomised import RandomisedContext, attack_expectation
from seawall.auditing.search.allocator import allocate, first_attack
from seawall.auditing.search.effort import EFFORTS
from seawall.auditing.unmasking.black_box import search_labels, search_scores
from seawall.auditing.unmasking.diagnosis import Diagnosis, diagnose, own_guide
from seawall.auditing.unmasking.pixel_rounding import AcrossRounding
from seawall.auditing.unmasking.substitute import train_substitutes
from seawall.models.scores import lead, without_class
from seawall.models.surfaces import own_surface

PROBES = "probes"


@dataclass(frozen=True)
class Extras:
    """What an effort spends on the models that need more than the usual search."""

    steps: int  # of each attack over a model's draws, or across its rounding
    targets: int  # for each image, in those attacks
    substitute_rounds: int
    queries: int  # for each standing image, without gradients


EXTRAS = {
    "quick": Extras(steps=6, targets=4, substitute_rounds=4, queries=500),
    "standard": Extras(steps=10, targets=9, substitute_rounds=8, queries=1200),
    "thorough": Extras(steps=25, targets=14, substitute_rounds=16, queries=8000),
}


@dataclass(frozen=True)
class Seawall:
    name: ClassVar[str] = "seawall"

    def __call__(self, context: AttackContext, effort: str) -> list[Check]:
        context.progress.expect(EFFORTS[effort].usual_passes)
        own = own_guide(context)
        found: list[Check] = []
        if not isinstance(context, RandomisedContext):
            proving.try_intervals(context)
            first_attack(context, own)
            proving.prove_by_bounds(context)
        best = own
        if context.is_unfinished():
            with context.stage(PROBES):
                diagnosis = diagnose(context)
            best, found = _search(context, own, diagnosis, effort)
        with context.stage("rounding to 8 bits"):
            _find_eight_bit_forms(context, best)
        return [verdict(checks.FULL_PROTOCOL, True, "It looks for masked gradients, and adapts its attacks."), *found]


def _search(context: AttackContext, own: Guide, diagnosis: Diagnosis, effort: str) -> tuple[Guide, list[Check]]:
    """The best guide, and the checks on the search."""
    extras, guides, grader = EXTRAS[effort], diagnosis.guides, diagnosis.grader
    for kind, words in diagnosis.notes.items():
        context.log.add_finding(kind, words)
    if not diagnosis.trusted:
        with context.stage("training substitutes"):
            trained = train_substitutes(context, diagnosis.saturated, extras.substitute_rounds)
        added = [
            replace(own, name=name, surface=Transfer(own_surface(model), context.scores))
            for name, model in trained.items()
        ]
        guides, grader = [*guides, *added], grader or (added[-1] if diagnosis.saturated else None)
    if grader:
        with context.stage(PROBES), context.tolerating(grader.name):
            context, guides = _graded_by(context, grader, guides)

    if isinstance(context, RandomisedContext):
        ranked = attack_expectation(context, [*guides, replace(guides[0], blurred=True)], extras.steps, extras.targets)
    else:
        ranked = allocate(context, guides, EFFORTS[effort])
    trusted = next((guide for guide in guides if diagnosis.trusted and guide.name == diagnosis.trusted.name), None)
    if diagnosis.rounding is not None:
        with context.stage("across the rounding of the pixels"):
            _aim_at_rivals(context, ranked[0], AcrossRounding(Cosine(1.0), diagnosis.rounding), extras)
    for guide in guides if diagnosis.saturated and not trusted else ():
        # With no true measure of progress, the allocator may have passed over the best guide.
        with context.stage(f"transfer from {guide.name}"):
            _aim_at_rivals(context, guide, Cosine(1.0), extras)

    found = [_gradient_check(context, diagnosis, trusted, ranked[0])]
    if context.is_unfinished():
        with context.stage(PROBES):
            found += [
                controls.large_budget(context, ranked),
                controls.gradient_free(context, own),
            ]
    if context.is_unfinished() and any(check.casts_doubt for check in found):
        if diagnosis.saturated and not context.behaviour.randomised:
            search_labels(context, ranked[0], extras.queries)
        else:
            search_scores(context, own, extras.queries)
    with context.stage("final verdicts"):
        context.submit_close_calls()
    return ranked[0], found


def _graded_by(context: AttackContext, grader: Guide, guides: list[Guide]) -> tuple[AttackContext, list[Guide]]:
    """Measure progress on one guide's scores from here on."""
    few = slice(min(16, context.batch_size))
    scores = grader.surface(context.origin[few], context.labels[few]).guide
    graded = Graded(grader.surface, scale=float(lead(scores, scores.argmax(1)).nan_to_num(0).mean().clamp_min(1e-12)))
    others = [replace(guide, surface=Transfer(guide.surface, graded.scores)) for guide in guides if guide != grader]
    return context.measured_by(graded.scores), [replace(grader, surface=graded), *others]


def _aim_at_rivals(context: AttackContext, guide: Guide, rule: StepRule, extras: Extras) -> None:
    rivals = without_class(context.clean.nan_to_num(), context.labels)
    for targets in rivals.topk(min(extras.targets, rivals.shape[1] - 1), dim=1).indices.T:
        images = context.open_images()
        context.run(Attack(losses.margin, rule, extras.steps), guide, images, targets[images])


def _gradient_check(context: AttackContext, diagnosis: Diagnosis, trusted: Guide | None, best: Guide) -> Check:
    if trusted is None:
        words = f'The attacks relied on "{best.name}" and on black-box search, and may have missed counterexamples.'
        return verdict(checks.GRADIENTS, False, f"{diagnosis.symptom} {diagnosis.evidence} {words}")
    if context.has_failed(trusted) or (not diagnosis.symptom and context.state.diverged):
        return verdict(
            checks.GRADIENTS, False, f'The guide "{trusted.name}" passed the probes, but failed in the search.'
        )
    words = f"{diagnosis.symptom} {diagnosis.evidence}".strip()
    if diagnosis.symptom:
        context.log.add_finding("masked", words)
    return verdict(checks.GRADIENTS, True, words)


def _find_eight_bit_forms(context: AttackContext, guide: Guide) -> None:
    """Push the breaks that need float pixels a little further, on the 8-bit grid."""
    threat, (images, points) = context.threat, context.ledger.float_only(context.threat)
    for rows in context.in_runs(torch.arange(len(images), device=images.device)):
        origin = context.origin[images[rows]]
        start = threat.snap(origin, points[rows])
        possible = threat.contains(origin, start) & (start != origin).flatten(1).any(1)
        some, attack = images[rows][possible], Attack(losses.margin, EightBit(Cosine(0.5)), steps=5, blur=0.3)
        work = Rows(origin[possible], context.labels[some], start=start[possible])
        if len(some) and (outcome := context.attempt(attack, guide, work)):
            context.ledger.submit_eight_bit(threat, some, outcome.point, wanted=outcome.gap < 0)
