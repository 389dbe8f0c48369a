"""How much of a figure is the luck of which images were drawn."""

from scipy.special import betaincinv, ndtri
from torch import Tensor

LEVEL = 0.05


def binomial_interval(successes: int, count: int) -> tuple[float, float]:
    """The exact 95% interval (Clopper and Pearson, 1934)."""
    low = betaincinv(successes, count - successes + 1, LEVEL / 2) if successes else 0
    high = betaincinv(successes + 1, count - successes, 1 - LEVEL / 2) if successes < count else 1
    return float(low), float(high)


def paired_difference(first: Tensor, second: Tensor) -> tuple[float, tuple[float, float], bool]:
    """The difference in the share of true flags, its 95% interval, and whether it is beyond noise.

    The interval is Bonett and Price's (2012): Wald's for paired shares, with one more image won and one more lost.
    """
    wins, losses, count = int((first & ~second).sum()), int((~first & second).sum()), len(first)
    centre, differing = (wins - losses) / (count + 2), (wins + losses + 2) / (count + 2)
    half = float(ndtri(1 - LEVEL / 2)) * ((differing - centre**2) / (count + 2)) ** 0.5
    return (wins - losses) / count, (max(-1, centre - half), min(1, centre + half)), abs(centre) > half
