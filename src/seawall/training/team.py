"""Who takes each learner's step.

Independent members are shared out among threads and ranks, and exchange no gradients. On a GPU, a rank's members run
as one stack. A lone learner's batch is shared out among the ranks, with DistributedDataParallel.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from seawall.defences.ecoc.model import Member
from seawall.defences.sodef.flow import solving
from seawall.nets import grouped
from seawall.runtime.devices import Mapper, low_precision, within_memory
from seawall.runtime.errors import InputError, TrainingError
from seawall.runtime.ranks import Ranks
from seawall.runtime.seeds import stream
from seawall.training.objectives import Batch, Objective
from seawall.training.optimiser import Optimiser
from seawall.training.phase import Batches


class Pupil:
    """One optimiser, and the learners that it moves."""

    def __init__(self, module: nn.Module, numbers: Sequence[int], optimiser: Optimiser, batches: Batches) -> None:
        self.module, self.numbers, self.optimiser, self.batches = module, numbers, optimiser, batches
        self.pieces = 1  # that a batch is cut into, to fit in memory

    def teach(self, step: int, last_loss: float) -> Tensor:
        loss = within_memory(lambda: self._backward(self.take(step, last_loss)), self.cut_finer)
        self.optimiser.step(step, self.batches.steps)
        return loss

    def take(self, step: int, last_loss: float) -> Batch:
        return self.batches.take(self.numbers, step, last_loss)

    def terms(self, batch: Batch) -> Iterable[Tensor]:
        return self.batches.phase.objective.losses(self.module, batch)

    def weight(self, piece: Batch) -> float:
        return len(piece.labels) / self.batches.size

    def _backward(self, batch: Batch) -> Tensor:
        total = batch.pixels.new_zeros(())
        for piece in batch.cut(self.pieces, len(self.numbers)):
            with low_precision(self.batches.device, not self.batches.phase.precise):
                for term in self.terms(piece):
                    loss = term * self.weight(piece)
                    with low_precision(self.batches.device, False), solving():
                        torch.autograd.backward(loss)
                    total += loss.detach()
        return total / len(self.numbers)

    def cut_finer(self) -> bool:
        self.optimiser.forget_gradients()
        self.pieces *= 2
        return self.pieces <= self.batches.size


class StackedPupil(Pupil):
    def __init__(self, learners: Sequence[nn.Module], numbers: Sequence[int], batches: Batches) -> None:
        stack = grouped.Stack(learners)
        columns = [learner.columns for learner in learners if isinstance(learner, Member)]
        module = Member(stack, torch.cat(columns)) if columns else stack
        super().__init__(module, numbers, Optimiser(stack.weights, batches.phase.schedule, stacked=True), batches)
        # Each member's labels point to its own rows of the joined columns.
        places = torch.arange(len(learners), device=batches.device).repeat_interleave(batches.size)
        self.offsets = places * (len(columns[0]) if columns else 0)

    def take(self, step: int, last_loss: float) -> Batch:
        batch = super().take(step, float("inf"))
        return replace(batch, labels=batch.labels + self.offsets)


class _Loss(nn.Module):
    """DistributedDataParallel wants one forward call for each backward one, and an objective may make many."""

    def __init__(self, learner: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.learner, self.objective = learner, objective

    def forward(self, batch: Batch) -> Tensor:
        return torch.stack(list(self.objective.losses(self.learner, batch))).sum()


class SharedPupil(Pupil):
    def __init__(self, learner: nn.Module, optimiser: Optimiser, batches: Batches, ranks: Ranks) -> None:
        if batches.size < 2 * ranks.size:
            raise InputError(f"A batch of {batches.size} is too small for {ranks.size} ranks. Raise batch_size.")
        super().__init__(learner, [0], optimiser, batches)
        self.ranks = ranks
        self.parallel = DistributedDataParallel(_Loss(learner, batches.phase.objective), static_graph=True)

    def take(self, step: int, last_loss: float) -> Batch:
        batch = super().take(step, last_loss).cut(self.ranks.size)[self.ranks.rank]
        return replace(batch, generator=stream(self.batches.seed, 3, self.ranks.rank, step, device=self.batches.device))

    def terms(self, batch: Batch) -> Iterable[Tensor]:
        yield self.parallel(batch)

    def cut_finer(self) -> bool:
        # A second try on one rank would leave the others waiting for its gradients.
        raise TrainingError("A rank ran out of memory. Lower batch_size, or use more devices.")

    def weight(self, piece: Batch) -> float:
        return super().weight(piece) * self.ranks.size  # the ranks' gradients are averaged

    def teach(self, step: int, last_loss: float) -> Tensor:
        return super().teach(step, last_loss) / self.ranks.size


class Team:
    """This rank's pupils."""

    def __init__(self, learners: list[nn.Module], alike: bool, batches: Batches, ranks: Ranks) -> None:
        self.learners, self.ranks, self.device = learners, ranks, batches.device
        mine = ranks.mine(len(learners))

        def optimiser(number: int) -> Optimiser:
            return Optimiser(dict(learners[number].named_parameters()), batches.phase.schedule)

        self.pupils: list[Pupil]
        if len(learners) == 1 and ranks.size > 1:
            self.pupils = [SharedPupil(learners[0], optimiser(0), batches, ranks)]
        elif alike and len(mine) > 1 and self.device.type in grouped.GROUPING_DEVICES:
            self.pupils = [StackedPupil([learners[number] for number in mine], mine, batches)]
        else:
            self.pupils = [Pupil(learners[number], [number], optimiser(number), batches) for number in mine]

    @property
    def jobs(self) -> int:
        """Dropout draws from one global stream, which threads would read in no fixed order."""
        random = any("Drop" in type(m).__name__ and getattr(m, "p", 1) for m in self.learners[0].modules())
        return 1 if random else max(1, len(self.pupils))

    def step(self, step: int, last_losses: Sequence[float], mapper: Mapper) -> Tensor:
        """This rank's share of each learner's loss."""
        losses = [torch.zeros((), device=self.device)] * len(self.learners)
        taught = mapper(lambda pupil: pupil.teach(step, last_losses[pupil.numbers[0]]), self.pupils)
        for pupil, loss in zip(self.pupils, taught, strict=True):
            for number in pupil.numbers:
                losses[number] = loss
        return torch.stack(losses)

    def own_states(self) -> dict[int, dict[str, Tensor]]:
        """Each learner's optimiser state, in one form however it is run."""
        return {n: pupil.optimiser.state_of(index) for pupil in self.pupils for index, n in enumerate(pupil.numbers)}

    def all_states(self) -> list[dict[str, Tensor]]:
        own = self.own_states()
        return list(self.ranks.in_order(len(self.learners), lambda number: _on_cpu(own[number])))

    def exchange_weights(self) -> None:
        if self.ranks.size > 1:
            states = self.ranks.in_order(len(self.learners), lambda number: _on_cpu(self.learners[number].state_dict()))
            for learner, state in zip(self.learners, states, strict=True):
                learner.load_state_dict(state)


def _on_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.cpu() for name, tensor in tensors.items()}
