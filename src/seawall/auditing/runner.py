"""Runs a protocol over all blocks of images and all radii, and sums up."""

import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import cattrs
import torch
from torch import Tensor

from seawall.auditing import sanity
from seawall.auditing.context import AttackContext, Record
from seawall.auditing.ledger import Ledger
from seawall.auditing.protocols.catalogue import Protocol
from seawall.auditing.provenance import Provenance
from seawall.auditing.result import AuditResult, CurvePoint
from seawall.auditing.search.effort import EFFORTS
from seawall.auditing.statistics import binomial_interval
from seawall.data.images import ImageSet
from seawall.models.adapter import ModelAdapter
from seawall.models.scores import NO_CLASS, predictions
from seawall.runtime import storage
from seawall.runtime.devices import within_memory
from seawall.runtime.progress import Update
from seawall.runtime.ranks import Ranks
from seawall.runtime.seeds import seeded, stream
from seawall.runtime.spool import Spool
from seawall.threats.threat import Threat

# Images are audited in blocks, so that working memory does not grow with their number.
BLOCK_PIXELS, SMALLEST_BLOCK, LARGEST_BLOCK = 2**22, 32, 500
GPU_BLOCK_SCALE = 10
BLOCK = "block-{}-of-{}.safetensors"
DESCRIBED_IMAGES = 500


@dataclass(frozen=True)
class AuditConfig:
    """What to run."""

    threats: list[Threat]  # from the largest radius down
    protocol: Protocol
    effort: str
    seed: int
    ranks: Ranks


@dataclass
class Verdicts:
    """For each image, over all radii."""

    clean_predictions: Tensor
    adversarial_predictions: Tensor
    adversarial: Tensor
    eight_bit: Tensor
    broken_at: Tensor

    @classmethod
    def before_attacks(cls, ledger: Ledger) -> "Verdicts":
        broken_at = torch.where(ledger.correct, torch.inf, 0).double()
        predicted = ledger.predicted
        return cls(predicted.clone(), predicted.clone(), ledger.origin.clone(), ledger.eight_bit.clone(), broken_at)

    def enter(self, ledger: Ledger) -> None:
        broken = ledger.correct & ~ledger.standing
        self.broken_at[broken] = ledger.threat.eps
        self.adversarial[broken] = ledger.point[broken]
        self.adversarial_predictions[broken] = ledger.predicted[broken]
        self.eight_bit[broken] = ledger.eight_bit[broken]


@dataclass
class Account:
    """All that an audit knows of some images, beside their verdicts."""

    record: Record = field(default_factory=Record)
    passes: int = 0
    seconds: float = 0.0
    clean_seconds: float = 0.0

    def absorb(self, other: "Account") -> None:
        self.record.absorb(other.record)
        self.passes += other.passes
        self.seconds += other.seconds
        self.clean_seconds += other.clean_seconds


def _update_job(update: Update, job: int, jobs: int, done: float, status: str) -> None:
    update((job + done) / jobs, status)


