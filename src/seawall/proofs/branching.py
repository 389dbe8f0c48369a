"""Branch and bound on ReLUs, in batches. A branch is a rival class and a set of ReLUs whose signs are assumed."""

import heapq
from typing import NamedTuple

import torch
from torch import Tensor

from seawall.proofs.reduced import Objective, ReducedNetwork
from seawall.proofs.relaxation import Optimum, Relaxation, Schedule, confirm

ROOT = Schedule(steps=60, slope_rate=0.3, multiplier_rate=0.0, decay=0.95)
BRANCH = Schedule(steps=4, slope_rate=0.06, multiplier_rate=0.15, decay=0.8)
# For a branch with no ReLU left to split. Its bound is a linear program's, which only better multipliers can reach.
LEAF = Schedule(steps=300, slope_rate=0.06, multiplier_rate=0.5, decay=0.98)
MOST_BYTES = 2**29
BRANCH_BYTES = 400  # of Python's own, for each branch
# A ReLU is scored by the gap under its upper line: this share at the minimiser, and the rest where it is widest.
LOCAL_SHARE = 0.7


class _Branch(NamedTuple):
    bound: float
    slot: int  # its row in the tree's tables
    unit: int  # to split next


class Tree:
    """The open branches of one image. Rivals are numbered as in `margins`. The lowest branch is split first."""

    def __init__(self, network: ReducedNetwork, margins: Objective) -> None:
        self.network, self.margins, self.single_margins = network, margins, margins.float()
        self.queues: list[list[_Branch]] = [[] for _ in margins.bias]
        # A rival is abandoned when one of its branches can be neither closed nor split, or when memory is full.
        self.abandoned: set[int] = set()
        self.started, self.visited = 0, 0
        capacity, device = MOST_BYTES // (3 * network.units + BRANCH_BYTES), network.image.device
        self.parameters = torch.empty(capacity, network.units, dtype=torch.float16, device=device)
        self.splits = torch.empty(capacity, network.units, dtype=torch.int8, device=device)
        self.slots_used, self.free_slots = 0, list[int]()
        # The rivals, bounds and minimisers of the last batch's open branches, lowest first.
        self.promising = self._indices([]), self.single_margins.bias[:0], network.single.image[:0]

    @property
    def is_open(self) -> bool:
        return self.started < len(self.queues) or any(self.queues)

    def proved(self) -> list[int]:
        return [rival for rival in range(self.started) if not self.queues[rival] and rival not in self.abandoned]

    def waiting(self) -> list[int]:
        return [rival for rival, queue in enumerate(self.queues) if queue]

    def step(self, order: list[int]) -> None:
        """Bound one batch: of rivals that have not started, or of the children of these rivals' branches."""
        if self.started < len(self.queues):
            self._start()
        else:
            self._branch(order)

    def _indices(self, numbers: list[int]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.long, device=self.splits.device)

    def _start(self) -> None:
        rivals = list(range(self.started, len(self.queues)))[: self.network.batch_size]
        parameters = self.network.single.lines.lower_slope.repeat(1, len(rivals)) * self.network.single.is_relu
        self._bound(self._indices(rivals), parameters, torch.zeros_like(parameters), ROOT)
        self.started += len(rivals)

    def _branch(self, order: list[int]) -> None:
        rivals, parents = list[int](), list[_Branch]()
        for rival in (*order, *self.waiting()):
            while (queue := self.queues[rival]) and 2 * len(parents) < self.network.batch_size:
                rivals.append(rival)
                parents.append(heapq.heappop(queue))
        slots = self._indices([parent.slot for parent in parents] * 2)
        parameters, splits = (table[slots].T.contiguous().float() for table in (self.parameters, self.splits))
        self.free_slots += [parent.slot for parent in parents]
        chosen = self._indices([parent.unit for parent in parents] * 2)[None]
        signs = parameters.new_tensor([1.0, -1.0]).repeat_interleave(len(parents))
        parameters.scatter_(0, chosen, 0.0)
        self._bound(self._indices(rivals * 2), parameters, splits.scatter_(0, chosen, signs[None]), BRANCH)

    def _bound(self, rivals: Tensor, parameters: Tensor, splits: Tensor, schedule: Schedule) -> None:
        """Close these branches if their bounds allow it, and queue the rest."""
        relaxation = Relaxation(self.network.single, self.single_margins.select(rivals), splits)
        is_leaf = relaxation.is_free.sum(0) == 0
        optimum = relaxation.optimise(parameters, LEAF if self.network.is_relu.any() and is_leaf.any() else schedule)
        self.visited += len(rivals)
        is_open = torch.ones_like(is_leaf)
        if len(hopeful := (optimum.bound > 0).nonzero()[:, 0]):
            margins = self.margins.select(rivals[hopeful])
            parts = (each.index_select(1, hopeful) for each in (optimum.parameters, splits))
            is_open[hopeful] = ~(confirm(self.network, margins, *parts) > 0)
        lowest = optimum.bound.argsort(stable=True)
        lowest = lowest[is_open[lowest]]
        self.promising = rivals[lowest], optimum.bound[lowest], optimum.minimiser[lowest]
        is_stuck = is_open & (is_leaf | ~optimum.bound.isfinite())
        self._queue(rivals, is_open & ~is_stuck, relaxation, optimum)
        for rival in rivals[is_stuck].unique().tolist():
            self._abandon(rival)

    def _queue(self, rivals: Tensor, wanted: Tensor, relaxation: Relaxation, optimum: Optimum) -> None:
        if not len(rows := wanted.nonzero()[:, 0]):
            return
        if self.slots_used - len(self.free_slots) + len(rows) > len(self.splits):
            for rival in rivals[rows].unique().tolist():
                self._abandon(rival)
            return
        units = _choose_splits(relaxation, optimum)
        slots = [self._take_slot() for _ in range(len(rows))]
        self.parameters[self._indices(slots)] = optimum.parameters.T[rows].half()
        self.splits[self._indices(slots)] = relaxation.splits.T[rows].to(torch.int8)
        columns = (each[rows].tolist() for each in (rivals, optimum.bound, units))
        for slot, rival, bound, unit in zip(slots, *columns, strict=True):
            heapq.heappush(self.queues[rival], _Branch(bound, slot, unit))

    def _take_slot(self) -> int:
        if self.free_slots:
            return self.free_slots.pop()
        self.slots_used += 1
        return self.slots_used - 1

    def _abandon(self, rival: int) -> None:
        self.abandoned.add(rival)
        self.free_slots += [branch.slot for branch in self.queues[rival]]
        self.queues[rival] = []


def _choose_splits(relaxation: Relaxation, optimum: Optimum) -> Tensor:
    """For each branch, the ReLU whose upper line costs its bound the most."""
    weight, inputs = (-optimum.coefficients).relu_(), optimum.inputs.clamp(*relaxation.network.inputs)
    gap = relaxation.upper_offset.addcmul(relaxation.upper_slope, inputs) - inputs.relu()
    scores = weight * torch.lerp(relaxation.upper_offset, gap, LOCAL_SHARE)
    return scores.nan_to_num_(0, 0, 0).relu_().add_(1e-30).mul_(relaxation.is_free).max(0).indices
