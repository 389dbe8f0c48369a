"""How much of a figure is the luck of which images were drawn."""

from scipy.special import bdtr, betaincinv
from torch import Tensor

LEVEL = 0.05


def binomial_interval(successes: int, count: int) -> tuple[float, float]:
    """The exact 95% interval (Clopper and Pearson, 1934)."""
    low = betaincinv(successes, count - successes + 1, LEVEL / 2) if successes else 0
    high = betaincinv(successes + 1, count - successes, 1 - LEVEL / 2) if successes < count else 1
    return float(low), float(high)


def paired_difference(first: Tensor, second: Tensor) -> tuple[float, tuple[float, float], bool]:
    """The difference in the share of true flags, its 95% interval, and whether it is beyond noise.

    Only images on which the two differ count. The test is McNemar's exact one, and the interval inverts it.
    """
    wins, losses = int((first & ~second).sum()), int((~first & second).sum())
    differing, count = wins + losses, len(first)
    if not differing:
        unseen = binomial_interval(0, count)[1]
        return 0.0, (-unseen, unseen), False
    low, high = ((2 * share - 1) * differing / count for share in binomial_interval(wins, differing))
    return (wins - losses) / count, (low, high), bool(2 * bdtr(min(wins, losses), differing, 0.5) < LEVEL)
