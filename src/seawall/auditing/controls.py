"""Control experiments on the search: each would come out one way if the attacks were working."""

import torch
from torch import Tensor

from seawall.attacks import losses
from seawall.attacks.engine import Attack
from seawall.attacks.random_search import Square
from seawall.attacks.steps import Cosine
from seawall.auditing import checks
from seawall.auditing.checks import Check, verdict
from seawall.auditing.context import AttackContext
from seawall.auditing.guide import Guide
from seawall.models.surfaces import own_surface
from seawall.runtime.text import counted

IMAGES, QUERIES = 4, 20


def by_progress(context: AttackContext) -> Tensor:
    """The open images, from the one whose lead the attacks have cut least."""
    images = context.open_images()
    left = context.nearest.gap[images] / context.clean_gap[images].abs()
    return images[left.nan_to_num(1).argsort(descending=True, stable=True)]


def large_budget(context: AttackContext, guides: list[Guide]) -> Check:
    """Any image can be turned into another, so an attack with no bound that fails is not working."""
    images = by_progress(context)[:IMAGES]
    count, whole = len(images), context.threat.whole_box(context.adapter.pixels)
    probed = counted(count, "probed image")
    for restart in False, True, True:
        for guide in guides:
            attack = Attack(losses.margin, Cosine(0.3, random_start=restart), steps=20, blur=1.5)
            if outcome := context.attempt(attack, guide, context.rows(images), whole):
                images = images[outcome.gap > 0]
            if not len(images):
                return verdict(checks.LARGE_BUDGET, True, f"With no bound, the attack broke {count} of {probed}.")
    words = f"{len(images)} of {probed} survived an attack that could change them at will."
    return verdict(checks.LARGE_BUDGET, False, f"{words} The attacks are failing, not the model succeeding.")


def blind_guide(context: AttackContext, like: Guide) -> Guide:
    return Guide("the model's scores", own_surface(context.scores), draws=like.draws)


def gradient_free(context: AttackContext, own: Guide) -> Check:
    """A short blind search from where the gradients stopped should find little that they missed."""
    ordered, guide = by_progress(context), blind_guide(context, own)
    images = ordered[torch.linspace(0, len(ordered) - 1, min(IMAGES, len(ordered))).long()]
    start = context.nearest.point[images]
    found = context.run(Attack(losses.margin, Square(area=0.3), QUERIES), guide, images, start=start)
    if found.gap.isposinf().all():
        return checks.not_run(checks.GRADIENT_FREE)
    clean, before, after = (context.leads(images, at) for at in (context.origin[images], start, found.point))
    allowed = 0.25 * (clean - before).clamp(min=0) + 0.02 * clean.abs() + 2 * context.depth
    ahead = int((before - after > allowed).sum())
    probed = counted(len(images), "probed image")
    words = f"A short black-box search got further than the gradients on {ahead} of {probed}."
    return verdict(checks.GRADIENT_FREE, ahead <= len(images) / 2, words)


def attacked(context: AttackContext) -> Check:
    left, missed = int(context.is_open.sum()), int((context.is_open & ~context.state.attacked).sum())
    if missed:
        return verdict(
            checks.ATTACKED, False, f"No attack ran on {missed} of the {left} images that were left standing."
        )
    return verdict(checks.ATTACKED, True, "Every image that stands was attacked.")


def confirmed(context: AttackContext) -> Check:
    """One stray disagreement may be rounding. More mean that the search was not looking at the deployed model."""
    count = int((context.is_open & context.state.unconfirmed).sum())
    words = f"{count} of the standing images had an error in the search that the deployed model did not repeat."
    return verdict(checks.CONFIRMED, count <= max(1, len(context.labels) // 200), words)
