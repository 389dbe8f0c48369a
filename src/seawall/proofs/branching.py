"""Branch and bound on ReLUs, in batches. A branch is a set of ReLUs whose signs are assumed."""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from seawall.proofs.cuts import Cutter
from seawall.proofs.reduced import Objective, ReducedNetwork
from seawall.proofs.relaxation import Optimum, Relaxation, Schedule, confirm

ROOT = Schedule(steps=40, slope_rate=0.3, multiplier_rate=0.0, decay=0.93)
BRANCH = Schedule(steps=4, slope_rate=0.06, multiplier_rate=0.15, decay=0.8)
# For a branch with no ReLU left to split. Its bound is a linear program's, which only better multipliers can reach.
LEAF = Schedule(steps=300, slope_rate=0.06, multiplier_rate=0.5, decay=0.98)
# Cuts make a step dearer, so a tree tries so many batches without them. It then starts again with them, if they close
# this share of the root's distance from a proof.
PLAIN_BATCHES, LEAST_GAIN = 8, 0.1
# The cuts follow the root's minimiser at each of these rates in turn, and later each batch's at the last rate.
FIT = Schedule(steps=2, slope_rate=0.1, multiplier_rate=0.0, decay=0.8)
FIT_RATES, FOLLOW_RATE = tuple(0.1 * 0.93**step for step in range(20)), 0.01
MOST_BYTES = 2**30
BRANCH_BYTES = 400  # of Python's own, for each branch
# A ReLU is scored by the gap under its upper line: this share at the minimiser, and the rest where it is widest.
LOCAL_SHARE = 0.7


class _Branch(NamedTuple):
    bound: float
    slot: int  # its row in the store
    unit: int  # to split next


class BranchStore:
    """The parameters and splits of one image's open branches. Its tables grow as they fill, up to `MOST_BYTES`."""

    def __init__(self, network: ReducedNetwork) -> None:
        self.capacity = MOST_BYTES // (5 * network.units + BRANCH_BYTES)
        self.parameters = network.image.new_empty(0, 2 * network.units, dtype=torch.float16)
        self.splits = network.image.new_empty(0, network.units, dtype=torch.int8)
        self.free_slots: list[int] = []

    def has_room(self, count: int) -> bool:
        return len(self.splits) - len(self.free_slots) + count <= self.capacity

    def put(self, parameters: Tensor, splits: Tensor) -> list[int]:
        """Both have a row for each branch. Returns their slots."""
        if len(self.free_slots) < len(splits):
            size = min(self.capacity, 2 * len(self.splits) + len(splits))
            self.free_slots += range(len(self.splits), size)
            self.parameters, self.splits = (
                functional.pad(table, (0, 0, 0, size - len(table))) for table in (self.parameters, self.splits)
            )
        slots = [self.free_slots.pop() for _ in range(len(splits))]
        rows = self.indices(slots)
        self.parameters[rows, : parameters.shape[1]], self.splits[rows] = parameters.half(), splits.to(torch.int8)
        return slots

    def take(self, slots: list[int], parameters: int) -> tuple[Tensor, Tensor]:
        """So many parameters of these branches, and their splits, with a column for each branch."""
        rows = self.indices(slots)
        self.free_slots += slots
        return self.parameters[rows, :parameters].T.float(), self.splits[rows].T.float()

    def indices(self, numbers: list[int]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.long, device=self.splits.device)


