"""The search for one image's proof, from cheap to dear, and for a counterexample from its lowest branches."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from seawall.proofs.branching import Tree
from seawall.proofs.crown import Reducer
from seawall.proofs.descent import descend
from seawall.proofs.graph import Graph
from seawall.proofs.intervals import interval_margins
from seawall.proofs.reduced import Objective, ReducedNetwork
from seawall.proofs.relaxation import Schedule
from seawall.runtime.rows import per_row
from seawall.threats.threat import Threat

TIGHTENING = Schedule(steps=8, slope_rate=0.4, multiplier_rate=0.0, decay=0.8)
# The attack starts from the lowest few branches of a batch. It runs after every few batches while its nearest miss is
# small beside the lowest bound, and seldom otherwise.
ATTACK_STARTS, NEAR_MISS, NEAR_PERIOD, FAR_PERIOD = 32, 0.1, 3, 40
# The later starts are drawn towards the nearest miss, and keep these shares of their distance and of their steps.
REACHES = torch.logspace(1, -1.3, ATTACK_STARTS).clamp(max=1)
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
        labels = rivals.new_tensor([self.label])
        self.proved[rivals] = interval_margins(self.graph, self.image, labels, self.threat)[0, rivals] > 0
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
        still_open = (~self.proved[rivals]).nonzero()[:, 0]
        if len(still_open):
            yield from self._branch(
                reduction.network, reduction.margins.select(still_open), rivals[still_open], keep_order
            )

    def _branch(self, network: ReducedNetwork, margins: Objective, rivals: Tensor, keep_order: bool) -> Iterator[None]:
        if not keep_order:
            misses = []
            for some in torch.arange(len(rivals), device=rivals.device).split(network.batch_size):
                yield
                starts = self.image.float().expand(len(some), *self.image.shape[1:])
                misses.append(self._attack(network, margins.select(some), rivals[some], starts))
            order = torch.cat(misses).argsort(stable=True)
            margins, rivals = margins.select(order), rivals[order]
        tree, since_attack = Tree(network, margins), FAR_PERIOD
        while tree.is_open and self.counterexample is None:
            yield
            tree.step()
            self.proved[rivals[tree.proved()]], self.branches = True, tree.visited
            which, bounds, minimisers = (each[:ATTACK_STARTS] for each in tree.promising)
            since_attack += 1
            if len(which) and (since_attack >= self._attack_period(rivals[which[0]], bounds[0]) or not tree.is_open):
                self._attack(network, margins.select(which), rivals[which], minimisers)
                since_attack = 0

    def _attack_period(self, rival: Tensor, bound: Tensor) -> int:
        is_near = (self.start_rivals == rival) & (self._start_margins < -NEAR_MISS * bound)
        return NEAR_PERIOD if is_near.any() else FAR_PERIOD

    def _attack(self, network: ReducedNetwork, margins: Objective, rivals: Tensor, starts: Tensor) -> Tensor:
        """Gives each row's lowest margin."""
        reaches = starts.new_ones(len(starts))
        if len(self.starts):
            reaches = torch.where(
                rivals == self.start_rivals[0], REACHES[torch.arange(len(starts)) % ATTACK_STARTS].to(starts.device), 1
            )
            starts = torch.lerp(self.starts[:1], starts, per_row(reaches, starts))
        lowest, points = descend(network.single, margins.float(), starts, reaches)
        if len(wrong := points[lowest <= 0]):
            broken = wrong[torch.isin(self.predict(wrong), rivals) & self.threat.contains(self.image, wrong)]
            self.counterexample = broken[0] if len(broken) else self.counterexample
        known = torch.cat([self._start_margins, lowest])
        best = known.argsort(stable=True)[:KEPT_STARTS]
        self._start_margins, self.starts = known[best], torch.cat([self.starts, points])[best]
        self.start_rivals = torch.cat([self.start_rivals, rivals])[best]
        return lowest
