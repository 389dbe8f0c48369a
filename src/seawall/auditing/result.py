"""An audit's result. It derives every figure from the evidence and the record of the work."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import cattrs
import torch
from torch import Tensor

from seawall.auditing.checks import FINISHED
from seawall.auditing.evidence import Evidence, perturbed
from seawall.auditing.identity import ImageIdentity
from seawall.auditing.record import AuditRecord
from seawall.auditing.statistics import binomial_interval, expected_accuracy
from seawall.data.images import as_floats
from seawall.models.scores import NO_CLASS
from seawall.runtime.errors import InputError
from seawall.runtime.spool import joined, rows_per_chunk
from seawall.threats.catalogue import Eps, parse_eps
from seawall.threats.threat import Threat

# The fields of `AuditResult.summary`, and so of result.json.
SUMMARY = (
    *("clean_accuracy", "clean_interval", "robust_accuracy", "interval", "certified_accuracy"),
    *("balanced_clean_accuracy", "balanced_robust_accuracy", "reliable", "checks", "findings", "cut_short"),
    *("images", "norm", "eps", "protocol", "effort", "seed", "draws", "float_only_breaks", "nan_images"),
    *("passes", "seconds", "seconds_per_image", "curve", "stages", "class_names", "details", "provenance"),
    *("question", "sample", "rejected", "median_distance", "median_interval"),
)


@dataclass(frozen=True)
class CurvePoint:
    """The figures at one eps.

    Attributes:
        eps: The radius.
        robust_accuracy: The robust accuracy within it.
        interval: That accuracy's 95% interval.
        balanced_accuracy: The mean of the classes' robust accuracies.
        breaks: The images that are classified correctly, and have a counterexample within it.
        float_only_breaks: Those of them that have none that an 8-bit file keeps.
        certified_accuracy: The share of the images that are proved robust within it. None if no proof is possible.
        proved: How many images that is.
        open: The images that are neither proved nor broken, nor misclassified.
    """

    eps: float
    robust_accuracy: float
    interval: tuple[float, float]
    balanced_accuracy: float = math.nan
    breaks: int = 0
    float_only_breaks: int = 0
    certified_accuracy: float | None = None
    proved: int = 0
    open: int = 0


@dataclass(frozen=True, eq=False, repr=False)
class AuditResult(AuditRecord):
    """What `audit` returns. With several eps values, all fields but `curve` describe the largest.

    With no eps, the fields that need one are None, and `distance` and `curve` say how far each image is from an error.

    Each tensor has one row for each image, and is on the CPU.

    Attributes:
        evidence: Each image's label, prediction and counterexamples, as perturbations.
        read_images: Gives the audited images. A stored result reads them only when a field needs them.
        contradictions: What a stored audit claims against its own evidence. It is empty unless a file was edited.
        folder: The real path of the audit's folder, if it has one.
        stored_identity: The shape and the hashes of the images, where the result was loaded without them.
    """

    evidence: Evidence = field(repr=False)
    read_images: Callable[[], Tensor] = field(repr=False)
    contradictions: list[str] = field(default_factory=list)
    folder: Path | None = None
    stored_identity: ImageIdentity | None = field(default=None, repr=False)

    @property
    def threat(self) -> Threat:
        """The norm with the largest eps."""
        return self.evidence.threats[-1]

    @property
    def has_eps(self) -> bool:
        """Whether the audit was given an eps."""
        return True

    @property
    def threats(self) -> list[Threat]:
        """The threat of each point of `curve`."""
        return self.evidence.threats

    @property
    def headline(self) -> Threat:
        """The threat that a report leads with: the largest eps or, with none, a round one near the median distance."""
        return self.threat

    @property
    def norm(self) -> str:
        """The name of the norm, such as "linf"."""
        return self.threat.norm

    @property
    def eps(self) -> float:
        """The radius, in pixel units."""
        return self.threat.eps

    @property
    def images(self) -> int:
        """How many images were audited."""
        return len(self.labels)

    @property
    def left_out(self) -> int:
        """How many images were not audited, because they had no target but their own label."""
        return self.sample.left_out

    @property
    def rejected(self) -> float | None:
        """The share of the clean images that the model rejects. None without `reject`."""
        reject = self.question.reject
        return None if reject is None else int((self.clean_predictions == reject).sum()) / self.images

    @property
    def draws(self) -> int:
        """How many fresh draws of a randomised model each figure rests on, and 0 for any other model."""
        return self.evidence.draws.shape[2]

    @property
    def clean_accuracy(self) -> float:
        """The share of the images that the model gets right with no attack."""
        return self._accuracy(None)[0]

    @property
    def clean_interval(self) -> tuple[float, float]:
        """The 95% interval of the clean accuracy."""
        return self._accuracy(None)[1]

    @property
    def robust_accuracy(self) -> float:
        """The share that it gets right whatever the attacks did. For a randomised model, the expected share."""
        return self.curve[-1].robust_accuracy

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of the robust accuracy."""
        return self.curve[-1].interval

    @property
    def certified_accuracy(self) -> float | None:
        """The share that is proved robust: a lower bound, where `robust_accuracy` is an upper one. See `certified`."""
        return self.curve[-1].certified_accuracy

    @property
    def balanced_clean_accuracy(self) -> float:
        """The mean of the classes' clean accuracies, which a large class cannot carry."""
        return self._balanced(None)

    @property
    def balanced_robust_accuracy(self) -> float:
        """The mean of the classes' robust accuracies."""
        return self.curve[-1].balanced_accuracy

    @cached_property
    def curve(self) -> list[CurvePoint]:
        """The figures at each eps, from the smallest up."""
        return [self.point_at(threat) for threat in self.threats]

    def point_at(self, threat: Threat) -> CurvePoint:
        """The figures within one threat.

        Args:
            threat: One of `threats` or, in an audit with no eps, any of its norm.
        """
        standing, proved = self.evidence.standing(threat), int(self.evidence.proved(threat).sum()) * self.provable
        return CurvePoint(
            threat.eps,
            *self._accuracy(threat),
            balanced_accuracy=self._balanced(threat),
            breaks=int((self.evidence.correct & ~standing).sum()),
            float_only_breaks=int(self.evidence.float_only(threat).sum()),
            certified_accuracy=proved / self.images if self.provable else None,
            proved=proved,
            open=int(standing.sum()) - proved,
        )

    @property
    def distance(self) -> Tensor:
        """How far each image's nearest counterexample is: 0 if it is misclassified, and infinite if none was found.

        With an eps, the search stops at the first that it finds within it.
        """
        return self.evidence.upper()

    @property
    def certified_radius(self) -> Tensor | None:
        """The radius within which each image is proved to have no error. None where `certified` would be."""
        return self.evidence.lower if self.provable else None

    @property
    def median_distance(self) -> float | None:
        """The eps at which half of all the images are wrong. None in an audit with an eps."""
        return None

    @property
    def median_interval(self) -> tuple[float, float] | None:
        """The 95% interval of `median_distance`."""
        return None

    def accuracy_at(self, eps: Eps) -> float:
        """The robust accuracy within a radius. An audit that was given some knows only those.

        Args:
            eps: The radius in pixel units, such as 0.03 or "8/255".
        """
        known = {0.0: self.clean_accuracy} | {point.eps: point.robust_accuracy for point in self.curve}
        if (radius := parse_eps(eps)) not in known:
            raise InputError(f"This audit did not measure eps {eps}. Audit with no eps to get the whole curve.")
        return known[radius]

    @property
    def reliable(self) -> bool:
        """Whether every check that applies ran and passed. Publish the figure only if so."""
        return bool(self.checks) and not any(check.casts_doubt for check in self.checks)

    @property
    def findings(self) -> list[str]:
        """What a reader should know, in plain words. The reasons for any doubt come first."""
        doubts = [check.evidence for check in self.checks if check.status == "failed"]
        if skipped := [check.name for check in self.checks if check.status == "not run"]:
            doubts.append(f"These checks did not run: {'; '.join(skipped)}.")
        return doubts + self.notes

    @property
    def cut_short(self) -> bool:
        """Whether the time budget stopped the attacks."""
        return any(check.name == FINISHED and check.casts_doubt for check in self.checks)

    @property
    def float_only_breaks(self) -> int:
        """How many of the counterexamples an 8-bit file would lose."""
        return self.curve[-1].float_only_breaks

    @property
    def nan_images(self) -> int:
        """How many images had a NaN in their scores, clean or perturbed. None of them is robust."""
        return int((self.adversarial_predictions == NO_CLASS).sum())

    @property
    def labels(self) -> Tensor:
        """Each image's true class."""
        return self.evidence.labels

    @property
    def clean_predictions(self) -> Tensor:
        """The model's class for each image, or -1 where the scores had a NaN."""
        return self.evidence.clean_predictions

    @property
    def adversarial_predictions(self) -> Tensor:
        """The model's class for each row of `adversarial`."""
        return self._of_examples(self.evidence.examples.predictions, self.clean_predictions)

    @property
    def eight_bit(self) -> Tensor:
        """Whether each counterexample is an 8-bit image."""
        return self._of_examples(self.evidence.examples.eight_bit, torch.zeros_like(self.evidence.correct))

    @property
    def robust(self) -> Tensor:
        """Whether each image stood. A randomised model counts by its commonest answer."""
        return self.evidence.standing(self.threat)

    @property
    def certified(self) -> Tensor | None:
        """Whether each image is proved robust. None if proofs were off, or if a finding says why none is possible."""
        return self.evidence.proved(self.threat) if self.provable else None

    @property
    def broken(self) -> Tensor:
        """Whether each image was classified correctly, and has a counterexample."""
        return self.evidence.correct & ~self.evidence.standing(self.threat)

    @property
    def broken_at(self) -> Tensor:
        """The least audited eps with a break: 0 where the image is misclassified, and infinite where it is robust."""
        least = torch.full((self.images,), torch.inf, dtype=torch.float64)
        for threat in reversed(self.evidence.threats):
            least[~self.evidence.standing(threat)] = threat.eps
        return torch.where(self.evidence.correct, least, 0)

    @cached_property
    def original(self) -> Tensor:
        """The audited images: bytes from 0 to 255 if the data has 8 bits. A stored result needs its data for this."""
        return self.read_images()

    @cached_property
    def identity(self) -> ImageIdentity:
        """The images' shape and a hash of each, by which the audit knows them again."""
        return self.stored_identity or ImageIdentity.of(self.original)

    @cached_property
    def adversarial(self) -> Tensor:
        """Each image's counterexample, or else the image itself. For a randomised model, the worst point found."""
        chunks = torch.arange(self.images).split(rows_per_chunk(4 * self.original[0].numel()))
        return joined(self.attacked_images(images) for images in chunks)

    def attacked_images(self, images: Tensor, threat: Threat | None = None) -> Tensor:
        """Some rows of `adversarial`.

        Args:
            images: The places of the images.
            threat: A smaller one of `evidence.threats`, to get the counterexamples that lie within it.
        """
        rows = (self._example_rows if threat is None else self.evidence.example_at(threat))[images]
        points = as_floats(self.original[images])
        points[rows >= 0] = self.example_images(rows[rows >= 0])
        return points

    def example_images(self, rows: Tensor) -> Tensor:
        """The images that some of the stored perturbations give.

        Args:
            rows: Places in `evidence.examples`.
        """
        examples = self.evidence.examples.select(rows)
        origin = as_floats(self.original[examples.image])
        return perturbed(origin, examples.perturbations.to(origin), examples.eight_bit)

    def outcomes(self, attacked: bool = True) -> Tensor:
        """Whether the model was right, as (images, draws). A model that is not randomised has one column.

        Args:
            attacked: Under attack within `headline`, or else on the clean images.
        """
        return self._right(self.headline if attacked else None)

    def alone(self) -> dict[str, float]:
        """The accuracy under each attack that took on every image."""
        return {stage.name: stage.withstood / self.images for stage in self.stages if stage.withstood is not None}

    def summary(self) -> dict[str, Any]:
        """The fields that are not tensors, as plain JSON values."""
        fields = json.dumps({name: cattrs.unstructure(getattr(self, name)) for name in SUMMARY})
        return dict(json.loads(fields, parse_constant=lambda _: None))  # JSON has no infinity

    def __repr__(self) -> str:
        return import_module("seawall.report.summary").as_text(self)  # type: ignore[no-any-return]

    def _repr_html_(self) -> str:
        return import_module("seawall.report.pages").summary_html(self)  # type: ignore[no-any-return]

    @cached_property
    def _example_rows(self) -> Tensor:
        return self.evidence.example_at(self.threat)

    def _of_examples(self, values: Tensor, otherwise: Tensor) -> Tensor:
        rows, merged = self._example_rows, otherwise.clone()
        merged[rows >= 0] = values[rows[rows >= 0]]
        return merged

    def _right(self, threat: Threat | None) -> Tensor:
        """(images, draws) flags, within a threat or on the clean images."""
        evidence = self.evidence
        if evidence.randomised:
            # An attack within a smaller eps is one within this eps too, so the figure never rises.
            levels = 1 if threat is None else evidence.threats.index(threat) + 2
            return min(evidence.draws.unbind(1)[:levels], key=lambda right: int(right.sum()))
        return (evidence.correct if threat is None else evidence.standing(threat))[:, None]

    def _accuracy(self, threat: Threat | None) -> tuple[float, tuple[float, float]]:
        right = self._right(threat)
        if self.evidence.randomised:
            return expected_accuracy(right)
        return int(right.sum()) / self.images, binomial_interval(int(right.sum()), self.images)

    def _balanced(self, threat: Threat | None) -> float:
        counts = self.labels.bincount()
        shares = self.labels.bincount(self._right(threat).double().mean(1)) / counts
        return float(shares[counts > 0].mean())
