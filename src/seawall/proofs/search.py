"""The search for one image's proof, from cheap to dear, and for a counterexample from its lowest branches."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from seawall.proofs.branching import Tree
from seawall.proofs.crown import MOST_COEFFICIENTS, Reducer, Reduction
from seawall.proofs.graph import Graph
from seawall.proofs.intervals import interval_margins
from seawall.proofs.reduced import Objective, ReducedNetwork
from seawall.proofs.relaxation import Schedule
from seawall.runtime.rows import where_rows
from seawall.threats.threat import Threat

TIGHTENING = Schedule(steps=8, slope_rate=0.4, multiplier_rate=0.0, decay=0.8)
# The attack runs after every so many batches of branches, from the lowest few of them.
ATTACK_PERIOD, ATTACK_STARTS = 4, 32
# Its step sizes, as shares of eps.
ATTACK_STEPS = tuple(0.5 * 0.85**step for step in range(20))
KEPT_STARTS = 8


class ImageSearch:
    """`rounds` does the work, and pauses often. No clock is read here, so a count of rounds fixes the result."""

    def __init__(
        self, graph: Graph, image: Tensor, label: int, threat: Threat, predict: Callable[[Tensor], Tensor]
    ) -> None:
        self.graph, self.image, self.label, self.threat, self.predict = graph, image.double(), label, threat, predict
        self.proved = torch.zeros(graph.classes, dtype=torch.bool, device=image.device)
        self.counterexample: Tensor | None = None
        self.branches = 0
        # The points with the lowest margins so far, with their rivals.
        self.starts, self.start_rivals = image[:0].float(), image.new_zeros(0, dtype=torch.long)
        self._start_margins = image.new_zeros(0, dtype=torch.float32)

    def rounds(self, rivals: Tensor, keep_order: bool) -> Iterator[None]:
        labels, most_rows = rivals.new_tensor([self.label]), MOST_COEFFICIENTS // self.graph.values + 1
        self.proved[rivals] = interval_margins(self.graph, self.image, labels, self.threat, most_rows)[0, rivals] > 0
        reduction = None
        for schedule in None, TIGHTENING:
            if not len(rivals := rivals[~self.proved[rivals]]):
                return
            yield
            reducer = Reducer(self.graph, self.image, self.threat, schedule)
            for _ in reducer.run(self.label, rivals, reduction.intervals if reduction else None):
                yield
            if (reduction := reducer.result) is None:
                return
            self.proved[rivals] = reduction.least > 0
        assert reduction is not None
        order = torch.arange(len(rivals), device=rivals.device) if keep_order else reduction.least.argsort(stable=True)
        yield from self._branch(reduction, rivals, order[~self.proved[rivals[order]]])

    def _branch(self, reduction: Reduction, rivals: Tensor, order: Tensor) -> Iterator[None]:
        tree, rivals = Tree(reduction.network, reduction.margins.select(order)), rivals[order]
        steps = 0
        while tree.is_open and self.counterexample is None:
            yield
            tree.step()
            self.proved[rivals[tree.proved()]], self.branches = True, tree.visited
            which, minimisers = (each[:ATTACK_STARTS] for each in tree.promising)
            if len(which) and (steps % ATTACK_PERIOD == 0 or not tree.is_open):
                margins, points = descend(reduction.network.single, tree.single_margins.select(which), minimisers)
                self._keep(margins, points, rivals[which])
            steps += 1

    def _keep(self, margins: Tensor, points: Tensor, rivals: Tensor) -> None:
        if len(wrong := points[margins <= 0]):
            broken = wrong[torch.isin(self.predict(wrong), rivals) & self.threat.contains(self.image, wrong)]
            self.counterexample = broken[0] if len(broken) else None
        margins = torch.cat([self._start_margins, margins])
        best = margins.argsort(stable=True)[:KEPT_STARTS]
        self._start_margins = margins[best]
        self.starts, self.start_rivals = (
            torch.cat([self.starts, points])[best],
            torch.cat([self.start_rivals, rivals])[best],
        )


def descend(network: ReducedNetwork, margins: Objective, points: Tensor) -> tuple[Tensor, Tensor]:
    """Projected gradient descent on the reduced network. Gives each row's lowest margin, and its point."""
    threat, origin = network.threat, network.image.expand_as(points)
    best = points = threat.project(origin, points.nan_to_num().contiguous())
    lowest = torch.full_like(margins.bias, torch.inf)
    for share in (*ATTACK_STEPS, 0.0):
        value, gradient = network.value_and_gradient(margins, points)
        best, lowest = where_rows(value < lowest, points, best), torch.fmin(value, lowest)
        points = threat.project(origin, points + share * threat.eps * threat.direction(-gradient.contiguous(), points))
    return lowest, best
