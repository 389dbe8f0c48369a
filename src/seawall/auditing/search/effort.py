"""How much each effort spends, and on what."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Round:
    """One attack on the (image, target) pairs that are nearest to flipping."""

    name: str
    steps: int
    pairs: float  # at most this many for each image that stands
    within: float  # and only those with at most this share of their way left to go
    size: float = 1.0  # the first step, as a share of eps
    blur: float = 1.5
    guide: int = 0  # 0 is the best guide, 1 the runner-up, and so on
    restart: bool = False  # from a random point, and not from the pair's best
    overshoot: float = 0.0  # if given, from the clean image by way of a threat this many times as large
    widening: float = 1.0  # how many times more pairs it may take, where the last rounds moved pairs far


@dataclass(frozen=True)
class Effort:
    survey_steps: int  # of the untargeted attacks that compare the guides
    targets: int  # for each image, however many classes there are
    rounds: tuple[Round, ...]
    restarts: tuple[Round, ...]  # repeated for as long as they break images
    most_repeats: int
    rough: tuple[Round, ...]  # for a model on which the rounds broke many images that the survey had left
    queries: int  # of the black-box search on each near miss
    queried: float  # the share of the standing images that count as near misses
    guides: int
    usual_passes: int  # for each image that stands; only the progress bar uses it


AIM, PURSUE, RESTART, REFINE = "rank targets", "pursue targets", "restarts", "refine near misses"
ROUGH = "pursue more targets"
EVERY_PAIR = 100  # more than any effort has targets, even once a round is scaled down


def _rough(steps: int, pairs: float) -> tuple[Round, ...]:
    wide = Round(ROUGH, steps, pairs, within=1.0, blur=2.0)
    # A target whose score starts flat is ranked last, so every pair gets a few more steps.
    sweep = replace(wide, steps=4, pairs=EVERY_PAIR)
    # Long steps gather an L2 budget on a few pixels, which is what beats a model that thresholds them.
    return sweep, replace(wide, size=3, blur=4.0, overshoot=1.5), wide


EFFORTS = {
    "quick": Effort(
        survey_steps=4,
        targets=4,
        rounds=(
            Round(AIM, 1, pairs=3, within=1.0),
            Round(PURSUE, 10, pairs=0.5, within=0.6, widening=2),
            Round(REFINE, 10, pairs=0.08, within=0.1, size=0.5, blur=0.3, widening=2),
        ),
        restarts=(),
        most_repeats=0,
        rough=_rough(14, pairs=2),
        queries=0,
        queried=0.0,
        guides=2,
        usual_passes=45,
    ),
    "standard": Effort(
        survey_steps=6,
        targets=9,
        rounds=(
            Round(AIM, 2, pairs=9, within=1.0),
            Round(PURSUE, 8, pairs=2.0, within=0.8),
            Round(PURSUE, 20, pairs=0.4, within=0.35, widening=2.5),
        ),
        restarts=(
            Round(RESTART, 20, pairs=0.15, within=0.15, blur=2.0, guide=1, restart=True, widening=2),
            Round(RESTART, 30, pairs=0.15, within=0.15, blur=1.0, restart=True, widening=4),
            Round(REFINE, 30, pairs=0.08, within=0.06, size=0.5, blur=0.2, guide=2, widening=2),
        ),
        most_repeats=3,
        rough=_rough(22, pairs=3),
        queries=60,
        queried=0.06,
        guides=3,
        usual_passes=180,
    ),
    "thorough": Effort(
        survey_steps=12,
        targets=14,
        rounds=(
            Round(AIM, 5, pairs=14, within=1.0),
            Round(PURSUE, 20, pairs=3.0, within=0.9),
            Round(PURSUE, 20, pairs=1.5, within=0.6, guide=1, restart=True),
            Round(PURSUE, 60, pairs=0.6, within=0.5, blur=2.0, widening=2),
        ),
        restarts=(
            *(Round(RESTART, 50, pairs=0.3, within=0.3, guide=guide, restart=True, widening=2) for guide in range(4)),
            Round(RESTART, 100, pairs=0.2, within=0.15, size=2.0, blur=0.4, restart=True, widening=3),
            Round(REFINE, 100, pairs=0.1, within=0.1, size=0.5, blur=0.2, guide=1, widening=2),
        ),
        most_repeats=4,
        rough=_rough(40, pairs=5),
        queries=600,
        queried=0.1,
        guides=4,
        usual_passes=1200,
    ),
}
