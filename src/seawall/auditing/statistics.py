"""How much of a figure is the luck of which images, and which of a model's random draws, came up."""

import math

import torch
from scipy.special import bdtr, betaincinv, ndtri, stdtrit
from torch import Tensor

LEVEL = 0.05


def binomial_interval(successes: float, count: float) -> tuple[float, float]:
    """The exact 95% interval (Clopper and Pearson, 1934)."""
    low = betaincinv(successes, count - successes + 1, LEVEL / 2) if successes else 0
    high = betaincinv(successes + 1, count - successes, 1 - LEVEL / 2) if successes < count else 1
    return float(low), float(high)


def median_interval(values: Tensor) -> tuple[float, tuple[float, float]]:
    """The median, and the two of these values that hold the true one between them with 95% confidence."""
    ordered, count = [0.0, *values.sort().values.tolist(), math.inf], len(values)
    rank = int((bdtr(range(count), count, 0.5) <= LEVEL / 2).sum())
    return (ordered[(count + 1) // 2] + ordered[count // 2 + 1]) / 2, (ordered[rank], ordered[count + 1 - rank])


def paired_difference(first: Tensor, second: Tensor) -> tuple[float, tuple[float, float], bool]:
    """The difference in the share of true flags, its 95% interval, and whether it is beyond noise.

    The interval is Bonett and Price's (2012): Wald's for paired shares, with one more image won and one more lost.
    """
    wins, losses, count = int((first & ~second).sum()), int((~first & second).sum()), len(first)
    centre, differing = (wins - losses) / (count + 2), (wins + losses + 2) / (count + 2)
    half = float(ndtri(1 - LEVEL / 2)) * ((differing - centre**2) / (count + 2)) ** 0.5
    return (wins - losses) / count, (max(-1, centre - half), min(1, centre + half)), abs(centre) > half


def expected_difference(first: Tensor, second: Tensor) -> tuple[float, tuple[float, float], bool]:
    """As `paired_difference`, for (images, draws) tables of flags. One with a single column has no luck of draws."""
    gains = first.double().mean(1) - second.double().mean(1)
    padded = torch.cat([gains, torch.tensor([-1.0, 1.0])])
    variance = float(padded.var(correction=0)) / len(padded)
    for right in first, second:
        if (draws := right.shape[1]) > 1:
            variance += float(right.double().mean(0).var()) / draws + 1 / draws**2
    centre, half = float(padded.mean()), float(ndtri(1 - LEVEL / 2)) * variance**0.5
    return float(gains.mean()), (max(-1, centre - half), min(1, centre + half)), abs(centre) > half


def difference_over_seeds(first: Tensor, second: Tensor) -> tuple[float, tuple[float, float], bool]:
    """As `paired_difference`, for (images, seeds) tables of flags. The interval covers the luck of training too.

    A few seeds say little of their own spread, so it is Student's, with Satterthwaite's degrees of freedom.
    """
    gains, (images, seeds) = first.double() - second.double(), first.shape
    padded = torch.cat([gains.mean(1), torch.tensor([-1.0, 1.0])])
    of_images, of_seeds = float(padded.var()) / images, float(gains.mean(0).var()) / seeds
    freedom = (of_images + of_seeds) ** 2 / (of_images**2 / (images + 1) + of_seeds**2 / (seeds - 1))
    mean, half = float(gains.mean()), float(stdtrit(freedom, 1 - LEVEL / 2)) * (of_images + of_seeds) ** 0.5
    return mean, (max(-1, mean - half), min(1, mean + half)), abs(mean) > half


def expected_accuracy(right: Tensor) -> tuple[float, tuple[float, float]]:
    """The mean of an (images, draws) table of flags, with a 95% interval that covers the luck of both.

    Each column comes from its own calls, so the columns are independent even where one draw serves a whole batch. The
    interval is Korn and Graubard's (1998): the exact binomial one, at the sample size that has the table's variance.
    """
    (images, draws), mean = right.shape, int(right.sum()) / right.numel()
    # An image that always fails and one that never does stand in for those that a small sample misses.
    per_image = torch.cat([right.sum(1).double() / draws, torch.tensor([0.0, 1.0])])
    # The last term does the same for a rare draw.
    variance = float(per_image.var()) / images + float((right.sum(0).double() / images).var()) / draws + 1 / draws**2
    centre = float(per_image.mean())
    size = centre * (1 - centre) / variance
    return mean, binomial_interval(mean * size, size)
