"""One block's audit with no eps, and the smaller radii of a curve. Both rest on the search for the nearest errors."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from seawall.auditing import checks
from seawall.auditing.checks import Check, verdict
from seawall.auditing.context import AttackContext, SearchState
from seawall.auditing.guide import Guide
from seawall.auditing.protocols.default import ROUNDING, Guidance, find_guides
from seawall.auditing.search.allocator import first_attack
from seawall.auditing.search.effort import EFFORTS
from seawall.auditing.search.guide_trial import try_guides
from seawall.auditing.search.nearest import FIRST_RADIUS, NearestSearch
from seawall.auditing.unmasking.diagnosis import own_guide
from seawall.runtime.rows import per_row
from seawall.runtime.text import counted
from seawall.threats.threat import LEVELS, TOLERANCE, Threat

# A guide gets a turn at the restarts if it has this share of the best one's wins.
LEAST_WINS = 0.5
MOST_HALVINGS = 8
# For each image: about what the first errors, the probes and the audit at one eps take.
PASSES_BESIDE = 120
# The audit at one eps may break this share of the images, and this many, before the distances are doubted.
ALLOWED_SHARE, ALLOWED_IMAGES = 0.03, 2
# A counterexample that is nearer by less than this share only shows how many distances are alike.
NEGLIGIBLE = 0.03
# An 8-bit counterexample is sought by stretching the nearest one this many times.
STRETCHES = 1.0, 1.03, 1.1, 1.3, 2.0, 5.0


def at_radius(context: AttackContext, threat: Threat) -> AttackContext:
    """A context for attacks within another threat, which have not begun."""
    return replace(context, threat=threat, state=SearchState.start(context.origin), largest_radius=False)


def find_distances(
    context: AttackContext, effort: str, audit_at: Callable[[AttackContext], list[Check]]
) -> list[Check]:
    """`context` has the threat that reaches every image. `audit_at` runs a short audit at one eps, with its checks."""
    context.progress.expect_of_all(PASSES_BESIDE + EFFORTS[effort].distance_passes)
    whole, ledger = context.threat, context.ledger
    NearestSearch(context, whole.below).find_first(own_guide(context))
    if not (context.wanted & (ledger.upper > 0)).any():
        return audit_at(at_radius(context, whole))
    guided, guides = _guides(context, effort)
    search = NearestSearch(replace(guided, threat=whole, state=context.state, largest_radius=True), whole.below)
    search.run(guides, EFFORTS[effort])

    # The usual audit then checks the gradients and the search, at a radius where about half of the images stand.
    before, control = ledger.upper, at_radius(context, _middle(context))
    found = audit_at(control)
    missed = ~control.threat.reaches(before) & ~ledger.standing(control.threat)
    search.polish(guides[0], missed.nonzero()[:, 0])
    _find_eight_bit_forms(context)
    count = int((missed & (ledger.upper < (1 - NEGLIGIBLE) * before)).sum())
    words = f"An audit at {whole.title} {control.threat.eps:.3g} found a clearly nearer error for {count} of "
    words += f"{counted(len(missed), 'image')}."
    return [*found, verdict(checks.AGREES_AT_ONE_EPS, count <= max(ALLOWED_IMAGES, ALLOWED_SHARE * len(missed)), words)]


def fill_curve(guidance: Guidance, smaller: Sequence[Threat], effort: str) -> None:
    """Bring each counterexample within as many of these radii as it can be."""
    context = guidance.context
    radii = context.ledger.upper.new_tensor([0.0, *(threat.eps for threat in smaller)])

    def next_radius(distances: Tensor) -> Tensor:
        return radii[(torch.bucketize(distances - TOLERANCE, radii) - 1).clamp(min=0)] * distances.isfinite()

    broken = replace(context, wanted=context.ledger.upper.isfinite(), largest_radius=False)
    # Few images are near a radius, so each can have more restarts.
    NearestSearch(broken, next_radius).run(
        guidance.guides[:1], replace(EFFORTS[effort], restarts=3 * EFFORTS[effort].restarts)
    )


def _middle(context: AttackContext) -> Threat:
    """A threat within which about half of the counterexamples so far lie, and at least one does not."""
    whole, upper = context.threat, context.ledger.upper
    found = upper[(upper > 0) & upper.isfinite()]
    return whole.fitted(float(whole.below(found.median())) if len(found) else FIRST_RADIUS * whole.eps)


def _guides(context: AttackContext, effort: str) -> tuple[AttackContext, list[Guide]]:
    """From probes at a radius that leaves some images standing."""
    probed = at_radius(context, _middle(context))
    for _ in range(MOST_HALVINGS):
        first_attack(probed, own_guide(probed))
        if probed.is_open.any() or probed.out_of_time():
            break
        probed = at_radius(context, probed.threat.fitted(probed.threat.eps / 2))
    if not probed.is_unfinished():
        return context, [own_guide(context)]
    guidance = find_guides(probed, effort)
    with probed.stage("compare guides"):
        wins = try_guides(guidance.context, guidance.guides)
    return guidance.context, [guide for guide in wins if wins[guide] >= LEAST_WINS * next(iter(wins.values()))]


def _find_eight_bit_forms(context: AttackContext) -> None:
    """Beside each nearest counterexample, one that an image file can hold."""
    whole, ledger = context.threat, context.ledger
    images = (ledger.upper.isfinite() & (ledger.upper > 0)).nonzero()[:, 0]
    origin = context.origin[images]
    change = ledger.nearest_points(images) - origin
    # Rounding would erase a change of under half a level.
    change *= per_row(1 / LEVELS / change.abs().flatten(1).amax(1).clamp(1e-12, 1 / LEVELS), change)
    with context.stage(ROUNDING):
        for stretch in STRETCHES:
            rounded = ((origin + stretch * change).clamp(0, 1) * LEVELS).round() / LEVELS
            is_nearer = whole.distance(origin, rounded) < (1 - TOLERANCE) * ledger.eight_bit_upper[images]
            ledger.submit_eight_bit(whole, images, rounded, is_nearer)
