"""Spend the budget where it can still change the answer."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from seawall.attacks import losses
from seawall.attacks.engine import Attack
from seawall.attacks.random_search import Square
from seawall.attacks.steps import Cosine
from seawall.auditing.context import AttackContext
from seawall.auditing.guide import Guide
from seawall.auditing.search.effort import ROUGH, Effort, Round
from seawall.auditing.search.pairs import Pairs, way_left
from seawall.models.scores import lead
from seawall.models.surfaces import own_surface

SURVEY, BLACK_BOX = "untargeted margin", "black-box search"
TRIAL_IMAGES = 16
# A model is rough if the targeted attacks break this share of what the survey left.
ROUGH_SHARE = 0.05


def _survey(effort: Effort) -> Attack:
    return Attack(losses.margin, Cosine(1.0), effort.survey_steps, blur=1.5)


def first_attack(context: AttackContext, guide: Guide, effort: Effort) -> None:
    """A cheap attack on every open image. It comes before any probe: on an undefended model it leaves none to probe."""
    images = context.open_images()
    with context.stage(SURVEY):
        context.run(_survey(effort), guide, images)
        if 0 < len(context.open_images()) <= len(images) / 8:
            Pairs(context, targets=5).attack(Round(SURVEY, 6, pairs=5, within=1), guide)


def allocate(context: AttackContext, guides: Sequence[Guide], effort: Effort) -> list[Guide]:
    """Attack the open images with these guides. Returns those that did best, the best first."""
    ranked = _rank_guides(context, guides, effort)
    if _unfinished(context):
        _pursue_targets(context, ranked, effort)
    _search_black_box(context, guides[0], effort)
    return ranked


def _unfinished(context: AttackContext) -> bool:
    return bool(context.is_open.any()) and not context.out_of_time()


def _way_left(context: AttackContext, images: Tensor) -> Tensor:
    return way_left(context.nearest.gap[images], lead(context.clean[images], context.labels[images]))


def _nearest(context: AttackContext, count: int) -> Tensor:
    images = context.open_images()
    return images[_way_left(context, images).argsort(stable=True)[:count]]


def _rank_guides(context: AttackContext, guides: Sequence[Guide], effort: Effort) -> list[Guide]:
    images = _nearest(context, len(context.open_images()))
    images = images[:: min(3, max(1, len(images) // TRIAL_IMAGES))][: max(TRIAL_IMAGES, len(images) // 10)]

    def trial(guide: Guide) -> float:
        gap = context.run(_survey(effort), guide, images, include_broken=True).gap
        return float((gap / lead(context.clean[images], context.labels[images])).nan_to_num(1).clamp(0, 1).mean())

    with context.stage("compare guides"):
        results = {guide: trial(guide) for guide in guides}
        best = min(results, key=results.__getitem__)
        blurred = replace(best, blurred=True)
        results[blurred] = trial(blurred)
    ranked = sorted(results, key=results.__getitem__)
    rivals = [guide for guide in ranked if guide not in (best, blurred) and results[guide] < results[best] + 0.15]
    ranked = [*(guide for guide in ranked if guide in (best, blurred)), *rivals][: effort.guides]
    for guide in ranked:
        if guide != guides[0] and (guide is ranked[0] or effort.restarts):
            with context.stage(SURVEY if guide.name == guides[0].name else f"{SURVEY}: {guide.name}"):
                chosen = _nearest(context, math.ceil(len(context.open_images()) * (1 if guide is ranked[0] else 0.4)))
                context.run(_survey(effort), guide, chosen[~torch.isin(chosen, images)])
    return ranked


def _pursue_targets(context: AttackContext, guides: list[Guide], effort: Effort) -> None:
    with context.stage(effort.rounds[0].name):
        pairs = Pairs(context, effort.targets)

    def play(rounds: Sequence[Round], turn: int = 0) -> int:
        standing = len(context.open_images())
        for round_ in rounds:
            usable = [guide for guide in guides if guide.blurred or round_.name != ROUGH] or guides
            if _unfinished(context):
                with context.stage(round_.name):
                    pairs.attack(round_, usable[(round_.guide + turn) % len(usable)])
        return standing - len(context.open_images())

    standing = len(context.open_images())
    broke = play(effort.rounds)
    queue = deque((rough, broke, standing) for rough in effort.rough)
    while queue:
        rough, broke, standing = queue.popleft()
        if broke >= max(2, ROUGH_SHARE * standing):
            pairs_each, standing = rough.pairs * min(1, 4 * broke / standing), len(context.open_images())
            queue.append((rough, play([replace(rough, pairs=pairs_each)]), standing))
    for repeat in range(effort.most_repeats):
        if not play(effort.restarts, repeat):
            break


def _search_black_box(context: AttackContext, guide: Guide, effort: Effort) -> None:
    """Square, from the nearest misses. It goes on, with twice the images and queries, while it breaks any."""
    blind = replace(guide, surface=own_surface(context.scores))
    for scale in (1, 2, 4) if effort.queries else ():
        standing = len(context.open_images())
        if not _unfinished(context):
            break
        with context.stage(BLACK_BOX):
            images = _nearest(context, max(2, math.ceil(scale * effort.queried * standing)))
            images = images[_way_left(context, images) < 0.1 * scale]
            attack = Attack(losses.margin, Square(area=0.1), scale * effort.queries)
            context.run(attack, blind, images, start=context.nearest.point[images])
        if len(context.open_images()) == standing:
            break
