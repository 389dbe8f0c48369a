"""Whether a model gives an image the same scores in every call and in every batch."""

import pickle
import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from seawall.models.adapter import ModelAdapter
from seawall.models.scores import for_scale
from seawall.models.state import stateful_error
from seawall.runtime.seeds import seeded

# Changes smaller than this share of the scores' spread are put down to rounding.
NEGLIGIBLE = 1e-4
# A draw that comes up in a quarter of the calls is missed once in 10,000 audits. Rarer ones are looked for where the
# model is seen to use a global random stream.
CALLS, CALLS_IF_IT_DRAWS = 32, 400


@dataclass(frozen=True)
class Behaviour:
    randomised: bool = False
    draws_for_batch: bool = False  # one draw serves all the images of a call
    follows_seed: bool = True  # the global seeds fix its draws
    batch_dependent: bool = False


def tolerance(adapter: ModelAdapter, scores: Tensor) -> float:
    """How far rounding alone may move scores like these."""
    scores = for_scale(scores)
    spread, size = float((scores - scores.mean()).square().mean().sqrt()), float(scores.abs().max())
    return max(NEGLIGIBLE, 4 * adapter.precision) * spread + 2 * torch.finfo(scores.dtype).eps * size


def differ(adapter: ModelAdapter, first: Tensor, second: Tensor) -> bool:
    """Whether two sets of the model's scores are further apart than rounding explains."""
    # The second term is for a masked class, whose score is rounded more coarsely than the others.
    allowed = tolerance(adapter, adapter.probe_scores) + 2 * torch.finfo(first.dtype).eps * first.abs()
    return bool(((first - second).nan_to_num(0, 0, 0).abs() > allowed).any())


def probe_behaviour(adapter: ModelAdapter, images: Tensor) -> Behaviour:
    """`images` are a few of the user's. A model that keeps state between calls is refused."""
    probes = _Probes(adapter, torch.cat([adapter.probes[:1], images[:3]]))
    with seeded(0):
        streams = _stream_states()
        first = probes.scores()
        uses_streams = _stream_states() != streams
    probes.scores(1 - probes.batch.square())
    follows_seed = not probes.differ(first, probes.scores(seed=0))
    if not follows_seed:
        probes.refuse_state()
    if (
        follows_seed
        and not probes.varies(first, CALLS_IF_IT_DRAWS if uses_streams else 0)
        and not probes.varies_alone()
    ):
        return Behaviour(batch_dependent=probes.depends_on_batch(first))
    batch_dependent = follows_seed and probes.depends_on_batch(first)
    return Behaviour(True, probes.draws_for_batch(), follows_seed, batch_dependent)


def _stream_states() -> tuple[object, ...]:
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    of_torch = [state.numpy().tobytes() for state in (torch.get_rng_state(), *cuda)]
    return of_torch, pickle.dumps(np.random.get_state()), random.getstate()


class _Probes:
    def __init__(self, adapter: ModelAdapter, batch: Tensor) -> None:
        self.adapter, self.batch = adapter, batch[: adapter.batch_size]

    def scores(self, batch: Tensor | None = None, seed: int | None = None) -> Tensor:
        if seed is not None:
            with seeded(seed):
                return self.scores(batch)
        return self.adapter.deployed(self.batch if batch is None else batch).nan_to_num(0, 0, 0)

    def differ(self, first: Tensor, second: Tensor) -> bool:
        return differ(self.adapter, first, second)

    def varies(self, first: Tensor, calls: int) -> bool:
        # Fresh noise as well, since votes or classes may hide the draws on any fixed image.
        for call in range(calls):
            batch = torch.rand_like(self.batch) if call % 2 else self.batch
            if self.differ(self.scores(batch) if call % 2 else first, self.scores(batch)):
                return True
        return False

    def varies_alone(self) -> bool:
        """The model may have a generator of its own."""
        first, *others = (self.scores(self.batch[:1]) for _ in range(CALLS))
        return any(self.differ(first, other) for other in others)

    def depends_on_batch(self, first: Tensor) -> bool:
        half = len(self.batch) // 2
        mixed = torch.cat([self.batch[:half], 1 - self.batch[half:].square()])
        # The probe image spans [0, 1], and so hides a model that scales each batch by its range.
        copies = self.batch[-1:].expand_as(self.batch)
        return half > 0 and (
            self.differ(first[:half], self.scores(mixed, seed=0)[:half])
            or self.differ(first[-1:], self.scores(copies, seed=0)[-1:])
        )

    def draws_for_batch(self) -> bool:
        """Whether copies of an image in one call get the same scores, or nearly so beside other calls."""
        if len(self.batch) < 2:
            return False
        calls = torch.stack([self.scores(self.batch[:1].repeat(2, 1, 1, 1)) for _ in range(CALLS)])
        return bool((calls[:, 0] - calls[:, 1]).square().mean() <= calls.var(0).mean())

    def refuse_state(self) -> None:
        """Tell state apart from a generator of the model's own, which the global seeds do not reach either."""
        guard, other = self.adapter.guard, 1 - self.batch.square()
        if changed := guard.changes():
            fresh = []
            for _ in range(CALLS):
                guard.reset()
                fresh.append(self.scores(seed=0))
            guard.reset()
            if not any(self.differ(fresh[0], scores) for scores in fresh):
                raise stateful_error(changed)
        # State that we cannot see shows as a drift, or as an answer that follows from the call before.
        after_other, repeated = [], torch.stack([self.scores(seed=0) for _ in range(CALLS)])
        for _ in range(CALLS // 4):
            self.scores(other)
            after_other.append(self.scores(seed=0))
        drifts = (
            repeated.diff(dim=0).square().mean() < 0.2 * repeated.var(0).mean()
            and repeated.diff(dim=0).flatten(1).any(1).all()
        )
        steady = not any(self.differ(some[-1], one) for some in (after_other, repeated[1:]) for one in some)
        if drifts or (steady and self.differ(after_other[-1], repeated[-1])):
            raise stateful_error([])
