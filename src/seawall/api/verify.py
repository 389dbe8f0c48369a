"""Check a stored audit against the model, with forward passes alone."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from seawall.auditing.provenance import weights_digest
from seawall.auditing.result import AuditResult
from seawall.data.images import ImageSet
from seawall.models.adapter import CallOptions, Model, ModelAdapter, adapted
from seawall.models.behaviour import probe_behaviour
from seawall.models.foreign import is_library, runs_code
from seawall.models.scores import predictions
from seawall.runtime.errors import InputError
from seawall.threats.catalogue import make_threat


@dataclass(frozen=True)
class Verification:
    """The accuracies that the stored images show on this model, and each way in which the audit says otherwise."""

    clean_accuracy: float
    robust_accuracy: float
    counterexamples: int
    problems: list[str]


def recorded_model(result: AuditResult) -> str:
    """The audited model's name, where opening it cannot run code. A result may come from anyone."""
    source = result.provenance.model
    if runs_code(source):
        raise InputError(f"The audited model, {source}, can run code. If you trust it, name it again with --model.")
    if not (is_library(source) or Path(source).expanduser().is_dir()):
        raise InputError(f"The audited model, {source}, is not here. Name it with --model.")
    return source


def verify(result: AuditResult, model: Model) -> Verification:
    """A confirmed figure is an upper bound: this shows that the breaks are real, not that there are no others."""
    images, stored = ImageSet(result.original, result.labels), result.provenance
    calling = CallOptions(*(stored.settings[key] for key in ("mean", "std", "output")))
    with adapted(model, images, calling, result.seed) as adapter:
        same_weights = weights_digest(adapter) == stored.weights
        steadiness = probe_behaviour(adapter, images.batch(slice(3))[0].to(adapter.device))
        blocks = torch.arange(len(images)).split(adapter.rows_per_run)
        correct, broken_at = map(
            torch.cat, zip(*(_judge(adapter, result, images, rows) for rows in blocks), strict=True)
        )

    count, standing = len(images), correct & broken_at.isinf()
    shown = [int((correct & (broken_at > point.eps)).sum()) / count for point in result.curve]
    claimed = [point.robust_accuracy for point in result.curve]
    false_breaks = int((standing & ~result.robust).sum())
    checks = {
        "The model's weights are not those that were audited.": same_weights,
        "The stored images are not those that were audited.": images.digest() == stored.data and count == result.images,
        "The clean accuracy differs.": int(correct.sum()) / count == result.clean_accuracy,
        f"{false_breaks} counterexamples are outside the threat, or are classified correctly.": not false_breaks,
        "The robust accuracy differs.": shown == claimed and int(standing.sum()) / count == result.robust_accuracy,
    }
    problems = [words for words, passed in checks.items() if not passed]
    if problems and (steadiness.randomised or steadiness.batch_dependent):
        problems.append("The model is randomised, or depends on its batch, so no check can repeat its verdicts.")
    return Verification(int(correct.sum()) / count, shown[-1], int((correct & ~standing).sum()), problems)


def _judge(adapter: ModelAdapter, result: AuditResult, images: ImageSet, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each clean image is classified correctly, and the least audited eps that its counterexample breaks."""
    (origin, labels), point = images.batch(rows), result.adversarial[rows]
    correct, withstood = (predictions(adapter.deployed(x.to(adapter.device))).cpu() == labels for x in (origin, point))
    broken_at = torch.full((len(rows),), torch.inf, dtype=torch.float64)
    for eps in sorted({result.eps, *(at.eps for at in result.curve if at.eps <= result.eps)}, reverse=True):
        broken_at[~withstood & make_threat(result.norm, eps).contains(origin, point)] = eps
    return correct, broken_at
