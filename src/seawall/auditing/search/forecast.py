"""The chance that a move breaks a pair: a logistic regression that goes on learning during the audit."""

from typing import NamedTuple

import torch
from torch import Tensor

from seawall.auditing.search.moves import MOVES
from seawall.auditing.search.pairs import Pairs

# The weights at the start of an audit, as `benchmarks/audit_fit.py` prints them.
SLOPES = {"gap": -1.65, "progress": 0.47, "last gain": 0.15, "passes": -1.54, "tries": -2.4}
MOVE_ODDS = -6.73, -6.29, -5.58, -5.2, -5.41, -6.04, -5.23, -5.53
# How far one audit's weights may be expected to lie from those, as standard deviations.
SLOPE_SPREAD, MODEL_SPREAD, CHOICE_SPREAD = 0.2, 2.5, 1.0
# A guide's odds start at this power of its progress in the trial, relative to the best guide's.
GUIDE_POWER = 4.0
# Breaks are too rare to learn from alone, so the forecast also learns which moves close this share of a gap.
PART_OF_GAP = 0.25
NEWTON_STEPS = 8


class Choice(NamedTuple):
    """A move and a guide, by their positions, and the pairs to use them on."""

    move: int
    guide: int
    rows: Tensor


class Forecast:
    """The weights are the slopes, then log odds for the model as a whole, for each move and for each guide."""

    def __init__(self, pairs: Pairs, guide_progress: list[float]) -> None:
        self.pairs = pairs
        # Gaps are measured in the typical progress of one step, so the scale of the scores does not matter.
        self.unit = torch.maximum(pairs.progress.median(), 0.01 * pairs.clean_gap.median()).clamp(min=1e-30)
        self.tries = torch.zeros(len(pairs), len(MOVES), len(guide_progress), dtype=torch.double)
        guide_odds = GUIDE_POWER * (torch.tensor(guide_progress) + 1e-3).log()
        self.weights = torch.cat([torch.tensor([*SLOPES.values(), 0, *MOVE_ODDS]), guide_odds - guide_odds.max()])
        self.weights = self.weights.double()
        spreads = [SLOPE_SPREAD] * len(SLOPES) + [MODEL_SPREAD] + [CHOICE_SPREAD] * sum(self.tries.shape[1:])
        self.precision = torch.diag(torch.tensor(spreads, dtype=torch.double) ** -2)

    def chances(self) -> Tensor:
        """For each pair, move and guide."""
        slopes, repeat, model, moves, guides = self.weights.split([len(SLOPES) - 1, 1, 1, *self.tries.shape[1:]])
        by_pair = self._describe(share=1) @ slopes + model
        return torch.sigmoid(by_pair[:, None, None] + repeat * _repeats(self.tries) + moves[:, None] + guides)

    def features(self, choice: Choice, share: float) -> Tensor:
        """What the weights multiply, to give the log odds that this choice closes this share of each pair's gap."""
        repeats = _repeats(self.tries[choice.rows])[:, choice.move, choice.guide, None]
        flags = repeats.new_zeros(len(repeats), len(self.weights) - len(SLOPES))
        flags[:, [0, 1 + choice.move, 1 + len(MOVES) + choice.guide]] = 1
        return torch.cat([self._describe(share)[choice.rows], repeats, flags], dim=1)

    def learn(self, features: Tensor, happened: Tensor) -> None:
        """A Bayesian update in Laplace's approximation, so earlier attempts need not be kept."""
        weights = self.weights
        for _ in range(NEWTON_STEPS):
            chance = (features @ weights).sigmoid()
            gradient = features.T @ (happened.double() - chance) - self.precision @ (weights - self.weights)
            precision = self.precision + features.T * (chance * (1 - chance)) @ features
            step = torch.linalg.solve(precision, gradient)
            # A full step overshoots after a surprise, where the curvature is near zero.
            weights = weights + step / step.abs().max().clamp(min=1)
        self.weights, self.precision = weights, precision

    def _describe(self, share: float) -> Tensor:
        pairs = self.pairs
        sizes = torch.stack([share * pairs.gap.clamp(min=0), pairs.progress, pairs.last_gain], dim=1)
        sizes = (sizes / self.unit + torch.tensor([0.003, 0.1, 0.01])).clamp(max=1e3)
        return torch.cat([sizes, pairs.passes[:, None] / 10], dim=1).log()


def _repeats(tries: Tensor) -> Tensor:
    """A try of the same move counts against another, and twice if it had the same guide."""
    return (tries + tries.sum(2, keepdim=True)).log1p()
