"""The searches that need no gradient: for near misses, and for a model on which no guide can be trusted."""

from functools import partial

import torch
from torch import Tensor

from seawall.attacks import losses
from seawall.attacks.engine import Attack
from seawall.attacks.label_only import QUERIES_PER_STEP, BoundaryWalk
from seawall.attacks.random_search import Square
from seawall.attacks.steps import Cosine
from seawall.auditing.context import AttackContext
from seawall.auditing.controls import blind_guide, by_progress
from seawall.auditing.guide import Guide
from seawall.runtime.rows import unit, where_rows

NEAR_MISS_SHARE, FEWEST_NEAR_MISSES = 0.05, 4


def search_scores(context: AttackContext, own: Guide, queries: int) -> None:
    """Square: half of the queries from scratch, and half from each image's nearest miss."""
    guide, steps = blind_guide(context, own), queries // (2 * own.draws)
    with context.stage("black-box search"):
        context.run(Attack(losses.margin, Square(), steps), guide, context.open_images())
        _square_from_nearest(context, guide, context.open_images(), steps)


def search_near_misses(context: AttackContext, own: Guide, queries: int) -> None:
    """Square, from the points that came nearest to a break. It goes on for as long as it breaks images."""
    with context.stage("black-box search"):
        while context.is_unfinished():
            images = by_progress(context)
            images = images[-max(FEWEST_NEAR_MISSES, int(NEAR_MISS_SHARE * len(images))) :]
            _square_from_nearest(context, blind_guide(context, own), images, queries // own.draws)
            if context.is_open[images].all():
                return


def _square_from_nearest(context: AttackContext, guide: Guide, images: Tensor, steps: int) -> None:
    context.run(Attack(losses.margin, Square(area=0.1), steps), guide, images, start=context.nearest.point[images])


def search_labels(context: AttackContext, guide: Guide, queries: int) -> None:
    """Walk along the boundary, from the first error that the guide or another image gives."""
    with context.stage("label-only search"):
        for images in context.in_runs(context.open_images()):
            walk, images = _first_errors(context, guide, images)
            for number in range(queries // QUERIES_PER_STEP):
                if not len(images) or context.tick():
                    break
                walk = walk.step(number, partial(_is_error, context, images), context.generator)
                proposal = walk.proposal()
                hopeful = _is_error(context, images, proposal)
                context.submit(images[hopeful], proposal[hopeful])
                walk, images = walk.select(context.is_open[images]), images[context.is_open[images]]


def _is_error(context: AttackContext, images: Tensor, points: Tensor) -> Tensor:
    return context.ledger.is_error(context.evaluate(context.adapter.scores, points), images)


def _first_errors(context: AttackContext, guide: Guide, images: Tensor) -> tuple[BoundaryWalk, Tensor]:
    origin, threat = context.origin[images], context.threat
    distances = torch.cdist(origin.flatten(1), context.origin.flatten(1))
    distances[context.ledger.no_errors[images][:, context.ledger.clean_predictions]] = torch.inf
    starts = [context.origin[distances.argmin(1)], 1 - origin]
    for factor in 1.5, 4:
        attack = Attack(losses.margin, Cosine(0.5), steps=10)
        if outcome := context.attempt(attack, guide, context.rows(images), threat.scaled(factor)):
            starts.append(outcome.point)
    walk = BoundaryWalk(threat, origin, torch.full_like(origin, torch.inf), torch.zeros_like(origin))
    for start in starts:
        walk = walk.nearer(start, partial(_is_error, context, images))
    found = walk.distance().isfinite()
    error = where_rows(found, walk.error, origin)
    return BoundaryWalk(threat, origin, error, unit(error - origin)).select(found), images[found]
