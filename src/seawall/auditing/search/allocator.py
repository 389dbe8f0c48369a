"""Spend the next passes where a break is likeliest for their cost."""

from collections.abc import Sequence

import torch
from torch import Tensor

from seawall.auditing.context import AttackContext
from seawall.auditing.guide import Guide
from seawall.auditing.search.effort import Effort
from seawall.auditing.search.forecast import Choice, Forecast
from seawall.auditing.search.guide_trial import try_guides
from seawall.auditing.search.moves import FIRST_STEP, MOVES, UNTARGETED, Start
from seawall.auditing.search.pairs import Pairs
from seawall.auditing.unmasking.black_box import search_near_misses

# A round is one move with one guide on a batch of pairs. It takes at most this share of the passes so far, and only
# pairs with this share of the best pairs' rate.
ROUND_SHARE, RATE_SHARE = 0.1, 0.25
# This share of all passes goes to the least attacked pairs, however hopeless they look.
EXPLORATION_SHARE = 0.12
EXPLORATION = "exploration"
MOST_COPIES = 3
# The search does not stop before each closing move has had this share. Their breaks are too rare to learn from.
CLOSING_SHARE = 0.08
RESTARTS = torch.tensor([[move.start is Start.RANDOM] for move in MOVES])


def first_attack(context: AttackContext, guide: Guide) -> None:
    """A cheap attack on every open image. It comes before any probe: on an undefended model it leaves few to probe."""
    with context.stage(UNTARGETED.name):
        context.run(UNTARGETED.attack, guide, context.open_images())


def allocate(context: AttackContext, guides: Sequence[Guide], effort: Effort) -> list[Guide]:
    """Attack the open images. Returns the guides, the best first, with the blurred form of the best among them."""
    with context.stage("compare guides"):
        wins = try_guides(context, guides)
    if context.is_open.any() and not context.out_of_time():
        Allocator(context, wins, effort).run()
    if effort.queries:
        search_near_misses(context, guides[0], effort.queries)
    return list(wins)


class Allocator:
    """Each (pair, move, guide) is a candidate, whose rate is its chance of a break for each pass."""

    def __init__(self, context: AttackContext, guide_wins: dict[Guide, float], effort: Effort) -> None:
        self.context, self.guides, self.effort = context, list(guide_wins), effort
        self.fewest_rows = context.adapter.fewest_rows
        images = max(self.fewest_rows, len(context.open_images()))
        self.least_passes, self.most_passes = effort.least_passes * images, effort.most_passes * images
        with context.stage(FIRST_STEP.name):
            self.pairs = Pairs(context, effort.targets)
            self.pairs.attack(FIRST_STEP, self.guides[0], torch.arange(len(self.pairs)))
        self.wins = torch.tensor(list(guide_wins.values()))
        self.forecast = Forecast(self.pairs, self.wins)
        self.explored = {number: 0 for number, move in enumerate(MOVES) if move.explores}
        self.chosen = torch.zeros(len(MOVES))  # the passes of each move, outside exploration

    @property
    def spent(self) -> float:
        """Counted as if every guide cost the same, so that one which averages many draws gets as many steps."""
        return float(self.pairs.passes.sum())

    def run(self) -> None:
        while self.pairs.is_open.any() and self.spent < self.most_passes and not self.context.out_of_time():
            rates = self._rates()
            if sum(self.explored.values()) < EXPLORATION_SHARE * self.spent:
                self._explore(rates)
                continue
            choice = self._likeliest(rates)
            rate = rates[choice.rows[: self.fewest_rows], choice.move, choice.guide].mean()
            if self.spent >= self.least_passes and rate * self.effort.passes_per_break < 1:
                owed = self._owed()
                if not owed.any():
                    return
                choice = self._likeliest(rates * owed[:, None])
            self._play(choice, MOVES[choice.move].name)
            self.chosen[choice.move] += len(choice.rows) * MOVES[choice.move].passes

    def _owed(self) -> Tensor:
        """Whether each move must still be tried on the nearest misses."""
        return torch.tensor([move.closes for move in MOVES]) & (self.chosen < CLOSING_SHARE * self.spent)

    def _rates(self) -> Tensor:
        """Zero where a try would be of no use. Single precision keeps rounding in the forecast from ordering ties."""
        rates = (self.forecast.chances() / torch.tensor([[move.passes] for move in MOVES])).float().clamp(min=1e-30)
        repeated = (self.forecast.tries > 0) & ~RESTARTS
        return rates.masked_fill(repeated | ~self.pairs.is_open[:, None, None], 0)

    def _most_rows(self, move: int) -> int:
        return max(self.fewest_rows, int(ROUND_SHARE * max(self.spent, self.least_passes) / MOVES[move].passes))

    def _likeliest(self, rates: Tensor) -> Choice:
        """The move and guide whose smallest batch has the best rate, with all pairs that are nearly as promising."""
        # A pair may fill several rows of a restart. Each further copy is taken to be less likely to be the one needed.
        copies = torch.arange(1, MOST_COPIES + 1)[:, None, None, None]
        rates = torch.where(RESTARTS | (copies == 1), rates / copies, 0).flatten(0, 1)
        best = rates.topk(min(len(rates), self.fewest_rows), dim=0).values.mean(0)
        move, guide = divmod(int(best.argmax()), len(self.guides))
        rate, rows = rates[:, move, guide].sort(descending=True, stable=True)
        count = int((rate > RATE_SHARE * best.max()).sum().clamp(self.fewest_rows, self._most_rows(move)))
        return Choice(move, guide, rows[rate > 0][:count] % len(self.pairs))

    def _explore(self, rates: Tensor) -> None:
        """Draw among the least attacked pairs. Those with a better rate are likelier, but any may be drawn."""
        move = min(self.explored, key=self.explored.__getitem__)
        guide = int(torch.multinomial(self.wins**2, 1, generator=self.context.generator))
        rate = rates[:, move, guide]
        rows = (torch.empty_like(rate).exponential_(generator=self.context.generator) / rate.sqrt()).argsort()
        rows = rows[rate[rows] > 0]
        count = max(self.fewest_rows, self._most_rows(move) // len(self.explored))
        rows = rows[self.pairs.passes[rows].argsort(stable=True)][:count]
        self.explored[move] += count * MOVES[move].passes
        if len(rows):
            self._play(Choice(move, guide, rows), EXPLORATION)

    def _play(self, choice: Choice, name: str) -> None:
        features = self.forecast.features(choice)
        with self.context.stage(name):
            gaps = self.pairs.attack(MOVES[choice.move], self.guides[choice.guide], choice.rows)
        self.forecast.learn(choice, features, gaps)
