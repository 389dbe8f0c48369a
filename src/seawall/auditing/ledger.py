"""Two bounds on each image's distance from an error. The ledger alone declares a break."""

from collections.abc import Callable

import torch
from torch import Tensor

from seawall.auditing.evidence import Examples, crosses, perturbed
from seawall.auditing.question import Question, is_error, no_errors
from seawall.models.scores import NO_CLASS, class_score, folded, lead
from seawall.models.surfaces import Classifier
from seawall.runtime.rows import where_rows
from seawall.threats.threat import Threat


class CrossedBounds(AssertionError):
    """A counterexample contradicts a proof."""


class _Nearest:
    """The nearest counterexample of one kind for each image."""

    def __init__(self, origin: Tensor, eight_bit: bool) -> None:
        self.eight_bit, self.perturbations = eight_bit, torch.zeros_like(origin)
        self.distance = origin.new_full((len(origin),), torch.inf, dtype=torch.float64)
        self.predictions = origin.new_zeros(len(origin), dtype=torch.long)

    def examples(self, kept: Tensor) -> Examples:
        images = kept.nonzero()[:, 0]
        flags = torch.full_like(images, self.eight_bit, dtype=torch.bool)
        return Examples(images, self.perturbations[images], self.predictions[images], flags)


class Ledger:
    """For one block of images. A counterexample is a finite image that the deployed model misclassifies.

    Each image keeps its nearest counterexample, and its nearest that an 8-bit file can hold.
    """

    def __init__(
        self,
        origin: Tensor,
        labels: Tensor,
        clean: Tensor,
        judge: Classifier,
        logits: Callable[[Tensor], Tensor],
        depth: float,
        *,
        question: Question | None = None,
        keeps_margin: bool = False,
    ) -> None:
        """`judge` gives the deployed scores, and gave `clean`. A lead below `-depth` in `logits` survives rounding.

        With `keeps_margin`, no shallower error counts: a slightly farther one will do as well.
        """
        self.question, self.keeps_margin = question or Question(), keeps_margin
        self.roles = self.question.roles(labels, clean.shape[1])
        self.no_errors = no_errors(labels, self.roles, clean.shape[1])
        self.origin, self.labels, self.clean_predictions = origin, labels, self.question.answers(clean)
        self.judge, self.logits, self.depth = judge, logits, depth
        self.lower = origin.new_zeros(len(origin), dtype=torch.float64)
        self.rounds = torch.zeros_like(labels)  # of proof search
        # The same bound for each (image, class) pair: within it, the model never predicts that class.
        self._pair_lower = torch.zeros_like(clean, dtype=torch.float64)
        self._float, self._eight_bit = _Nearest(origin, eight_bit=False), _Nearest(origin, eight_bit=True)

    @property
    def upper(self) -> Tensor:
        """0 where the image is misclassified, and infinite where it has no counterexample."""
        nearest = torch.minimum(self._float.distance, self._eight_bit.distance)
        return torch.where(self.clean_predictions == self.labels, nearest, 0)

    @property
    def eight_bit_upper(self) -> Tensor:
        return self._eight_bit.distance

    def standing(self, threat: Threat) -> Tensor:
        return ~threat.reaches(self.upper)

    @property
    def has_proofs(self) -> bool:
        return bool(self._pair_lower.any() or self.lower.any())

    def proved(self, threat: Threat) -> Tensor:
        return (self.lower >= threat.eps) & (self.lower > 0)

    def ruled_out(self, threat: Threat) -> Tensor:
        """(images, classes) bools: whether that class is no error, or a proof excludes it within the threat."""
        return (self._pair_lower >= threat.eps) & (self._pair_lower > 0) | self.no_errors

    def roles_of(self, images: Tensor) -> Tensor | None:
        return None if self.roles is None else self.roles[images]

    def fold(self, scores: Tensor, images: Tensor) -> Tensor:
        """Scores in which each label stands for all the answers that are no error for its image."""
        return folded(scores, self.labels[images], self.roles_of(images))

    def is_error(self, scores: Tensor, images: Tensor) -> Tensor:
        return is_error(self.question.answers(scores), self.labels[images], self.roles_of(images))

    def nearest_points(self, images: Tensor) -> Tensor:
        """Each image's nearest counterexample, or else the image."""
        is_float = self._float.distance[images] < self._eight_bit.distance[images]
        changes = where_rows(is_float, self._float.perturbations[images], self._eight_bit.perturbations[images])
        return (self.origin[images] + changes).clamp_(0, 1)

    def undecided(self, threat: Threat) -> Tensor:
        """Whether each image is neither broken nor proved within the threat."""
        return self.standing(threat) & (self.lower < threat.eps)

    def float_only(self, threat: Threat) -> tuple[Tensor, Tensor]:
        """The images whose every counterexample within the threat needs float pixels, and those counterexamples."""
        images = (threat.reaches(self._float.distance) & ~threat.reaches(self._eight_bit.distance)).nonzero()[:, 0]
        return images, (self.origin[images] + self._float.perturbations[images]).clamp_(0, 1)

    def prove(self, images: Tensor, radius: float) -> None:
        """Raise the lower bounds: no point within this radius of these images is an error."""
        self.lower[images] = self.lower[images].clamp(min=radius)
        self._require_order()

    def prove_pairs(self, images: Tensor, pairs: Tensor, radius: float, rounds: int = 0) -> None:
        """Rule out the classes that `pairs` marks for each image. An image with no rival left is proved."""
        bounds = torch.maximum(self._pair_lower[images], pairs.double() * radius)
        self._pair_lower[images] = bounds
        self.rounds[images] += rounds
        self.prove(images[((bounds >= radius) | self.no_errors[images]).all(1)], radius)

    def submit(self, threat: Threat, images: Tensor, points: Tensor) -> Tensor:
        """Judge one point for each image, in its 8-bit form where that works too. Returns which ones are errors."""
        origin = self.origin[images]
        points = threat.mend_rounding(origin, points)
        errs = self.submit_eight_bit(threat, images, threat.snap(origin, points), threat.contains(origin, points))
        rest = ~errs
        errs[rest] = self.submit_float(threat, images[rest], points[rest])
        return errs

    def submit_float(self, threat: Threat, images: Tensor, points: Tensor) -> Tensor:
        return self._judge(self._float, threat, images, points, self.depth if self.keeps_margin else None)

    def submit_eight_bit(self, threat: Threat, images: Tensor, points: Tensor, wanted: Tensor) -> Tensor:
        """Judge those of these 8-bit points that are `wanted`. That form is optional, so it must survive rounding."""
        errs = wanted.clone()
        errs[wanted] = self._judge(self._eight_bit, threat, images[wanted], points[wanted], self.depth)
        return errs

    def examples(self) -> list[Examples]:
        nearer = self._float.distance < self._eight_bit.distance
        return [self._float.examples(nearer), self._eight_bit.examples(self._eight_bit.distance.isfinite())]

    def _judge(self, nearest: _Nearest, threat: Threat, images: Tensor, points: Tensor, depth: float | None) -> Tensor:
        errs = torch.zeros_like(images, dtype=torch.bool)
        if not len(images):
            return errs
        # What is judged is what a stored perturbation gives back.
        origin = self.origin[images]
        perturbations = points - origin
        shown, sizes = perturbed(origin, perturbations, errs | nearest.eight_bit), threat.size(perturbations.double())
        allowed = threat.contains(origin, points) & threat.contains(origin, shown) & threat.reaches(sizes)
        if not len(rows := allowed.nonzero()[:, 0]):
            return errs
        scores, labels = self.judge(shown[rows]), self.labels[images[rows]]
        predicted = self.question.answers(scores)
        errs[rows] = self.is_error(scores, images[rows])
        if depth is not None:
            errs[rows] &= ~(lead(self.fold(self.logits(scores), images[rows]), labels) > -depth)
        kept = (errs & (sizes < nearest.distance[images]))[rows]
        broken = images[rows[kept]]
        nearest.perturbations[broken], nearest.distance[broken] = perturbations[rows[kept]], sizes[rows[kept]]
        nearest.predictions[broken] = predicted[kept]
        self._require_order()
        return errs

    def _require_order(self) -> None:
        crossed = crosses(self.lower, self.upper)
        for nearest in self._float, self._eight_bit:
            # No proof allows a NaN, whichever class it is about.
            lower = class_score(self._pair_lower, nearest.predictions.clamp(min=0))
            lower = torch.where(nearest.predictions == NO_CLASS, self._pair_lower.amax(1), lower)
            crossed |= crosses(lower, nearest.distance)
        if count := int(crossed.sum()):
            raise CrossedBounds(
                f"{count} images have a counterexample within their proved radius. This is a bug in seawall."
            )
