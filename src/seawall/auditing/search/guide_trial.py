"""Which guides are worth following, by one short attack with each on the same images."""

from collections.abc import Sequence
from dataclasses import replace

from seawall.auditing.context import AttackContext
from seawall.auditing.guide import Guide
from seawall.auditing.search.moves import UNTARGETED
from seawall.models.scores import lead

TRIAL_IMAGES = 16


def try_guides(context: AttackContext, guides: Sequence[Guide]) -> dict[Guide, float]:
    """The share of the clean margin that each guide removes, the best guide first. Ties keep the given order."""
    clean_gap = lead(context.clean, context.labels)
    images = context.open_images()
    images = images[(context.nearest.gap / clean_gap)[images].argsort(stable=True)]
    images = images[:: min(3, max(1, len(images) // TRIAL_IMAGES))][: max(TRIAL_IMAGES, len(images) // 20)]

    def progress(guide: Guide) -> float:
        gap = context.run(UNTARGETED, guide, images, include_broken=True).gap
        return float((1 - gap / clean_gap[images]).nan_to_num(0).clamp(0, 1).mean())

    results = {guide: progress(guide) for guide in guides}
    blurred = replace(max(results, key=results.__getitem__), blurred=True)
    results[blurred] = progress(blurred)
    return dict(sorted(results.items(), key=lambda result: -result[1]))
