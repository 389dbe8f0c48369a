"""`seawall.audit`: from a model and some images to a figure that can be published."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import seawall
from seawall.core.errors import InputError, look_up, require_positive
from seawall.core.progress import Update, progress_bar
from seawall.core.runtime import Device, stream
from seawall.core.threat import Eps, Threat, make_threat
from seawall.data.images import ImageSet, as_floats
from seawall.data.sources import Data, load_test, with_classes
from seawall.evaluation import sanity
from seawall.evaluation.campaign import Campaign, Record
from seawall.evaluation.effort import EFFORTS, Effort
from seawall.evaluation.ledger import NO_CLASS, Ledger, predictions
from seawall.evaluation.outputs import Key
from seawall.evaluation.protocols import PROTOCOLS
from seawall.evaluation.result import AuditResult, CurvePoint, binomial_interval
from seawall.evaluation.subject import Calling, Model, Subject, borrowed
from seawall.nets.normalise import PerChannel

# Images are audited in blocks, so that working memory does not grow with their number.
BLOCK_PIXELS, SMALLEST_BLOCK, LARGEST_BLOCK = 2**22, 32, 1000


def audit(
    model: Model,
    data: Data,
    eps: Eps | Iterable[Eps],
    norm: str = "linf",
    effort: str = "standard",
    seed: int = 0,
    *,
    n: int | None = None,
    minutes: float | None = None,
    surrogates: Sequence[Model] = (),
    protocol: str = "seawall",
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    output: Key = None,
    device: Device = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> AuditResult:
    """Attack a classifier, and count the images that it gets right whatever the attacks do within `eps`.

    `model` maps (batch, channels, height, width) pixels in [0, 1] to class scores. It is left as it was found.

    Args:
        data: A pair (images, labels), a Dataset, a DataLoader, a path or a data set's name.
        eps: The radius in pixel units, such as 0.03 or "8/255". Several values give an accuracy curve.
        n: Audit a random sample of this many images.
        minutes: Stop attacking after this long. The result is then labelled as cut short.
        surrogates: Other models for the same task, whose gradients may guide the attacks.
        protocol: "seawall", "autoattack" or "ecoc-paper".
        mean, std: The normalisation that the model and the surrogates expect.
        output: The position or name of the scores, where the model returns several tensors.
        device: Run a copy of the model on this device. By default, it runs where it is.
    """
    started = time.monotonic()
    threats = _threats(norm, eps)
    chosen = look_up("protocol", protocol, PROTOCOLS), look_up("effort", effort, EFFORTS)
    require_positive(**{k: v for k, v in {"n": n, "minutes": minutes, "batch_size": batch_size}.items() if v is not None})
    images = _images_for(model, data).sample(n or 2**62, seed)
    sample = images.batch(torch.linspace(0, len(images) - 1, min(len(images), 256)).long())[0]
    calling = Calling(mean, std, output, device, batch_size)
    with borrowed(model, sample, calling, seed) as subject, progress_bar("Auditing", progress) as update:
        if (highest := int(images.labels.max())) >= subject.classes:
            raise InputError(f"Label {highest} is out of range: the model has {subject.classes} classes.")
        auditor = Auditor(subject, subject.companions(surrogates, sample), images, threats, seed)
        auditor.run(*chosen, started + 60 * (minutes or math.inf), update)
        return auditor.result(protocol, effort, started)


def _threats(norm: str, eps: Eps | Iterable[Eps]) -> list[Threat]:
    """From the largest radius down."""
    several = isinstance(eps, Iterable) and not isinstance(eps, str) and getattr(eps, "ndim", 1) > 0
    values: list[Eps] = list(eps) if several else [eps]  # type: ignore[arg-type, list-item]
    if not values:
        raise InputError("Give at least one eps.")
    return sorted({make_threat(norm, value) for value in values}, key=lambda threat: -threat.eps)


def _images_for(model: Model, data: Data) -> ImageSet:
    """A model that seawall trained knows its image size, its class names and its training images."""
    images = load_test(data, getattr(model, "input_shape", None), getattr(model, "trained_on", ""))
    if not hasattr(model, "trained_on"):
        return images
    shape, names = vars(model)["input_shape"], vars(model)["class_names"]
    if images.shape != shape:
        raise InputError(f"The model takes images of shape {shape}, but these have shape {images.shape}.")
    return with_classes(images, names)


@dataclass
class Verdicts:
    """For each image, over all blocks and radii."""

    clean_predictions: Tensor
    adversarial_predictions: Tensor
    adversarial: Tensor
    eight_bit: Tensor
    broken_at: Tensor

    def enter(self, ledger: Ledger, block: Tensor) -> None:
        broken = ledger.correct & ~ledger.standing
        rows = block[broken.cpu()]
        self.broken_at[rows] = ledger.threat.eps
        self.adversarial[rows] = ledger.point[broken].cpu()
        self.adversarial_predictions[rows] = ledger.predicted[broken].cpu()
        self.eight_bit[rows] = ledger.eight_bit[broken].cpu()


class Auditor:
    def __init__(
        self, subject: Subject, surrogates: list[Subject], images: ImageSet, threats: list[Threat], seed: int
    ) -> None:
        self.subject, self.surrogates, self.images, self.threats, self.seed = subject, surrogates, images, threats, seed
        self.record = Record()
        count = len(images)
        self.verdicts = Verdicts(
            *(torch.empty(count, dtype=torch.long) for _ in range(2)),
            adversarial=images.pixels.to(as_floats(images.pixels[:1]).dtype, copy=True),
            eight_bit=torch.zeros(count, dtype=torch.bool),
            broken_at=torch.full((count,), torch.inf, dtype=torch.float64),
        )
        if images.pixels.dtype == torch.uint8:
            self.verdicts.adversarial /= 255
        self.steadiness = sanity.check_steadiness(subject, images.batch(slice(4))[0], self.record)

    def run(self, protocol: Callable[[Campaign, Effort], None], effort: Effort, deadline: float, update: Update) -> None:
        size = min(LARGEST_BLOCK, max(SMALLEST_BLOCK, BLOCK_PIXELS // self.images.pixels[0].numel()))
        blocks = torch.arange(len(self.images)).tensor_split(-(-len(self.images) // size))
        threats = [threat for threat in self.threats if threat.eps > 0]
        jobs = len(blocks) * len(threats)
        for number, block in enumerate(blocks):
            ledger, clean = self._open_ledger(block)
            for index, threat in enumerate(threats):
                if index:
                    ledger.shrink(threat)
                job, now = number * len(threats) + index, time.monotonic()
                campaign = Campaign(
                    *(self.subject, self.surrogates, ledger, clean, self.subject.scores, self.record),
                    generator=stream(self.seed, job),
                    randomised=self.steadiness.randomised,
                    deadline=now + (deadline - now) / (jobs - job),
                    update=lambda done, status, job=job: update((job + done) / jobs, status),  # type: ignore[misc]
                )
                if ledger.open.any():
                    protocol(campaign, effort)
                    self._close(campaign)
                self.verdicts.enter(ledger, block)

    def _open_ledger(self, block: Tensor) -> tuple[Ledger, Tensor]:
        origin, labels = (part.to(self.subject.device) for part in self.images.batch(block))
        clean = self.subject.deployed(origin)
        predicted = predictions(clean)
        self.verdicts.clean_predictions[block] = self.verdicts.adversarial_predictions[block] = predicted.cpu()
        self.verdicts.broken_at[block[(predicted != labels).cpu()]] = 0
        depth = sanity.safe_depth(clean, self.subject.dtype, self.steadiness)
        return Ledger.start(self.threats[0], self.subject.deployed, origin, labels, predicted, depth), clean

    def _close(self, campaign: Campaign) -> None:
        ledger = campaign.ledger
        with campaign.stage("final verdicts"):
            if self.steadiness.randomised or self.steadiness.batch_dependent:
                ledger.judge_afresh()
            else:
                # Ties, and breaks too shallow for the search to have stopped at.
                close = (ledger.open & (ledger.gap <= ledger.depth)).nonzero()[:, 0]
                ledger.submit(close, ledger.point[close])

    def result(self, protocol: str, effort: str, started: float) -> AuditResult:
        images, verdicts, record, subject = self.images, self.verdicts, self.record, self.subject
        count = len(images)
        robust, correct = verdicts.broken_at.isinf(), verdicts.clean_predictions == images.labels
        nan_images = int((verdicts.adversarial_predictions == NO_CLASS).sum())
        sanity.check_verdicts(verdicts.clean_predictions, images.labels, subject.classes, nan_images, record)
        standing = {threat.eps: int((verdicts.broken_at > threat.eps).sum()) for threat in reversed(self.threats)}
        curve = [CurvePoint(eps, left / count, binomial_interval(left, count)) for eps, left in standing.items()]
        passes = subject.passes + sum(surrogate.passes for surrogate in self.surrogates)
        names = images.class_names[: subject.classes]
        result = AuditResult(
            clean_accuracy=int(correct.sum()) / count,
            clean_interval=binomial_interval(int(correct.sum()), count),
            robust_accuracy=curve[-1].robust_accuracy,
            interval=curve[-1].interval,
            reliable=record.reliable,
            findings=list(record.findings.values()),
            cut_short=record.cut_short,
            images=count,
            norm=self.threats[0].norm,
            eps=self.threats[0].eps,
            protocol=protocol,
            effort=effort,
            seed=self.seed,
            float_only_breaks=int((correct & ~robust & ~verdicts.eight_bit).sum()),
            nan_images=nan_images,
            passes=passes,
            seconds=0.0,
            curve=curve,
            stages=[stage for stage in record.stages.values() if stage.passes],
            class_names=[*names, *map(str, range(len(names), subject.classes))],
            details=self._details(),
            provenance={"data": images.digest(), "seawall": seawall.__version__, "torch": str(torch.__version__)},
            robust=robust,
            original=images.pixels,
            labels=images.labels,
            **vars(verdicts),
        )
        return replace(result, seconds=time.monotonic() - started)

    def _details(self) -> dict[str, object]:
        return {}
