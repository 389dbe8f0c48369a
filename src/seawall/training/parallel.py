"""How each learner's step is computed: on which thread or rank, and in how many pieces.

Independent members are shared out among threads and ranks, and exchange no gradients. On a GPU, a rank's members run
as one stack. A lone learner's batch is shared out among the ranks, with DistributedDataParallel.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from seawall.nets import grouped
from seawall.runtime.devices import Mapper, low_precision, within_memory
from seawall.runtime.errors import InputError, TrainingError
from seawall.runtime.ranks import Ranks
from seawall.runtime.seeds import stream
from seawall.training.objectives import Batch, Objective, split_batch
from seawall.training.optimiser import Optimiser
from seawall.training.phase import Batches

# A process that outgrows a CPU's memory is killed, and gets no error to recover from. So a batch with more pixel values
# than this is split beforehand. It is 222 colour images of 224 x 224.
LARGEST_BATCH, LARGEST_PIECE = 2**25, 2**21


def _first_pieces(batches: Batches) -> int:
    values = batches.size * batches.images.pixels[0].numel()
    if batches.device.type != "cpu" or values <= LARGEST_BATCH:
        return 1
    return max(1, min(batches.size // 2, math.ceil(values / LARGEST_PIECE)))  # BatchNorm needs two images


def _losses(objective: Objective, learner: nn.Module, batch: Batch) -> Iterable[Tensor]:
    if isinstance(terms := objective.losses(learner, batch), Tensor):
        raise InputError(f"{type(objective).__name__}.losses must yield its loss, and not return it.")
    return terms


class Updater:
    """One optimiser, and the learners that it trains."""

    def __init__(self, module: nn.Module, numbers: Sequence[int], optimiser: Optimiser, batches: Batches) -> None:
        self.module, self.numbers, self.optimiser, self.batches = module, numbers, optimiser, batches
        self.pieces = _first_pieces(batches)  # that a batch is split into, to fit in memory

    def update(self, step: int, last_loss: float) -> Tensor:
        loss = within_memory(lambda: self._backward(self.take(step, last_loss)), self.split_further)
        self.optimiser.step(step, self.batches.steps)
        return loss

    def take(self, step: int, last_loss: float) -> Batch:
        return self.batches.take(self.numbers, step, last_loss)

    def terms(self, batch: Batch) -> Iterable[Tensor]:
        return _losses(self.batches.phase.objective, self.module, batch)

    def weight(self, piece: Batch) -> float:
        return len(piece.labels) / self.batches.size

    def _backward(self, batch: Batch) -> Tensor:
        total, phase = batch.pixels.new_zeros(()), self.batches.phase
        for piece in split_batch(batch, self.pieces, len(self.numbers)):
            with low_precision(self.batches.device, "float32" if phase.precise else phase.schedule.precision):
                for term in self.terms(piece):
                    loss = term * self.weight(piece)
                    with low_precision(self.batches.device, "float32"):
                        phase.objective.backward(loss)
                    total += loss.detach()
        return total / len(self.numbers)

    def split_further(self) -> bool:
        self.optimiser.zero_grad()
        self.pieces *= 2
        return self.pieces <= self.batches.size


class StackedUpdater(Updater):
    def __init__(self, ensemble: grouped.Ensemble, numbers: Sequence[int], batches: Batches) -> None:
        stack = grouped.Stack([ensemble.members[number] for number in numbers])
        module, label_stride = ensemble.as_one_member(stack, numbers)
        super().__init__(module, numbers, Optimiser(stack.weights, batches.phase.schedule, stacked=True), batches)
        self.offsets = label_stride * torch.arange(len(numbers), device=batches.device).repeat_interleave(batches.size)

    def take(self, step: int, last_loss: float) -> Batch:
        batch = super().take(step, float("inf"))
        return replace(batch, labels=batch.labels + self.offsets)


class _Loss(nn.Module):
    """DistributedDataParallel wants one forward call for each backward one, and an objective may make many."""

    def __init__(self, learner: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.learner, self.objective = learner, objective

    def forward(self, batch: Batch) -> Tensor:
        return torch.stack(list(_losses(self.objective, self.learner, batch))).sum()


class DataParallelUpdater(Updater):
    def __init__(self, learner: nn.Module, optimiser: Optimiser, batches: Batches, ranks: Ranks) -> None:
        if batches.size < 2 * ranks.size:
            raise InputError(f"A batch of {batches.size} is too small for {ranks.size} ranks. Raise batch_size.")
        super().__init__(learner, [0], optimiser, batches)
        self.ranks, self.pieces = ranks, 1  # each rank must make the same number of backward passes
        self.parallel = DistributedDataParallel(_Loss(learner, batches.phase.objective), static_graph=True)

    def take(self, step: int, last_loss: float) -> Batch:
        batch = split_batch(super().take(step, last_loss), self.ranks.size)[self.ranks.rank]
        return replace(batch, generator=stream(self.batches.seed, 3, self.ranks.rank, step, device=self.batches.device))

    def terms(self, batch: Batch) -> Iterable[Tensor]:
        yield self.parallel(batch)

    def split_further(self) -> bool:
        # A second try on one rank would leave the others waiting for its gradients.
        raise TrainingError("A rank ran out of memory. Lower batch_size, or use more devices.")

    def weight(self, piece: Batch) -> float:
        return super().weight(piece) * self.ranks.size  # the ranks' gradients are averaged

    def update(self, step: int, last_loss: float) -> Tensor:
        return super().update(step, last_loss) / self.ranks.size


class ParallelLearners:
    """A phase's learners, and this rank's updaters for its share of them."""

    def __init__(self, model: nn.Module, learners: list[nn.Module], batches: Batches, ranks: Ranks) -> None:
        self.learners, self.ranks, self.device = learners, ranks, batches.device
        mine = ranks.mine(len(learners))

        def optimiser(number: int) -> Optimiser:
            return Optimiser(dict(learners[number].named_parameters()), batches.phase.schedule)

        self.updaters: list[Updater]
        if len(learners) == 1 and ranks.size > 1:
            self.updaters = [DataParallelUpdater(learners[0], optimiser(0), batches, ranks)]
        elif isinstance(model, grouped.Ensemble) and len(mine) > 1 and _may_stack(model, learners, batches):
            self.updaters = [StackedUpdater(model, mine, batches)]
        else:
            self.updaters = [Updater(learners[number], [number], optimiser(number), batches) for number in mine]

    @property
    def jobs(self) -> int:
        """Dropout draws from one global stream, which threads would read in no fixed order."""
        random = any("Drop" in type(m).__name__ and getattr(m, "p", 1) for m in self.learners[0].modules())
        return 1 if random else max(1, len(self.updaters))

    def step(self, step: int, last_losses: Sequence[float], mapper: Mapper) -> Tensor:
        """This rank's share of each learner's loss."""
        losses = [torch.zeros((), device=self.device)] * len(self.learners)
        computed = mapper(lambda updater: updater.update(step, last_losses[updater.numbers[0]]), self.updaters)
        for updater, loss in zip(self.updaters, computed, strict=True):
            for number in updater.numbers:
                losses[number] = loss
        return torch.stack(losses)

    def own_states(self) -> dict[int, dict[str, Tensor]]:
        """Each learner's optimiser state, in one form however it is run."""
        return {
            n: updater.optimiser.state_of(index) for updater in self.updaters for index, n in enumerate(updater.numbers)
        }

    def all_states(self) -> list[dict[str, Tensor]]:
        own = self.own_states()
        return list(self.ranks.in_order(len(self.learners), lambda number: _on_cpu(own[number])))

    def exchange_weights(self) -> None:
        if self.ranks.size > 1:
            states = self.ranks.in_order(len(self.learners), lambda number: _on_cpu(self.learners[number].state_dict()))
            for learner, state in zip(self.learners, states, strict=True):
                learner.load_state_dict(state)


def _may_stack(model: grouped.Ensemble, learners: list[nn.Module], batches: Batches) -> bool:
    suits = model.alike and batches.phase.objective.stackable and learners == list(model.members)
    return suits and batches.device.type in grouped.GROUPING_DEVICES


def _on_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.cpu() for name, tensor in tensors.items()}
