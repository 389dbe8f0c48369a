"""Losses for the engine. Each maps (batch, classes) scores to one value per row, which an attack raises."""

from torch import Tensor
from torch.nn import functional

from seawall.models.scores import lead

CW_CONFIDENCE = 50


def margin(scores: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
    return -lead(scores, labels, targets)


def confident_margin(scores: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
    """The ECOC paper's `cw` loss: the margin, until the error is confident."""
    return margin(scores, labels, targets).clamp(max=CW_CONFIDENCE)


def cross_entropy(scores: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
    if targets is None:
        return functional.cross_entropy(scores, labels, reduction="none")
    return -functional.cross_entropy(scores, targets, reduction="none")


def dlr(scores: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
    """The difference of logits ratio (Croce and Hein, 2020). It needs four classes; with fewer, the margin."""
    if scores.shape[1] < 4:
        return margin(scores, labels, targets)
    top = scores.topk(4, dim=1).values
    spread = top[:, 0] - (top[:, 2] if targets is None else (top[:, 2] + top[:, 3]) / 2)
    return margin(scores, labels, targets) / (spread + 1e-12)
