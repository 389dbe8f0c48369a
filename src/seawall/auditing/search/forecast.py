"""The chance that a move breaks a pair: a logistic regression that goes on learning during the audit."""

from typing import NamedTuple

import torch
from torch import Tensor

from seawall.auditing.search.moves import MOVES, Start
from seawall.auditing.search.pairs import Pairs

# The weights at the start of an audit, as `benchmarks/audit_fit.py` prints them.
SLOPES = {
    "gap": -1.13,
    "log gap": -1.34,
    "progress": 0.73,
    "last gain": 0.4,
    "passes": -1.57,
    "log gap, if the move continues": -0.51,
    "tries": -1.27,
    "guide's wins": 1.09,
}
MOVE_ODDS = -5.5, -6.0, -6.8, -5.5, -6.1, -6.5, -6.1, -5.4
# How far one audit's weights may be expected to lie from those, as standard deviations.
SLOPE_SPREAD, MODEL_SPREAD, MOVE_SPREAD, GUIDE_SPREAD = 0.2, 1.3, 0.4, 0.7
NEWTON_STEPS = 10


class Choice(NamedTuple):
    """A move and a guide, by their positions, and the pairs to use them on."""

    move: int
    guide: int
    rows: Tensor


class Weights(NamedTuple):
    """A normal distribution over the slopes, then log odds for the model as a whole, each move and each guide."""

    mean: Tensor
    precision: Tensor

    @classmethod
    def prior(cls, guides: int) -> Weights:
        entries = [(slope, SLOPE_SPREAD) for slope in SLOPES.values()]
        entries += [(0, MODEL_SPREAD), *((odds, MOVE_SPREAD) for odds in MOVE_ODDS), *[(0, GUIDE_SPREAD)] * guides]
        mean, spread = torch.tensor(entries, dtype=torch.double).T
        return cls(mean, torch.diag(spread**-2))

    def given(self, features: Tensor, broke: Tensor) -> Weights:
        """Bayes' rule in Laplace's approximation, so earlier attempts need not be kept."""
        mean = self.mean
        for _ in range(NEWTON_STEPS):
            chance = (features @ mean).sigmoid()
            gradient = features.T @ (broke.double() - chance) - self.precision @ (mean - self.mean)
            precision = self.precision + features.T * (chance * (1 - chance)) @ features
            step = torch.linalg.solve(precision, gradient)
            # A full step overshoots after a surprise, where the curvature is near zero.
            mean = mean + step / step.abs().max().clamp(min=1)
        return Weights(mean, precision)


class Forecast:
    def __init__(self, pairs: Pairs, guide_wins: Tensor) -> None:
        self.pairs = pairs
        # Gaps are measured in the typical progress of one step, so the scale of the scores does not matter.
        self.unit = torch.maximum(pairs.progress.median(), 0.01 * pairs.clean_gap.median()).clamp(min=1e-30)
        self.log_wins = (guide_wins / guide_wins.max()).log().double()
        self.tries = torch.zeros(len(pairs), len(MOVES), len(guide_wins), dtype=torch.double)
        self.weights = Weights.prior(len(guide_wins))

    def chances(self) -> Tensor:
        """For each pair, move and guide."""
        slopes, model, moves, guides = self.weights.mean.split([len(SLOPES), 1, *self.tries.shape[1:]])
        log_odds = model + moves[:, None] + guides
        for slope, values in zip(slopes, self._measure(), strict=True):
            log_odds = log_odds + slope * values
        return torch.sigmoid(log_odds)

    def features(self, choice: Choice) -> Tensor:
        """What the weights multiply, to give the log odds of a break for each of the choice's pairs."""
        columns = [values.expand_as(self.tries)[choice.rows, choice.move, choice.guide] for values in self._measure()]
        flags = self.tries.new_zeros(len(choice.rows), len(self.weights.mean) - len(SLOPES))
        flags[:, [0, 1 + choice.move, 1 + len(MOVES) + choice.guide]] = 1
        return torch.column_stack([*columns, flags])

    def learn(self, choice: Choice, features: Tensor, gaps: Tensor) -> None:
        """Take in the gaps that a choice reached. `features` are from before it ran."""
        self.tries[:, choice.move, choice.guide] += choice.rows.bincount(minlength=len(self.pairs))
        is_open = self.pairs.is_open[choice.rows]
        broke = ~is_open & (gaps < 0)
        # A row stops early when another breaks its image, and then it teaches nothing.
        finished = is_open | broke
        self.weights = self.weights.given(features[finished], broke[finished])

    def _measure(self) -> list[Tensor]:
        """What each slope multiplies, in their order. Each broadcasts to (pairs, moves, guides)."""
        pairs = self.pairs
        gap, progress, last_gain = (
            (size / self.unit).clamp(0, 10)[:, None, None] for size in (pairs.gap, pairs.progress, pairs.last_gain)
        )
        log_gap = (pairs.gap.clamp(min=0) / self.unit + 0.003).log()[:, None, None]
        return [
            gap,
            log_gap,
            (progress + 0.1).log(),
            (last_gain + 0.01).log(),
            (pairs.passes / 10).log()[:, None, None],
            log_gap * torch.tensor([[move.start is Start.BEST] for move in MOVES]),
            # An earlier try of the move counts twice if it had the same guide.
            (self.tries + self.tries.sum(2, keepdim=True)).log1p(),
            self.log_wins,
        ]
