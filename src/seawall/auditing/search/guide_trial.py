"""Which guides are worth following, by one short attack with each on the same images."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from seawall.auditing.context import AttackContext
from seawall.auditing.guide import Guide
from seawall.auditing.search.moves import UNTARGETED
from seawall.models.adapter import FEWEST_ROWS

FEWEST_IMAGES, IMAGE_SHARE = 16, 0.05
# A guide that gets 96% as far as the best on an image has half a win there.
WIN_POWER = 16


def try_guides(context: AttackContext, guides: Sequence[Guide]) -> dict[Guide, float]:
    """The guides and the blurred form of the best, in order of how much of the margin they remove.

    Each comes with the share of the images on which no other got further, since a guide may be poor on average and
    still the only one that works on some. No share is zero. Guides that tie keep their order.
    """
    clean_gap = context.clean_gap
    images = context.open_images()
    images = images[(context.nearest.gap / clean_gap)[images].argsort(stable=True)]
    # A lone guide is only compared with its blurred form, and a wrong choice there costs little.
    fewest = FEWEST_IMAGES if len(guides) > 1 else FEWEST_IMAGES * context.adapter.fewest_rows // FEWEST_ROWS
    count = max(fewest, int(IMAGE_SHARE * len(images)))
    # The nearer half: a break there is no waste. Not just the nearest, which any guide may break.
    images = images[:: max(1, len(images) // (2 * count))][:count]

    def progress(guide: Guide) -> Tensor:
        gap = context.run(UNTARGETED.attack, guide, images, include_broken=True).gap
        return (1 - gap / clean_gap[images]).nan_to_num(0).clamp(0, 1)

    results = {guide: progress(guide) for guide in guides}

    def ranked() -> list[Guide]:
        return sorted(results, key=lambda guide: -float(results[guide].sum()))

    blurred = replace(ranked()[0], blurred=True)
    results[blurred] = progress(blurred)
    furthest = torch.stack(list(results.values())).amax(0)
    wins = {guide: float(((results[guide] / furthest) ** WIN_POWER).nansum()) for guide in ranked()}
    return {guide: (count + 0.5) / (len(images) + 0.5) for guide, count in wins.items()}
