"""The audit's own protocol: attack, probe the gradients, search with the guides that work, and check the search."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from seawall.attacks import losses
from seawall.attacks.engine import Attack, StepRule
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
from seawall.models.scores import lead
from seawall.models.surfaces import own_surface
from seawall.runtime.rows import per_row

PROBES, ROUNDING = "probes", "rounding to 8 bits"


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
class Guidance:
    """The guides to search with, and a context that measures progress on their scale."""

    context: AttackContext
    guides: list[Guide]
    diagnosis: Diagnosis


@dataclass(frozen=True)
class Seawall:
    name: ClassVar[str] = "seawall"

    def __call__(self, context: AttackContext, effort: str) -> list[Check]:
        return self.run(context, effort)[0]

    def run(self, context: AttackContext, effort: str) -> tuple[list[Check], Guidance | None]:
        """The checks, and the guides in order of merit. There are none where the first attack left no image open."""
        context.progress.expect(EFFORTS[effort].usual_passes)
        own, guidance = own_guide(context), None
        found: list[Check] = []
        if not isinstance(context, RandomisedContext):
            proving.try_intervals(context)
            first_attack(context, own)
            proving.prove_by_bounds(context)
        if context.is_unfinished():
            guidance, found = _search(find_guides(context, effort), own, effort)
        find_eight_bit_forms(context, guidance.guides[0] if guidance else own)
        full = verdict(checks.FULL_PROTOCOL, True, "It looks for masked gradients, and adapts its attacks.")
        return [full, *found], guidance


def find_guides(context: AttackContext, effort: str) -> Guidance:
    with context.stage(PROBES):
        diagnosis = diagnose(context)
    guides, grader = diagnosis.guides, diagnosis.grader
    for kind, words in diagnosis.notes.items():
        context.log.add_finding(kind, words)
    if not diagnosis.trusted:
        with context.stage("training substitutes"):
            trained = train_substitutes(context, diagnosis.saturated, EXTRAS[effort].substitute_rounds)
        added = [
            replace(own_guide(context), name=name, surface=Transfer(own_surface(model), context.scores))
            for name, model in trained.items()
        ]
        guides, grader = [*guides, *added], grader or (added[-1] if diagnosis.saturated else None)
    if grader:
        with context.stage(PROBES), context.tolerating(grader.name):
            context, guides = _graded_by(context, grader, guides)
    return Guidance(context, guides, diagnosis)


def _search(guidance: Guidance, own: Guide, effort: str) -> tuple[Guidance, list[Check]]:
    """The guides in order of merit, and the checks on the search."""
    context, guides, diagnosis, extras = guidance.context, guidance.guides, guidance.diagnosis, EXTRAS[effort]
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
    return replace(guidance, guides=ranked), found


def _graded_by(context: AttackContext, grader: Guide, guides: list[Guide]) -> tuple[AttackContext, list[Guide]]:
    """Measure progress on one guide's scores from here on."""
    few = slice(min(16, context.batch_size))
    scores = grader.surface(context.origin[few], context.labels[few]).guide
    graded = Graded(grader.surface, scale=float(lead(scores, scores.argmax(1)).nan_to_num(0).mean().clamp_min(1e-12)))
    others = [replace(guide, surface=Transfer(guide.surface, graded.scores)) for guide in guides if guide != grader]
    return context.measured_by(graded.scores), [replace(grader, surface=graded), *others]


def _aim_at_rivals(context: AttackContext, guide: Guide, rule: StepRule, extras: Extras) -> None:
    for targets in context.rivals(context.clean, torch.arange(len(context.labels)), extras.targets):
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


def find_eight_bit_forms(context: AttackContext, guide: Guide) -> None:
    """Push the breaks that need float pixels a little further, on the 8-bit grid."""
    threat, (images, points) = context.threat, context.ledger.float_only(context.threat)
    attack = Attack(losses.margin, EightBit(Cosine(0.5)), steps=5, blur=0.3)
    with context.stage(ROUNDING):
        for rows in context.in_runs(torch.arange(len(images), device=images.device)):
            origin = context.origin[images[rows]]
            # A counterexample from a smaller radius would be rounded away.
            change = points[rows] - origin
            stretch = per_row(threat.eps / threat.size(change).clamp_min(1e-12), change)
            start = threat.snap(origin, threat.project(origin, origin + stretch.clamp(min=1) * change))
            possible = threat.contains(origin, start) & (start != origin).flatten(1).any(1)
            some = images[rows][possible]
            if len(some) and (outcome := context.attempt(attack, guide, context.rows(some, start=start[possible]))):
                context.ledger.submit_eight_bit(threat, some, outcome.point, wanted=outcome.gap < 0)
