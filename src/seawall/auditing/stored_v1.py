"""The migration of an audit that seawall 0.1.0 stored. It holds its images, and one counterexample for each."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import cattrs
import torch
from torch import Tensor

from seawall.auditing import checks, consistency
from seawall.auditing.checks import Check, verdict
from seawall.auditing.consistency import FLAGS, FLOATS, SUMMARY, TENSORS, WHOLE, damaged
from seawall.auditing.evidence import Evidence, Examples
from seawall.auditing.identity import DTYPES
from seawall.auditing.locations import Locations
from seawall.auditing.protocols.catalogue import PROTOCOLS
from seawall.auditing.question import Question
from seawall.auditing.record import AuditRecord, Sample
from seawall.auditing.result import AuditResult
from seawall.data.images import ImageSet, as_floats
from seawall.models.scores import NO_CLASS
from seawall.runtime.records import Fields, Format
from seawall.runtime.spool import joined, rows_per_chunk
from seawall.threats.threat import Threat

OLD_CHECKS = "the checks of seawall 0.1.0"
NEW_FIELDS = (
    *("balanced_clean_accuracy", "balanced_robust_accuracy", "checks", "draws", "certified_accuracy"),
    *("question", "sample", "rejected", "median_distance", "median_interval"),
)
OLD_CURVE_FIELDS = "eps", "robust_accuracy", "interval"
# Words from every finding that made a figure unreliable, and which check each stands for.
DOUBTS = {
    "The audit was cut short": checks.FINISHED,
    "The model's output for an image depends on its batch mates": checks.REPEATABLE,
    "The model has collapsed": checks.NOT_COLLAPSED,
    "Publish the default protocol's figure.": checks.FULL_PROTOCOL,
    "No better guide was found.": checks.GRADIENTS,
    "The model's backward pass failed on some batches": checks.GRADIENTS,
    "An attack built for that step may do better.": checks.GRADIENTS,
    "Pass the backbone as a surrogate.": checks.GRADIENTS,
    "Only an average of rough gradients guided the attacks": checks.GRADIENTS,
    "No gradient of the model was usable.": checks.GRADIENTS,
    "The attacks are failing, not the model succeeding.": checks.LARGE_BUDGET,
    "Black-box search was given more time.": checks.GRADIENT_FREE,
    "that the gradient attacks missed": checks.GRADIENT_FREE,
}


@dataclass(frozen=True)
class _Claims(AuditRecord):
    findings: list[str]


def _with_new_fields(fields: Fields) -> Fields:
    """A damaged field is left as it is, for the reader to name."""
    if isinstance(provenance := fields.get("provenance"), dict):
        provenance |= {"code": "", "locations": cattrs.unstructure(Locations())}
        if isinstance(settings := provenance.get("settings"), dict):
            settings |= {"scores": None, "layout": "NCHW"}
    added = {"question": cattrs.unstructure(Question()), "sample": cattrs.unstructure(Sample())}
    return fields | added | {"checks": [], "notes": [], "provable": False}


FORMAT = Format(
    "seawall-audit", _Claims, version=2, migrations={1: _with_new_fields}, non_empty=("class_names", "protocol")
)


@dataclass(frozen=True)
class _Evidence(Evidence):
    broken_at: Tensor

    def standing(self, threat: Threat) -> Tensor:
        """One unlucky draw of a randomised model could break an image as it was, yet not count at an eps of 0."""
        return super().standing(threat) if threat.eps else self.broken_at > 0


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Version1Result(AuditResult):
    """Its findings stay as they were written, and its counterexamples keep every bit."""

    stored_adversarial: Tensor = field(repr=False)

    @property
    def findings(self) -> list[str]:
        """What a reader should know, in plain words."""
        return self.notes

    @property
    def judged_by_single_draws(self) -> bool:
        """Whether the model was found to be randomised."""
        return any(finding.startswith("The model is randomised") for finding in self.notes)

    def example_images(self, rows: Tensor) -> Tensor:
        """The images that some rows of `evidence.examples` stand for."""
        return self.stored_adversarial[self.evidence.examples.image[rows]]


def migrate(folder: Path, summary: Fields, tensors: dict[str, Tensor]) -> AuditResult:
    claims = FORMAT.read(folder / SUMMARY)
    consistency.require_settings(claims.provenance, folder / SUMMARY)
    _require_tensors(tensors, len(claims.class_names), folder / TENSORS)
    settings, record = claims.provenance.settings, dict(vars(claims))
    del record["findings"]
    # The settings repeat these fields, so an edit of one of them shows.
    record |= {"effort": settings["effort"], "seed": settings["seed"]}
    record |= {"checks": _checks(claims.findings), "notes": claims.findings}
    threats = consistency.stored_threats(settings["norm"], settings["eps"] or [-1], folder / SUMMARY)
    result = Version1Result(
        **record,
        evidence=_evidence(threats, tensors),
        read_images=lambda: tensors["original"],
        folder=folder.resolve(),
        stored_adversarial=tensors["adversarial"],
    )
    edited = consistency.edited_fields(summary, _old_summary(result, summary), folder / SUMMARY)
    return replace(result, contradictions=[*_against_tensors(result, tensors), *edited])


def _require_tensors(tensors: dict[str, Tensor], classes: int, path: Path) -> None:
    shape = consistency.stored_shape(tensors, "original", 4, path)
    if 0 in shape:
        raise damaged(path, "it has no images")
    kinds: dict[str, consistency.TensorKind] = {
        "original": (tuple(DTYPES.values()), shape),
        "adversarial": ((as_floats(tensors["original"][:1]).dtype,), shape),
        "broken_at": (FLOATS, shape[:1]),
        "robust": (FLAGS, shape[:1]),
        "eight_bit": (FLAGS, shape[:1]),
    }
    answers = range(NO_CLASS, classes)
    ranges = {"labels": range(classes), "clean_predictions": answers, "adversarial_predictions": answers}
    consistency.require_tensors(tensors, kinds | dict.fromkeys(ranges, (WHOLE, shape[:1])), path)
    consistency.require_ranges(tensors, ranges, path)


def _checks(findings: list[str]) -> list[Check]:
    failed = checks.worst(
        verdict(name, False, finding) for words, name in DOUBTS.items() for finding in findings if words in finding
    )
    return failed or [verdict(OLD_CHECKS, True, "That version recorded only its reasons for doubt, and it had none.")]


def _evidence(threats: list[Threat], tensors: dict[str, Tensor]) -> Evidence:
    original, adversarial, labels = tensors["original"], tensors["adversarial"], tensors["labels"]
    images = ((tensors["clean_predictions"] == labels) & ~tensors["robust"]).nonzero()[:, 0]
    chunks = images.split(rows_per_chunk(adversarial[:1].nbytes))
    return _Evidence(
        threats=threats,
        labels=labels,
        clean_predictions=tensors["clean_predictions"],
        lower=torch.zeros(len(labels), dtype=torch.float64),
        rounds=torch.zeros_like(labels),
        examples=Examples(
            image=images,
            perturbations=joined(adversarial[chunk] - as_floats(original[chunk]) for chunk in chunks),
            predictions=tensors["adversarial_predictions"][images],
            eight_bit=tensors["eight_bit"][images],
        ),
        draws=torch.zeros(len(labels), 1 + len(threats), 0, dtype=torch.bool),
        broken_at=tensors["broken_at"],
    )


def _old_summary(result: AuditResult, stored: Fields) -> dict[str, Any]:
    """The fields that version 1 had, as the evidence gives them."""
    summary = {name: value for name, value in result.summary().items() if name not in NEW_FIELDS}
    curve = [{name: point[name] for name in OLD_CURVE_FIELDS} for point in summary["curve"]]
    return summary | {"curve": curve, "provenance": stored["provenance"]}


def _against_tensors(result: Version1Result, tensors: dict[str, Tensor]) -> list[str]:
    found = []
    if ImageSet(result.original, result.labels).digest() != result.provenance.data:
        found.append("The stored images and labels are not those that were audited.")
    wrong = (result.robust != tensors["robust"]) | (result.broken_at != tensors["broken_at"])
    if not result.judged_by_single_draws and all(check.name != checks.REPEATABLE for check in result.checks):
        wrong[result.evidence.examples.image[result.evidence.sizes == 0]] = True
    if count := int(wrong.sum()):
        found.append(f"{count:,} counterexamples are outside the threat, or are missing from {TENSORS}.")
    # 0.1.0 wrote the protocol's class into the settings, as in "EcocPaper()" for "ecoc-paper".
    ran = str(result.provenance.settings.get("protocol")).partition("(")[0].lower()
    if any(ran == name.replace("-", "") and name != result.protocol for name in PROTOCOLS):
        found.append(f"{SUMMARY} gives protocol as {result.protocol}, but the audit's settings name another.")
    return found
