"""What a protocol works with: it runs attacks on one block of images at one radius, and submits what they find."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from seawall.attacks.engine import Attack, Engine, Outcome, Rows, keep_nearest
from seawall.auditing.guide import Guide
from seawall.auditing.journal import Journal, Resumption, SaveError
from seawall.auditing.ledger import CrossedBounds, Ledger
from seawall.auditing.log import AuditLog, Stage
from seawall.auditing.model_prover import ModelProver
from seawall.auditing.progress import BlockProgress
from seawall.models.adapter import ModelAdapter
from seawall.models.behaviour import Behaviour
from seawall.models.scores import folded, lead
from seawall.models.surfaces import Classifier, Surface
from seawall.runtime.storage import digest
from seawall.threats.threat import Threat


@dataclass(frozen=True)
class SearchState:
    """What the attacks have done so far. Each tensor has one row for each image."""

    nearest: Outcome  # the nearest miss, whose gap is infinite before any attack
    attacked: Tensor
    unconfirmed: Tensor  # the search saw an error there, and the deployed model did not
    bounded: Tensor  # the cheap bounds have had their turn
    diverged: Tensor  # one flag: the model's backward pass failed on some batch
    failed: set[tuple[str, bool, bool]] = field(default_factory=set)  # guides that raised: name, gradient, blur

    @classmethod
    def start(cls, origin: Tensor) -> Self:
        flags = origin.new_zeros(len(origin), dtype=torch.bool)
        return cls(
            Outcome.unattacked(origin),
            attacked=flags,
            unconfirmed=flags.clone(),
            bounded=flags.clone(),
            diverged=torch.tensor(False),
        )


@dataclass(frozen=True, kw_only=True)
class AttackContext:
    adapter: ModelAdapter
    surrogates: list[ModelAdapter]
    behaviour: Behaviour
    prover: ModelProver | None
    ledger: Ledger
    threat: Threat
    wanted: Tensor  # the images to attack; the others are settled by a larger radius
    largest_radius: bool
    scores: Classifier  # the model's logits, or a guide's where those show no progress
    clean: Tensor  # the clean scores, on that scale
    depth: float  # how far below 0 a lead on that scale must be, to survive rounding
    state: SearchState
    log: AuditLog
    journal: Journal
    progress: BlockProgress
    seed: int
    generator: torch.Generator  # for the search's own decisions; each attack has a stream of its own
    deadline: float

    @property
    def origin(self) -> Tensor:
        return self.ledger.origin

    @property
    def labels(self) -> Tensor:
        return self.ledger.labels

    @property
    def is_open(self) -> Tensor:
        """Whether each image still needs attacking."""
        return self.wanted & self.ledger.undecided(self.threat)

    @property
    def ruled_out(self) -> Tensor:
        """(images, classes) bools: the classes that are no error or that a proof excludes, and so need no attack."""
        return self.ledger.ruled_out(self.threat)

    @cached_property
    def clean_gap(self) -> Tensor:
        """How far each image is from an error with no attack, on the scale of `scores`."""
        return lead(folded(self.clean, self.labels, self.ledger.roles), self.labels)

    @property
    def nearest(self) -> Outcome:
        return self.state.nearest

    @property
    def passes(self) -> int:
        return self.adapter.counter.count

    @property
    def batch_size(self) -> int:
        return min(adapter.batch_size for adapter in (self.adapter, *self.surrogates))

    def open_images(self) -> Tensor:
        return self.is_open.nonzero()[:, 0]

    def out_of_time(self) -> bool:
        return time.monotonic() > self.deadline

    def is_unfinished(self) -> bool:
        return bool(self.is_open.any()) and not self.out_of_time()

    def scores_at(self, points: Tensor) -> Tensor:
        return self.evaluate(self.scores, points)

    def evaluate(self, function: Classifier, points: Tensor) -> Tensor:
        """Forward passes, in batches and through the journal."""
        runs = points.split(self.adapter.rows_per_run)
        return torch.cat(
            [self.journal.call("scores", lambda run: self.adapter.batched(function, run), run) for run in runs]
        )

    def leads(self, images: Tensor, points: Tensor) -> Tensor:
        return lead(self.ledger.fold(self.scores_at(points), images), self.labels[images])

    def rivals(self, scores: Tensor, images: Tensor, most: int) -> Tensor:
        """(rivals, images): the errors with the highest scores. An image that has too few repeats its first."""
        no_errors = self.ledger.no_errors[images]
        most = min(most, int((~no_errors).sum(1).max()))
        best = scores.nan_to_num().masked_fill(no_errors, -torch.inf).topk(most, dim=1)
        return torch.where(best.values > -torch.inf, best.indices, best.indices[:, :1]).T

    def rows(self, images: Tensor, targets: Tensor | None = None, start: Tensor | None = None) -> Rows:
        return Rows(self.origin[images], self.labels[images], targets, start, roles=self.ledger.roles_of(images))

    def measured_by(self, scores: Classifier) -> Self:
        """A context whose gaps are on the scale of other scores. They must give the deployed model's class.

        It shares this one's state, in which the gaps that were measured so far no longer count.
        """
        self.nearest.gap.fill_(torch.inf)
        return replace(self, scores=scores, clean=self.evaluate(scores, self.origin), depth=0.0)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Count the passes, the time and the breaks under this name."""
        started, passes, standing = time.monotonic(), self.passes, self._standing()
        self.progress.begin(name, len(self.open_images()))
        yield
        broke = standing - self._standing() if self.largest_radius else 0
        self.log.add_stage(Stage(name, broke, self.passes - passes, time.monotonic() - started))

    def run(
        self,
        attack: Attack,
        guide: Guide,
        images: Tensor,
        targets: Tensor | None = None,
        start: Tensor | None = None,
        include_broken: bool = False,
    ) -> Outcome:
        """Attack one row for each entry of `images`, and submit the breaks."""
        result = Outcome.unattacked(self.origin[images])
        for rows in self.in_runs(torch.arange(len(images), device=images.device)):
            rows = rows if include_broken else rows[self.is_open[images[rows]]]
            some = images[rows]
            aims, starts = (None if given is None else given[rows] for given in (targets, start))
            if len(rows) and (
                outcome := self.attempt(attack, guide, self.rows(some, aims, starts)._replace(image=some))
            ):
                for whole, part in zip(result, outcome, strict=True):
                    whole[rows] = part
                self._note(some, outcome)
        return result

    def attempt(self, attack: Attack, guide: Guide, rows: Rows, threat: Threat | None = None) -> Outcome | None:
        """Run an attack, and submit nothing. A guide that raises is tried without its blur, and then dropped."""
        for fitted in dict.fromkeys((guide.fit(attack), replace(guide.fit(attack), blur=0.0))):
            key = guide.name, fitted.rule.needs_gradient, bool(fitted.blur)
            if key not in self.state.failed:
                with self.tolerating(f"{guide.name}, with blurred slopes" if fitted.blur else guide.name):
                    return self.run_engine(fitted, guide.surface, rows, threat)
                self.state.failed.add(key)
        return None

    def has_failed(self, guide: Guide) -> bool:
        return (guide.name, True, False) in self.state.failed

    @contextmanager
    def tolerating(self, name: str) -> Iterator[None]:
        """Turn the failure of a guide or of a user's attack into a finding. A fault of the model itself is raised."""
        try:
            yield
        except torch.OutOfMemoryError, SaveError, CrossedBounds:
            raise
        except Exception as error:  # a user's code may fail in any way
            self.adapter.deployed(self.origin[:1])
            self.report_failure(name, error)

    def report_failure(self, name: str, error: Exception) -> None:
        reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        self.log.add_finding(f"dropped {name}", f'The search went on without "{name}", which failed with {reason}')

    def run_engine(self, attack: Attack, surface: Surface, rows: Rows, threat: Threat | None = None) -> Outcome:
        def work(engine: Engine) -> dict[str, Tensor]:
            return replace(engine, threat=threat or self.threat).run(attack, surface, rows)._asdict()

        places = [part for part in (rows.image, rows.labels, rows.targets) if part is not None]
        return Outcome(**self.recorded(f"{attack.steps} steps on {digest(places)[:16]}", work))

    def recorded(self, name: str, work: Callable[[Engine], dict[str, Tensor]]) -> dict[str, Tensor]:
        """Do some work with an engine as one step of the journal."""

        def step(resumption: Resumption) -> dict[str, Tensor]:
            diverged = torch.zeros((), dtype=torch.bool)
            engine = Engine(
                self.threat,
                generator=resumption.generator,
                batch_size=self.batch_size,
                depth=self.depth,
                interrupt=self.tick,
                diverged=lambda: diverged.fill_(True),
                checkpoints=resumption,
            )
            return {**work(engine), "diverged": diverged}

        result = dict(self.journal.run(name, step, interrupted=self.out_of_time))
        if result.pop("diverged"):
            words = (
                "The model's backward pass failed on some batches, as an adjoint ODE solver's does when it diverges."
            )
            self.state.diverged.fill_(True)
            self.log.add_finding("diverged", words)
        return result

    def tick(self) -> bool:
        """Called before each step of an attack. Shows the progress, and returns whether the attack must stop."""
        self.progress.show()
        return self.out_of_time()

    def submit(self, images: Tensor, points: Tensor) -> None:
        """Put one point for each image to the deployed model."""
        self.state.attacked[images] = True
        self.ledger.submit(self.threat, images, points)

    def submit_close_calls(self) -> None:
        """Ties, and errors too shallow for the search to have stopped at."""
        close = (self.is_open & (self.nearest.gap <= self.depth)).nonzero()[:, 0]
        self.ledger.submit(self.threat, close, self.nearest.point[close])

    def run_alone(self, name: str, attack: Callable[[Rows], Tensor], bound: Threat) -> None:
        """Attack every image, broken or not, and count those that withstand this one attack within `bound`."""
        withstood = 0
        with self.stage(name):
            self.progress.begin(name, int(self.wanted.sum()))
            for images in self.in_runs((self.wanted & (self.ledger.upper > 0)).nonzero()[:, 0]):
                origin = self.origin[images]
                points = bound.or_origin(origin, bound.mend_rounding(origin, attack(self.rows(images))))
                right = ~self.ledger.is_error(self.ledger.judge(points), images)
                withstood += int(right.sum())
                self.state.attacked[images] = True
                new = ~right & self.is_open[images]
                self.submit(images[new], points[new])
        if self.largest_radius:
            self.log.add_stage(Stage(name, withstood=withstood))

    def in_runs(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.tensor_split(-(-len(rows) // self.adapter.rows_per_run)) if len(rows) else ()

    def _standing(self) -> int:
        return int(self.ledger.standing(self.threat).sum())

    def _note(self, images: Tensor, outcome: Outcome) -> None:
        """Keep each image's nearest miss, and submit those that the search takes for breaks."""
        point, gap = self.nearest.point, self.nearest.gap
        self.state.attacked[images] = True
        improved = keep_nearest(
            point, gap, images, outcome.point, torch.where(self.is_open[images], outcome.gap, torch.inf)
        )
        hopeful = improved[gap[improved] < -self.depth]
        if len(hopeful):
            refused = hopeful[~self.ledger.submit(self.threat, hopeful, point[hopeful])]
            gap[refused], self.state.unconfirmed[refused] = torch.inf, True