class Tree:
    """The open branches of one margin. The lowest are split first."""

    def __init__(self, network: ReducedNetwork, margin: Objective, store: BranchStore) -> None:
        self.network, self.margin, self.store = network, margin, store
        self.cutter: Cutter | None = None
        self.queue: list[_Branch] = []
        self.is_open, self.is_proved, self.visited = True, False, 0
        # The bounds and minimisers of the last batch's open branches, lowest first.
        self.promising = margin.bias[:0].float(), network.single.image[:0]
        self._work = self._steps()

    def step(self) -> None:
        """About one batch of work. A tree gives up if a branch can be neither closed nor split, or memory is full."""
        next(self._work)

    def _steps(self) -> Iterator[None]:
        root = self._bound(self._relax(None), None, ROOT)
        yield
        for _ in range(PLAIN_BATCHES):
            self._branch()
            yield
        yield from self._try_cuts(root)
        while True:
            optimum = self._branch()
            if self.cutter and self.is_open:
                self.cutter.follow(optimum.variables.mean(1), FOLLOW_RATE)
            yield

    def _try_cuts(self, root: Optimum) -> Iterator[None]:
        self.cutter = Cutter(self.network)
        parameters, variables = torch.cat([root.parameters, torch.ones_like(root.parameters)]), root.variables
        for number, rate in enumerate(FIT_RATES):
            self.cutter.follow(variables[:, 0], rate)
            optimum = self._relax(None).optimise(parameters, FIT)
            parameters, variables = optimum.parameters, optimum.variables
            if number % 5 == 4:
                yield
        if optimum.bound > (1 - LEAST_GAIN) * root.bound:
            self._clear()
            self._bound(self._relax(None), parameters, ROOT._replace(slope_rate=0.1))
        else:
            self.cutter = None
        yield

    def _relax(self, splits: Tensor | None) -> Relaxation:
        margins = self.margin.float().repeat(1 if splits is None else splits.shape[1])
        return Relaxation(self.network.single, margins, splits, self.cutter.single if self.cutter else ())

    def _branch(self) -> Optimum:
        parents = [heapq.heappop(self.queue) for _ in range(min(len(self.queue), self.network.batch_size // 2))]
        stored = self.store.take([parent.slot for parent in parents], self.network.units * (2 if self.cutter else 1))
        parameters, splits = (each.repeat(1, 2) for each in stored)
        chosen = self.store.indices([parent.unit for parent in parents] * 2)[None]
        signs = parameters.new_tensor([1.0, -1.0]).repeat_interleave(len(parents))
        relaxation = self._relax(splits.scatter_(0, chosen, signs[None]))
        return self._bound(relaxation, parameters.scatter_(0, chosen, 0.0), BRANCH)

    def _bound(self, relaxation: Relaxation, parameters: Tensor | None, schedule: Schedule) -> Optimum:
        """Close these branches if their bounds allow it, and queue the rest."""
        is_leaf = relaxation.is_free.sum(0) == 0
        if self.network.is_relu.any() and is_leaf.any():
            schedule = LEAF
        optimum = relaxation.optimise(relaxation.first_parameters() if parameters is None else parameters, schedule)
        is_open = torch.ones_like(optimum.bound, dtype=torch.bool)
        self.visited += len(is_open)
        if len(hopeful := (optimum.bound > 0).nonzero()[:, 0]):
            best, splits = (each.index_select(1, hopeful) for each in (optimum.parameters, relaxation.splits))
            cuts = self.cutter.cuts if self.cutter else ()
            is_open[hopeful] = ~(confirm(self.network, self.margin.repeat(len(hopeful)), best, splits, cuts) > 0)
        rows = optimum.bound.argsort(stable=True)
        rows = rows[is_open[rows]]
        self.promising = optimum.bound[rows], self.network.as_images(optimum.variables)[rows]
        if (is_leaf | ~optimum.bound.isfinite())[rows].any() or not self.store.has_room(len(rows)):
            self._clear()
            self.is_open = False
            return optimum
        if len(rows):
            slots = self.store.put(optimum.parameters.T[rows], relaxation.splits.T[rows])
            bounds, units = (each[rows].tolist() for each in (optimum.bound, _choose_splits(relaxation, optimum)))
            for branch in zip(bounds, slots, units, strict=True):
                heapq.heappush(self.queue, _Branch(*branch))
        self.is_open, self.is_proved = bool(self.queue), not self.queue
        return optimum

    def _clear(self) -> None:
        self.store.free_slots += [branch.slot for branch in self.queue]
        self.queue = []


def _choose_splits(relaxation: Relaxation, optimum: Optimum) -> Tensor:
    """For each branch, the ReLU whose upper bound costs the margin's bound the most."""
    network = relaxation.network
    weight, inputs = (-optimum.coefficients).relu_(), optimum.inputs.clamp(*network.inputs)
    gap = relaxation.upper_offset.addcmul(relaxation.upper_slope, inputs) - inputs.relu()
    if relaxation.cuts:
        gap = (optimum.variables[network.pixels :] - optimum.inputs.relu()).relu_()
    scores = weight * torch.lerp(relaxation.upper_offset, gap, LOCAL_SHARE)
    return scores.nan_to_num_(0, 0, 0).relu_().add_(1e-30).mul_(relaxation.is_free).max(0).indices
