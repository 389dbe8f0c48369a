"""The search for one image's proof, from cheap to dear, and for a counterexample from its lowest branches."""

import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from seawall.proofs.branching import BranchStore, Tree
from seawall.proofs.crown import Reducer
from seawall.proofs.descent import descend
from seawall.proofs.graph import Graph
from seawall.proofs.intervals import interval_margins
from seawall.proofs.reduced import Objective, ReducedNetwork
from seawall.proofs.relaxation import Schedule
from seawall.runtime.rows import per_row
from seawall.threats.threat import Threat

TIGHTENING = Schedule(steps=8, slope_rate=0.4, multiplier_rate=0.0, decay=0.8)
# Rivals take turns of so many batches of branches. An attack from the lowest branches follows a turn if the rival's
# nearest miss is small beside their bound, and otherwise only once in so many turns.
TURN_BATCHES, NEAR_MISS, ATTACK_PERIOD = 3, 0.2, 15
# One for each start, to scale its steps. Those below 1 refine the nearest miss, and start that much nearer to it.
SCALES = torch.cat([torch.linspace(1, 3, 22), torch.logspace(-0.2, -2.4, 10)])
KEPT_STARTS = 8
# Each tree has its own cuts, which take 64 bytes for each entry of the network. Further rivals wait for a place.
MOST_TREES, MOST_CUT_ENTRIES = 10, 12_000_000


class ImageSearch:
    """`rounds` does the work, and pauses often. No clock is read here, so a count of rounds fixes the result."""

    def __init__(
        self, graph: Graph, image: Tensor, label: int, threat: Threat, predict: Callable[[Tensor], Tensor]
    ) -> None:
        self.graph, self.image, self.label, self.threat, self.predict = graph, image.double(), label, threat, predict
        self.proved = torch.zeros(graph.classes, dtype=torch.bool, device=image.device)
        self.counterexample: Tensor | None = None
        self.branches = 0
        # For each class that was attacked: the lowest margin so far, and its point.
        self.misses: dict[int, tuple[float, Tensor]] = {}

    def starts(self) -> tuple[Tensor, Tensor]:
        """The nearest misses of the open classes, the nearest first, and those classes."""
        rivals = [rival for rival in sorted(self.misses, key=self._miss) if not self.proved[rival]][:KEPT_STARTS]
        points = [self.image[:0].float(), *(self.misses[rival][1][None] for rival in rivals)]
        return torch.cat(points), torch.tensor(rivals, dtype=torch.long)

    def _miss(self, rival: int) -> float:
        return self.misses[rival][0] if rival in self.misses else math.inf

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
        store, classes = BranchStore(network), rivals.tolist()
        unstarted, trees = list(range(len(classes))), dict[int, Tree]()
        places = min(MOST_TREES, max(1, MOST_CUT_ENTRIES // (network.entries + 1)))
        for turn in itertools.count():
            started, unstarted = unstarted[: places - len(trees)], unstarted[places - len(trees) :]
            trees |= {place: Tree(network, margins.select(store.indices([place])), store) for place in started}
            if not trees or self.counterexample is not None:
                return
            waiting = list(trees) if keep_order else sorted(trees, key=lambda place: self._miss(classes[place]))
            # A proof needs every rival, in any order. The order serves the attack, so the nearest miss has every
            # second turn, the next has every fourth, and so on.
            rank = (turn & -turn).bit_length() - 1
            playing = started or [waiting[rank if rank < len(waiting) else 0]]
            for place in playing * (1 if started else TURN_BATCHES):
                if (tree := trees[place]).is_open:
                    yield
                    self.branches -= tree.visited
                    tree.step()
                    self.branches += tree.visited
                    self.proved[classes[place]] = tree.is_proved
            bounds, minimisers = map(torch.cat, zip(*(trees[place].promising for place in playing), strict=True))
            which = store.indices([place for place in playing for _ in trees[place].promising[0]])[: len(SCALES)]
            has_given_up = not all(tree.is_open or tree.is_proved for tree in trees.values())
            trees = {place: tree for place, tree in trees.items() if tree.is_open}
            if len(which):
                is_near = self._miss(classes[which[0]]) < -NEAR_MISS * bounds[0]
                if started or is_near or has_given_up or turn % ATTACK_PERIOD == 0:
                    yield
                    self._attack(network, margins.select(which), rivals[which], minimisers[: len(which)], rivals)

    def _attack(
        self, network: ReducedNetwork, margins: Objective, aims: Tensor, starts: Tensor, rivals: Tensor
    ) -> None:
        scales = SCALES[: len(starts)].to(starts.device)
        nearest = [self.misses.get(aim, (0, start))[1] for aim, start in zip(aims.tolist(), starts, strict=True)]
        starts = torch.lerp(torch.stack(nearest), starts, per_row(scales.clamp(max=1), starts))
        lowest, points = descend(network.single, margins.float(), starts, scales)
        for aim, margin, point in zip(aims.tolist(), lowest.tolist(), points, strict=True):
            if margin < self._miss(aim):
                self.misses[aim] = margin, point.clone()
        if len(wrong := points[lowest <= 0]):
            broken = wrong[torch.isin(self.predict(wrong), rivals) & self.threat.contains(self.image, wrong)]
            self.counterexample = broken[0] if len(broken) else None
