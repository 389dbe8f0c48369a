"""What every audit protocol works with: a way to run attacks that keeps the ledger, the bill and the clock."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from seawall.attacks.engine import Attack, Engine, Outcome, Rows
from seawall.auditing.guide import Guide
from seawall.auditing.ledger import Ledger
from seawall.auditing.result import Stage
from seawall.models.adapter import ModelAdapter
from seawall.models.scores import predictions
from seawall.models.surfaces import Classifier
from seawall.runtime.progress import Update
from seawall.threats.threat import Threat


@dataclass
class Record:
    """What an audit has found, and what that cost."""

    stages: dict[str, Stage] = field(default_factory=dict)
    findings: dict[str, str] = field(default_factory=dict)
    reliable: bool = True
    cut_short: bool = False

    def find(self, kind: str, words: str, doubt: bool = False) -> None:
        """Keep the first finding of each kind."""
        self.findings.setdefault(f"{kind} {doubt}", words)
        self.reliable &= not doubt

    def bill(self, stage: Stage) -> None:
        old = self.stages.get(stage.name, Stage(stage.name))
        withstood = old.withstood if stage.withstood is None else (old.withstood or 0) + stage.withstood
        totals = old.broke + stage.broke, old.passes + stage.passes, old.seconds + stage.seconds
        self.stages[stage.name] = Stage(stage.name, *totals, withstood)

    def absorb(self, other: "Record") -> None:
        for stage in other.stages.values():
            self.bill(stage)
        for kind, words in other.findings.items():
            self.findings.setdefault(kind, words)
        self.reliable &= other.reliable
        self.cut_short |= other.cut_short


@dataclass
class AttackContext:
    """The attack on one block of images at one radius."""

    adapter: ModelAdapter
    surrogates: list[ModelAdapter]
    ledger: Ledger
    clean: Tensor  # the clean scores, on the scale of `scores`
    scores: Classifier  # the deployed scores, or the logits behind them where those are saturated
    record: Record
    seed: int
    generator: torch.Generator
    largest_radius: bool
    randomised: bool
    deadline: float
    update: Update
    # The protocol's estimate of the passes that a standing image will take, for the progress bar.
    passes_per_image: float = 1.0

    def __post_init__(self) -> None:
        self._first_pass, self._status, self._done = self._passes(), "", 0.0
        self._standing = len(self.open_images())

    def out_of_time(self) -> bool:
        """Asked before each step of each attack, so it also moves the progress bar."""
        expected = self.passes_per_image * self._standing + 15 * len(self.clean)
        self._done = max(self._done, min(0.97, (self._passes() - self._first_pass) / expected))
        self.update(self._done, self._status)
        late = time.monotonic() > self.deadline
        self.record.cut_short |= late
        return late

    def engine(self) -> Engine:
        return Engine(
            self.ledger.threat,
            self.generator,
            self.adapter.batch_size,
            self.ledger.depth,
            self.out_of_time,
            self._diverged,
        )

    def _diverged(self) -> None:
        words = "The model's backward pass failed on some batches, as an adjoint ODE solver's does when it diverges."
        self.record.find("diverged", words, doubt=True)

    @property
    def threat(self) -> Threat:
        return self.ledger.threat

    @property
    def origin(self) -> Tensor:
        return self.ledger.origin

    @property
    def labels(self) -> Tensor:
        return self.ledger.labels

    @property
    def is_open(self) -> Tensor:
        """Whether each image still needs attacking."""
        return self.ledger.open

    @property
    def nearest(self) -> Outcome:
        """Each open image's nearest miss so far. Its gap is infinite before any attack."""
        return Outcome(self.ledger.point, self.ledger.gap)

    @property
    def passes(self) -> int:
        return self._passes()

    def scores_at(self, points: Tensor) -> Tensor:
        return self.adapter.batched(self.scores, points)

    def open_images(self) -> Tensor:
        return self.ledger.open.nonzero()[:, 0]

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Bill the passes, the time and the breaks to this name."""
        self._status, self._standing = name, len(self.open_images())
        started, passes, standing = time.monotonic(), self._passes(), int(self.ledger.standing.sum())
        yield
        broke = standing - int(self.ledger.standing.sum())
        self.record.bill(Stage(name, broke, self._passes() - passes, time.monotonic() - started))

    def run(
        self,
        attack: Attack,
        guide: Guide,
        images: Tensor,
        targets: Tensor | None = None,
        start: Tensor | None = None,
        include_broken: bool = False,
    ) -> Outcome:
        """Attack one row for each entry of `images`, and tell the ledger."""
        ledger = self.ledger
        result = Outcome(ledger.origin[images], ledger.origin.new_full((len(images),), torch.inf))
        for rows in self._runs(torch.arange(len(images), device=images.device)):
            rows = rows if include_broken else rows[ledger.open[images[rows]]]
            if len(rows):
                some = images[rows]
                aims, starts = (None if given is None else given[rows] for given in (targets, start))
                work = Rows(ledger.origin[some], ledger.labels[some], aims, starts, some)
                outcome = self.engine().run(guide.fit(attack), guide.surface, work)
                result.point[rows], result.gap[rows] = outcome
                ledger.note(some, *outcome)
        return result

    def run_alone(self, name: str, attack: Callable[[Rows], Tensor], bound: Threat) -> None:
        """Attack every image, broken or not, and count those that withstand this one attack within `bound`."""
        ledger, withstood = self.ledger, 0
        with self.stage(name):
            self._standing = int(ledger.wanted.sum())
            for images in self._runs(ledger.wanted.nonzero()[:, 0]):
                origin, labels = ledger.origin[images], ledger.labels[images]
                points = bound.or_origin(origin, attack(Rows(origin, labels)))
                right = predictions(ledger.judge(points)) == labels
                withstood += int(right.sum())
                new = ~right & ledger.standing[images]
                ledger.submit(images[new], points[new])
        if self.largest_radius:
            self.record.bill(Stage(name, withstood=withstood))

    def _runs(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.tensor_split(-(-len(rows) // self.adapter.rows_per_run)) if len(rows) else ()

    def _passes(self) -> int:
        return self.adapter.passes + sum(surrogate.passes for surrogate in self.surrogates)
