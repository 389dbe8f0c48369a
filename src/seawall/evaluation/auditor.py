"""Runs a protocol over all blocks of images and all radii, and sums up."""

import time
from dataclasses import dataclass, field
from pathlib import Path

import cattrs
import torch
from torch import Tensor

from seawall.core import storage
from seawall.core.progress import Update
from seawall.core.runtime import seeded, stream
from seawall.core.threat import Threat
from seawall.data.images import ImageSet
from seawall.evaluation import sanity
from seawall.evaluation.campaign import Campaign, Record
from seawall.evaluation.effort import EFFORTS
from seawall.evaluation.ledger import NO_CLASS, Ledger, predictions
from seawall.evaluation.protocols import Protocol
from seawall.evaluation.provenance import Provenance
from seawall.evaluation.result import AuditResult, CurvePoint
from seawall.evaluation.statistics import binomial_interval
from seawall.models.subject import Subject

# Images are audited in blocks, so that working memory does not grow with their number.
BLOCK_PIXELS, SMALLEST_BLOCK, LARGEST_BLOCK = 2**22, 32, 1000
DESCRIBED_IMAGES = 500


@dataclass(frozen=True)
class Brief:
    """What to run."""

    threats: list[Threat]  # from the largest radius down
    protocol: Protocol
    effort: str
    seed: int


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
    """All that a resumed audit needs to know of the blocks before, beside their verdicts."""

    record: Record = field(default_factory=Record)
    passes: int = 0
    seconds: float = 0.0
    clean_seconds: float = 0.0


class Auditor:
    def __init__(self, subject: Subject, surrogates: list[Subject], images: ImageSet, brief: Brief) -> None:
        self.subject, self.surrogates, self.images, self.brief = subject, surrogates, images, brief
        self.account, self.tensors = Account(), dict[str, Tensor]()
        self.steadiness = sanity.check_steadiness(subject, images.batch(slice(4))[0], self.account.record)
        self._clock = time.monotonic()
        if brief.protocol.name != "seawall" and subject.offered():
            words = f"This defence can mask gradients, so the {brief.protocol.name} protocol may overrate it."
            self.account.record.find("protocol", f"{words} Publish the default protocol's figure.", doubt=True)

    def run(self, deadline: float, update: Update, folder: Path | None = None) -> None:
        """With a folder, each finished block is stored there, and blocks that are there already are not repeated."""
        size = min(LARGEST_BLOCK, max(SMALLEST_BLOCK, BLOCK_PIXELS // self.subject.sample[0].numel()))
        blocks = torch.arange(len(self.images)).tensor_split(-(-len(self.images) // size))
        for number, block in enumerate(blocks):
            path = folder and folder / f"block-{number}.safetensors"
            if path and path.exists():
                verdicts, note = storage.read_tensors(path)
                self._settle()
                self.account = cattrs.structure(storage.decode("seawall-audit-block", note, path), Account)
            else:
                with seeded(self.brief.seed, number):
                    verdicts = vars(self._audit_block(block, number, len(blocks), deadline, update))
                self._settle()
                if path and len(blocks) > 1:
                    note = storage.encode("seawall-audit-block", cattrs.unstructure(self.account))
                    storage.write_tensors(path, verdicts, note)
            for name, values in verdicts.items():
                if not number:
                    self.tensors[name] = torch.empty(len(self.images), *values.shape[1:], dtype=values.dtype)
                self.tensors[name][block] = values.cpu()

    def _settle(self) -> None:
        """Move the passes and the time since the last call to the account."""
        for model in self.subject, *self.surrogates:
            self.account.passes += model.passes
            model.passes = 0
        now = time.monotonic()
        self.account.seconds, self._clock = self.account.seconds + now - self._clock, now

    def _audit_block(self, block: Tensor, number: int, blocks: int, deadline: float, update: Update) -> Verdicts:
        subject, brief = self.subject, self.brief
        origin, labels = (part.to(subject.device) for part in self.images.batch(block))
        started = time.monotonic()
        clean = subject.deployed(origin)
        depth = subject.rounding_depth(clean) + 2 * self.steadiness.noise
        self.account.clean_seconds += time.monotonic() - started
        ledger = Ledger.start(brief.threats[0], subject.deployed, origin, labels, predictions(clean), depth)
        verdicts = Verdicts.before_attacks(ledger)
        threats = [threat for threat in brief.threats if threat.eps > 0]
        jobs = blocks * len(threats)
        for index, threat in enumerate(threats):
            if index:
                ledger.shrink(threat)
            job, now = number * len(threats) + index, time.monotonic()
            campaign = Campaign(
                *(subject, self.surrogates, ledger, clean, subject.scores, self.account.record),
                seed=brief.seed,
                generator=stream(brief.seed, job),
                largest_radius=not index,
                randomised=self.steadiness.randomised,
                deadline=now + (deadline - now) / (jobs - job),
                update=lambda done, status, job=job: update((job + done) / jobs, status),  # type: ignore[misc]
            )
            if ledger.open.any() or not index:
                brief.protocol(campaign, EFFORTS[brief.effort])
                self._close(campaign)
            verdicts.enter(ledger)
        return verdicts

    def _close(self, campaign: Campaign) -> None:
        ledger = campaign.ledger
        with campaign.stage("final verdicts"):
            if self.steadiness.randomised or self.steadiness.batch_dependent:
                ledger.judge_afresh()
            else:
                # Ties, and breaks too shallow for the search to have stopped at.
                close = (ledger.open & (ledger.gap <= ledger.depth)).nonzero()[:, 0]
                ledger.submit(close, ledger.point[close])

    def result(self, provenance: Provenance) -> AuditResult:
        images, brief, record, classes = self.images, self.brief, self.account.record, self.subject.classes
        verdicts, count = Verdicts(**self.tensors), len(images)
        robust, correct = verdicts.broken_at.isinf(), verdicts.clean_predictions == images.labels
        nan_images = int((verdicts.adversarial_predictions == NO_CLASS).sum())
        sanity.check_verdicts(verdicts.clean_predictions, images.labels, classes, nan_images, record)
        standing = {threat.eps: int((verdicts.broken_at > threat.eps).sum()) for threat in reversed(brief.threats)}
        curve = [CurvePoint(eps, left / count, binomial_interval(left, count)) for eps, left in standing.items()]
        described = torch.linspace(0, count - 1, min(count, DESCRIBED_IMAGES)).long()
        clean, labels = images.batch(described)
        details = self.subject.describe(clean, verdicts.adversarial[described], labels)
        self._settle()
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
            norm=brief.threats[0].norm,
            eps=brief.threats[0].eps,
            protocol=brief.protocol.name,
            effort=brief.effort,
            seed=brief.seed,
            float_only_breaks=int((correct & ~robust & ~verdicts.eight_bit).sum()),
            nan_images=nan_images,
            passes=self.account.passes,
            seconds=self.account.seconds,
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
