"""An audit's result, in memory and on disk."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import cattrs
from torch import Tensor

from seawall.auditing.provenance import Provenance
from seawall.runtime import storage
from seawall.runtime.errors import InputError

RECORD, TENSORS = "result.json", "examples.safetensors"


@dataclass(frozen=True)
class Stage:
    """One attack's share of an audit."""

    name: str
    broke: int = 0  # images that no earlier attack broke
    passes: int = 0  # forward plus backward, counted for each image
    seconds: float = 0.0
    withstood: int | None = None  # images that this attack alone left standing, where it attacked them all


@dataclass(frozen=True)
class CurvePoint:
    eps: float
    robust_accuracy: float
    interval: tuple[float, float]


@dataclass(frozen=True)
class Summary:
    """The fields that are not tensors. With several eps values, all but `curve` describe the largest."""

    clean_accuracy: float
    clean_interval: tuple[float, float]
    robust_accuracy: float
    interval: tuple[float, float]
    reliable: bool
    findings: list[str]
    cut_short: bool
    images: int
    norm: str
    eps: float
    protocol: str
    effort: str
    seed: int
    float_only_breaks: int  # counterexamples that an 8-bit file would lose
    nan_images: int
    passes: int
    seconds: float
    seconds_per_image: float  # of one clean forward pass
    curve: list[CurvePoint]
    stages: list[Stage]
    class_names: list[str]
    details: dict[str, Any]  # what a defence says of itself
    provenance: Provenance

    def alone(self) -> dict[str, float]:
        """The accuracy under each attack that took on every image."""
        return {stage.name: stage.withstood / self.images for stage in self.stages if stage.withstood is not None}

    def summary(self) -> dict[str, Any]:
        """These fields as plain JSON values."""
        plain: dict[str, Any] = cattrs.unstructure(self, Summary)
        return plain


@dataclass(frozen=True)
class AuditResult(Summary):
    """Each tensor has one row for each image, and is on the CPU."""

    robust: Tensor = field(repr=False)
    adversarial: Tensor = field(repr=False)  # the counterexample, or the image itself where none was found
    original: Tensor = field(repr=False)
    labels: Tensor = field(repr=False)
    clean_predictions: Tensor = field(repr=False)  # -1 where the scores had a NaN
    adversarial_predictions: Tensor = field(repr=False)
    eight_bit: Tensor = field(repr=False)  # whether the counterexample is an 8-bit image
    broken_at: Tensor = field(repr=False)  # the least eps with a break: 0 if misclassified, infinite if robust

    @property
    def broken(self) -> Tensor:
        """Whether each image was classified correctly, and has a counterexample."""
        return (self.clean_predictions == self.labels) & ~self.robust


def write_result(result: AuditResult, folder: Path) -> None:
    tensors = {part.name: getattr(result, part.name) for part in fields(result) if part.type is Tensor}
    storage.write_tensors(folder / TENSORS, tensors)
    storage.write_atomically(folder / RECORD, storage.encode("seawall-audit", result.summary()))


def load_audit(folder: storage.PathLike) -> AuditResult:
    """A result as `audit` or the command line stored it."""
    path = Path(folder).expanduser()
    record = storage.read_record("seawall-audit", path / RECORD)
    try:
        tensors: dict[str, Any] = storage.read_tensors(path / TENSORS)[0]
        return AuditResult(**vars(cattrs.structure(record, Summary)), **tensors)
    except (cattrs.BaseValidationError, TypeError) as error:
        raise InputError(f"The audit in {folder} is damaged: {error}") from None