class Auditor:
    def __init__(
        self, adapter: ModelAdapter, surrogates: list[ModelAdapter], images: ImageSet, config: AuditConfig
    ) -> None:
        self.adapter, self.surrogates, self.images, self.config = adapter, surrogates, images, config
        self.account, self.tensors = Account(), dict[str, Tensor]()
        self._started = time.monotonic()
        self.steadiness = sanity.check_steadiness(adapter, images.batch(slice(4))[0], self.account.record)
        if config.protocol.name.endswith("-paper"):
            words = "A paper's own attacks are weak, and do not look for masked gradients."
            self.account.record.find("protocol", f"{words} Publish the default protocol's figure.", doubt=True)
        self.account.passes = self._take_passes()

    def run(self, deadline: float, update: Update, folder: Path | None = None) -> None:
        """With a folder, each finished block is stored there, and blocks that are there already are not repeated."""
        ranks, blocks = self.config.ranks, torch.arange(len(self.images)).tensor_split(self._block_count(folder))
        mine = ranks.mine(len(blocks))

        def work(number: int) -> tuple[dict[str, Tensor], Account]:
            path = folder / BLOCK.format(number, len(blocks)) if folder and len(blocks) > 1 else None
            if path and path.exists():
                verdicts, note = storage.read_tensors(path)
                return verdicts, cattrs.structure(storage.decode("seawall-audit-block", note, path), Account)
            place = mine.index(number), len(mine)
            job = partial(self._audit_block, blocks[number], number, place, deadline, update)
            verdicts, account = within_memory(job, self.adapter.halve_batch)
            if path:
                storage.write_tensors(
                    path, verdicts, storage.encode("seawall-audit-block", cattrs.unstructure(account))
                )
            return verdicts, replace(account, seconds=0)  # this process's own clock covers it

        spools: dict[str, Spool] = defaultdict(Spool)
        for verdicts, account in ranks.in_order(len(blocks), work):
            self.account.absorb(account)
            for name, values in verdicts.items():
                spools[name].append(values)
        self.tensors = {name: spool.finish() for name, spool in spools.items()}

    def _block_count(self, folder: Path | None) -> int:
        """A resumed audit keeps its blocks, whatever its device and its number of ranks."""
        if stored := folder and next(folder.glob(BLOCK.format("*", "*")), None):
            return int(stored.stem.rpartition("-")[2])
        scale, count = 1 if self.adapter.device.type == "cpu" else GPU_BLOCK_SCALE, len(self.images)
        size = max(SMALLEST_BLOCK, scale * min(LARGEST_BLOCK, self._images_in(BLOCK_PIXELS)))
        return max(-(-count // size), min(self.config.ranks.size, count // SMALLEST_BLOCK))

    def _images_in(self, pixels: int) -> int:
        return max(2, pixels // self.adapter.sample[0].numel())

    def _take_passes(self) -> int:
        passes = 0
        for model in self.adapter, *self.surrogates:
            passes, model.passes = passes + model.passes, 0
        return passes

    def _audit_block(
        self, block: Tensor, number: int, place: tuple[int, int], deadline: float, update: Update
    ) -> tuple[dict[str, Tensor], Account]:
        """`place` says how many of this rank's blocks come before this one, and how many it has."""
        adapter, config, account, started = self.adapter, self.config, Account(), time.monotonic()
        threats = [threat for threat in config.threats if threat.eps > 0]
        with seeded(config.seed, number):
            origin, labels = (part.to(adapter.device) for part in self.images.batch(block))
            clean = adapter.deployed(origin)
            depth = adapter.rounding_depth(clean) + 2 * self.steadiness.noise
            account.clean_seconds = time.monotonic() - started
            ledger = Ledger.start(config.threats[0], adapter.deployed, origin, labels, predictions(clean), depth)
            verdicts = Verdicts.before_attacks(ledger)
            for index, threat in enumerate(threats):
                if index:
                    ledger.shrink(threat)
                job, jobs, now = place[0] * len(threats) + index, place[1] * len(threats), time.monotonic()
                context = AttackContext(
                    *(adapter, self.surrogates, ledger, clean, adapter.scores, account.record),
                    seed=config.seed,
                    generator=stream(config.seed, number * len(threats) + index),
                    largest_radius=not index,
                    randomised=self.steadiness.randomised,
                    deadline=now + (deadline - now) / (jobs - job),
                    update=partial(_update_job, update, job, jobs),
                )
                if ledger.open.any() or not index:
                    config.protocol(context, EFFORTS[config.effort])
                    self._close(context)
                verdicts.enter(ledger)
        account.passes, account.seconds = self._take_passes(), time.monotonic() - started
        return {name: values.cpu() for name, values in vars(verdicts).items()}, account

    def _close(self, context: AttackContext) -> None:
        ledger = context.ledger
        with context.stage("final verdicts"):
            if self.steadiness.randomised or self.steadiness.batch_dependent:
                ledger.judge_afresh()
            else:
                # Ties, and breaks too shallow for the search to have stopped at.
                close = (ledger.open & (ledger.gap <= ledger.depth)).nonzero()[:, 0]
                ledger.submit(close, ledger.point[close])

    def result(self, provenance: Provenance) -> AuditResult:
        images, config, record, classes = self.images, self.config, self.account.record, self.adapter.classes
        verdicts, count = Verdicts(**self.tensors), len(images)
        robust, correct = verdicts.broken_at.isinf(), verdicts.clean_predictions == images.labels
        nan_images = int((verdicts.adversarial_predictions == NO_CLASS).sum())
        sanity.check_verdicts(verdicts.clean_predictions, images.labels, classes, nan_images, record)
        standing = {threat.eps: int((verdicts.broken_at > threat.eps).sum()) for threat in reversed(config.threats)}
        curve = [CurvePoint(eps, left / count, binomial_interval(left, count)) for eps, left in standing.items()]
        described = torch.linspace(0, count - 1, min(count, DESCRIBED_IMAGES, self._images_in(BLOCK_PIXELS))).long()
        clean, labels = images.batch(described)
        describe = partial(self.adapter.describe, clean, verdicts.adversarial[described], labels)
        details = config.ranks.decide(describe)
        names = images.class_names[:classes]
        return AuditResult(
            clean_accuracy=int(correct.sum()) / count,
            clean_interval=binomial_interval(int(correct.sum()), count),
            robust_accuracy=curve[-1].robust_accuracy,
            interval=curve[-1].interval,
            reliable=record.reliable,
            findings=list(record.findings.values()),
            cut_short=record.cut_short,
            images=count,
            norm=config.threats[0].norm,
            eps=config.threats[0].eps,
            protocol=config.protocol.name,
            effort=config.effort,
            seed=config.seed,
            float_only_breaks=int((correct & ~robust & ~verdicts.eight_bit).sum()),
            nan_images=nan_images,
            passes=self.account.passes + self._take_passes(),
            seconds=self.account.seconds + time.monotonic() - self._started,
            seconds_per_image=self.account.clean_seconds / count,
            curve=curve,
            stages=[stage for stage in record.stages.values() if stage.passes or stage.withstood is not None],
            class_names=[*names, *map(str, range(len(names), classes))],
            details=details,
            provenance=provenance,
            robust=robust,
            original=images.pixels,
            labels=images.labels,
            **self.tensors,
        )
