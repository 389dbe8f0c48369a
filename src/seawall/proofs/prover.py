"""The prover's interface. To prove an (image, class) pair is to show that the model never predicts that class for
any point of the threat around that image."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from seawall.proofs.capture import Capture
from seawall.proofs.cheap import Allowance, cheap_proofs
from seawall.proofs.errors import UnprovableError, first_line
from seawall.proofs.graph import Graph
from seawall.proofs.search import ImageSearch
from seawall.proofs.tracing import Model
from seawall.threats.threat import Threat

DEFAULT_ALLOWANCE = Allowance()
_END = object()


@dataclass(frozen=True)
class Seconds:
    """Search for about this long."""

    limit: float
    clock: Callable[[], float] = time.monotonic


@dataclass(frozen=True)
class Rounds:
    """The work that a search did. As a limit, it repeats that search."""

    count: int


@dataclass(frozen=True)
class SearchResult:
    """Its tensors are on the CPU."""

    proved: Tensor  # a bool for each class
    counterexample: Tensor | None  # an allowed image that the model gave to one of the rivals
    starts: Tensor  # a batch of allowed images from which to attack: one for an open class, the nearest miss first
    start_rivals: Tensor  # the class that each start came near to
    rounds: Rounds
    branches: int
    ended: bool  # whether more rounds would have changed nothing


@contextmanager
def _guarded() -> Iterator[None]:
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    except UnprovableError:
        raise
    except Exception as error:  # a failure proves nothing, and must not end the audit that asked
        raise UnprovableError(f"the prover failed on it ({first_line(error)})") from error


def _rounds_within(limit: Seconds | Rounds) -> Iterator[int]:
    """Counts from 1. With a clock, it stops when another round as long as the last would pass the limit."""
    if isinstance(limit, Rounds):
        yield from range(1, limit.count + 1)
        return
    started = last = limit.clock()
    for count in itertools.count(1):
        now = limit.clock()
        if now - started + (now - last) >= limit.limit:
            return
        last = now
        yield count


class Prover:
    """Proofs about one model. Making one, and each method, raises UnprovableError if none can be trusted.

    `model` maps a batch of pixels in [0, 1] to (batch, classes) scores, just as it is deployed. If it has one output,
    it predicts class 1 where that exceeds `threshold`. `sample` is a few images on the model's device, and
    `batch_size` is the largest batch in which the model is called. With `allow_tf32`, the margin for rounding covers
    the short products that torch's settings now allow, as they do by default for a GPU's convolutions.
    """

    def __init__(
        self, model: Model, sample: Tensor, *, batch_size: int, threshold: float = 0.0, allow_tf32: bool = True
    ) -> None:
        with _guarded():
            self._capture = Capture(model, sample, batch_size, threshold, allow_tf32)
        self.classes = self._capture.sketch.classes

    def check_unchanged(self) -> None:
        """Raises if the model no longer runs as it did at first, which voids the proofs so far. It takes one pass."""
        with _guarded():
            self._capture.check_unchanged()

    def bound(
        self,
        images: Tensor,
        labels: Tensor,
        threat: Threat,
        open_pairs: Tensor | None = None,
        allowance: Allowance = DEFAULT_ALLOWANCE,
        interrupt: Callable[[], bool] = lambda: False,
    ) -> Tensor:
        """Which of the open pairs the cheap bounds prove. Both are (images, classes) bools. By default all are open.

        Give the most promising images first: the bounds stop where they no longer prove any.
        """
        labels = labels.cpu()
        rivals = torch.arange(self.classes) != labels[:, None]
        wanted = rivals if open_pairs is None else rivals & open_pairs.cpu()
        proved = torch.zeros_like(wanted)

        def proofs(graph: Graph) -> Iterator[tuple[Tensor, Tensor]]:
            found = cheap_proofs(graph, images, labels, threat, wanted, allowance)
            return itertools.takewhile(lambda _: not interrupt(), found)

        with _guarded():
            hopes = ((pairs == wanted[rows]).all(1).any() for rows, pairs in proofs(self._capture.sketch))
            if self._capture.is_exported or any(hopes):
                for rows, pairs in proofs(self._capture.graph):
                    proved[rows] = pairs
                self._capture.check_unchanged()
        return proved

    def search(
        self,
        image: Tensor,
        label: int,
        threat: Threat,
        limit: Seconds | Rounds,
        rivals: Sequence[int] | None = None,
        interrupt: Callable[[], bool] = lambda: False,
        most: Rounds | None = None,
    ) -> SearchResult:
        """Work on one image, without a batch dimension, until it is proved or broken or the limit is reached.

        `rivals` are its open classes, the attack's nearest miss first. By default, all in an order of its own.
        `most` limits the rounds where `limit` is a time.
        """
        with _guarded():
            graph = self._capture.graph
            wanted = [each for each in (range(self.classes) if rivals is None else rivals) if each != label]
            search = ImageSearch(graph, image[None].to(graph.device), label, threat, self._predict)
            work = search.rounds(torch.tensor(wanted, dtype=torch.long, device=graph.device), rivals is not None)
            done, ended = 0, False
            for done in _rounds_within(limit):
                ended = next(work, _END) is _END
                if ended or interrupt() or Rounds(done) == most:
                    break
            self._capture.check_unchanged()
            starts, start_rivals = search.starts()
        return SearchResult(
            proved=search.proved.cpu(),
            counterexample=None if search.counterexample is None else search.counterexample.cpu(),
            starts=starts.cpu(),
            start_rivals=start_rivals,
            rounds=Rounds(done),
            branches=search.branches,
            ended=ended,
        )

    def _predict(self, images: Tensor) -> Tensor:
        capture = self._capture
        scores = torch.cat(
            [capture.model(part.to(capture.sample.dtype, copy=True)) for part in images.split(capture.batch_size)]
        )
        return (scores[:, 0] > capture.threshold).long() if scores.shape[1] == 1 else scores.argmax(1)
