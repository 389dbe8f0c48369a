"""What an audit knows of each image. Every figure is derived from this, and it holds none of the images."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import torch
from torch import Tensor

from seawall.runtime.rows import where_rows
from seawall.runtime.spool import Spool, joined, rows_per_chunk
from seawall.threats.threat import LEVELS, TOLERANCE, Threat

PER_IMAGE = "labels", "clean_predictions", "lower", "rounds", "draws"


def perturbed(origin: Tensor, perturbations: Tensor, eight_bit: Tensor) -> Tensor:
    """The images that the model was shown, to the last bit."""
    points = (origin + perturbations).clamp_(0, 1)
    return where_rows(eight_bit, (points * LEVELS).round() / LEVELS, points)


def crosses(lower: Tensor, upper: Tensor) -> Tensor:
    """Whether a counterexample lies within a proved radius. A proof covers all that its threat accepts."""
    return (lower > 0) & (upper <= lower + TOLERANCE)


@dataclass(frozen=True)
class Examples:
    """Perturbations that the model has judged, one to a row. An image may have none, or several."""

    image: Tensor  # the image's place in the audit
    perturbations: Tensor
    predictions: Tensor  # the model's class there; for a randomised model, the commonest
    eight_bit: Tensor  # whether the perturbed image survives a PNG file

    def select(self, rows: Tensor) -> Examples:
        return Examples(**{name: values[rows] for name, values in vars(self).items()})

    @classmethod
    def joined(cls, parts: Sequence[Examples]) -> Examples:
        """On the CPU."""
        return cls(**{name: torch.cat([getattr(part, name) for part in parts]).cpu() for name in vars(parts[0])})


@dataclass(frozen=True)
class Evidence:
    """Each tensor is on the CPU and, but for those of `examples`, has one row for each image."""

    threats: list[Threat]  # from the smallest radius up
    labels: Tensor
    clean_predictions: Tensor  # -1 where the scores had a NaN
    lower: Tensor  # a proved lower bound on the distance from an error
    rounds: Tensor  # the work of each image's proof search, which a clock ended; 0 where it had none
    examples: Examples
    # Whether a randomised model was right, as (images, 1 + threats, draws): on the image, and then under the attack at
    # each radius. Any other model has no draws.
    draws: Tensor

    @classmethod
    def from_tensors(cls, threats: list[Threat], tensors: Mapping[str, Tensor]) -> Evidence:
        examples = Examples(**{part.name: tensors[f"examples.{part.name}"] for part in fields(Examples)})
        return cls(threats=threats, examples=examples, **{name: tensors[name] for name in PER_IMAGE})

    @classmethod
    def joined(cls, blocks: Iterable[Evidence]) -> Evidence:
        """The evidence on several blocks of images in turn. Past a size, it goes to disk."""
        spools: dict[str, Spool] = defaultdict(Spool)
        offset, threats = 0, []
        for block in blocks:
            for name, values in (block.tensors() | {"examples.image": block.examples.image + offset}).items():
                spools[name].append(values)
            offset, threats = offset + len(block.labels), block.threats
        return cls.from_tensors(threats, {name: spool.finish() for name, spool in spools.items()})

    def tensors(self) -> dict[str, Tensor]:
        examples = {f"examples.{name}": values for name, values in vars(self.examples).items()}
        return {name: getattr(self, name) for name in PER_IMAGE} | examples

    @property
    def randomised(self) -> bool:
        return self.draws.shape[2] > 0

    @property
    def correct(self) -> Tensor:
        return self.clean_predictions == self.labels

    @cached_property
    def sizes(self) -> Tensor:
        """The norm of each example's perturbation."""
        perturbations = self.examples.perturbations
        chunks = perturbations.split(rows_per_chunk(perturbations[:1].nbytes))
        return joined(self.threats[0].size(chunk.double()) for chunk in chunks)

    @cached_property
    def _errs(self) -> Tensor:
        return self.examples.predictions != self.labels[self.examples.image]

    def upper(self, eight_bit: bool = False) -> Tensor:
        """How far each image's nearest counterexample is: 0 if it is misclassified, and infinite if it has none."""
        rows = self._errs & self.examples.eight_bit if eight_bit else self._errs
        bound = torch.where(self.correct, torch.inf, 0).double()
        return bound.scatter_reduce(0, self.examples.image[rows], self.sizes[rows], "amin")

    def standing(self, threat: Threat) -> Tensor:
        """Whether each image is classified correctly, and has no counterexample within the threat."""
        return ~threat.reaches(self.upper())

    def proved(self, threat: Threat) -> Tensor:
        """Whether each image is sure to have no error within the threat, if the model is one that has proofs."""
        return self.standing(threat) & (self.lower >= threat.eps)

    def float_only(self, threat: Threat) -> Tensor:
        """Whether each image has a counterexample within the threat, but none that an 8-bit file keeps."""
        return ~self.standing(threat) & ~threat.reaches(self.upper(eight_bit=True))

    def nearest_example(self) -> Tensor:
        """The row of `examples` with each image's nearest error, or -1."""
        rows = self._errs.nonzero()[:, 0]
        return self._last_of_each(rows[self.sizes[rows].argsort(descending=True, stable=True)])

    def example_at(self, threat: Threat) -> Tensor:
        """The row of `examples` that shows each image's fate within the threat, or -1.

        An error comes before a miss, then an 8-bit example before a float one, and then the larger perturbation.
        """
        rows = threat.reaches(self.sizes).nonzero()[:, 0]
        for key in self.sizes, self.examples.eight_bit.byte(), self._errs.byte():
            rows = rows[key[rows].argsort(stable=True)]
        return self._last_of_each(rows)

    def _last_of_each(self, rows: Tensor) -> Tensor:
        best = torch.full_like(self.labels, -1).scatter_reduce(
            0, self.examples.image[rows], torch.arange(len(rows)), "amax"
        )
        return torch.cat([rows, torch.tensor([-1])])[best]
