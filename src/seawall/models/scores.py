"""Reading (batch, classes) scores."""

import torch
from torch import Tensor

NO_CLASS = -1
# A score that lies below the leading ones by this many times their size is taken for a mask.
MASK_DEPTH = 20
# What an answer counts as, for one image. Its label is harmless.
IGNORED, HARMLESS, ERROR = range(3)


def predictions(scores: Tensor) -> Tensor:
    """The top class of each row. A row with a NaN has none, so it is never correct."""
    return torch.where(scores.isnan().any(1), NO_CLASS, scores.argmax(1))


def class_score(scores: Tensor, classes: Tensor) -> Tensor:
    return scores.gather(1, classes[:, None])[:, 0]


def without_class(scores: Tensor, classes: Tensor) -> Tensor:
    return scores.scatter(1, classes[:, None], float("-inf"))


def lead(scores: Tensor, labels: Tensor, targets: Tensor | None = None) -> Tensor:
    """How far each true class is ahead of its target, or of the best other class."""
    rival = without_class(scores, labels).max(1).values if targets is None else class_score(scores, targets)
    return class_score(scores, labels) - rival


def folded(scores: Tensor, labels: Tensor, roles: Tensor | None, softness: float = 0.0) -> Tensor:
    """Scores in which the label stands for every harmless answer, so that any other winner is an error that counts.

    With a `softness`, as a share of the scores' spread, a gradient reaches each harmless answer that is nearly on top.
    """
    if roles is None:
        return scores
    harmless = scores.masked_fill(roles != HARMLESS, -torch.inf)
    best = harmless.amax(1, keepdim=True)
    if softness:
        width = (softness * for_scale(scores.detach()).std(1, keepdim=True)).clamp_min(1e-30)
        best = best.detach() + width * ((harmless - best.detach()) / width).logsumexp(1, keepdim=True)
    return scores.masked_fill(roles != ERROR, -torch.inf).scatter(1, labels[:, None], best)


def for_scale(scores: Tensor) -> Tensor:
    """Scores whose spread and size say what is negligible: without NaN, infinities, or masks such as -1e9."""
    scores = scores.nan_to_num(0, 0, 0)
    low, high = scores.topk(min(2, scores.shape[1]), dim=1).values.aminmax()
    return torch.where(scores < low - MASK_DEPTH * torch.maximum(low.abs(), high.abs()), low, scores)
