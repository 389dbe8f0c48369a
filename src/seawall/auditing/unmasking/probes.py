"""Cheap measurements of whether a model's verdicts and gradients can be taken at face value."""

from dataclasses import dataclass

import torch
from torch import Tensor

from seawall.models.scores import lead, without_class
from seawall.models.surfaces import Classifier, Surface
from seawall.runtime.rows import unit
from seawall.threats.threat import Threat

# Changes smaller than this share of the scores' spread are put down to rounding.
NEGLIGIBLE = 1e-4


@dataclass(frozen=True)
class Steadiness:
    randomised: bool
    batch_dependent: bool
    noise: float  # how far a score moves between two calls


def measure_steadiness(deployed: Classifier, pixels: Tensor, precision: float) -> Steadiness:
    """Call twice on one batch, and once more with other batch mates. Every call has the same batch size."""
    half = len(pixels)
    batch = torch.cat([pixels, pixels.flip(0)])
    first, second = deployed(batch).nan_to_num(0, 0, 0), deployed(batch).nan_to_num(0, 0, 0)
    third = deployed(torch.cat([pixels, 1 - pixels.square()])).nan_to_num(0, 0, 0)
    tolerance = max(NEGLIGIBLE, 4 * precision) * float(first.std())
    randomised = float((first - second).abs().max()) > tolerance
    dependent = not randomised and float((first - third)[:half].abs().max()) > tolerance
    return Steadiness(randomised, dependent, float((first - second).std()) if randomised else 0.0)


@dataclass(frozen=True)
class Slope:
    """A surface's scores and the gradient of one margin, at each of a few points."""

    scores: Tensor
    gradient: Tensor
    damaged: int = 0  # rows whose gradient had a NaN or infinite entry

    def agreement(self, other: "Slope") -> Tensor:
        """The cosine between the two gradients, in each row."""
        return (unit(self.gradient) * unit(other.gradient)).flatten(1).sum(1)


@dataclass(frozen=True)
class ProbePoints:
    """A few points inside the threat, away from the edges of the pixel range, where slopes have kinks."""

    threat: Threat
    points: Tensor
    labels: Tensor
    targets: Tensor

    @classmethod
    def around(
        cls, threat: Threat, origin: Tensor, labels: Tensor, clean: Tensor, generator: torch.Generator
    ) -> "ProbePoints":
        points = threat.scaled(0.5).sample(origin, generator).clamp(0.002, 0.998)
        return cls(threat, points, labels, without_class(clean, labels).argmax(1))

    def slope(self, surface: Surface, points: Tensor | None = None) -> Slope | None:
        """None where the model fails when asked for a gradient."""
        pixels = (self.points if points is None else points).clone().requires_grad_()
        try:
            with torch.enable_grad():
                scores = surface(pixels, self.labels).guide
                margin = -lead(scores, self.labels, self.targets).sum()
                (gradient,) = torch.autograd.grad(margin + 0 * pixels.sum(), pixels)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, AssertionError):
            # NumPy refuses a tensor that needs a gradient, some steps have no backward, and a solver's may diverge.
            return None
        damaged = int((~gradient.isfinite()).flatten(1).any(1).sum())
        return Slope(scores.detach(), gradient.nan_to_num(0, 0, 0).contiguous(), damaged)


def is_saturated(scores: Tensor) -> bool:
    """Whether the scores take so few values that they cannot show an attack's progress."""
    ordered = scores.sort(1).values
    tied = (ordered[:, 1:] == ordered[:, :-1]).any(1) if scores.shape[1] <= 20 else ordered[:, -2] == ordered[:, -3]
    return float(tied.float().mean()) > 0.5 or len(scores.unique()) <= min(2, len(scores) // 2)


def find_symptoms(
    probes: ProbePoints, surface: Surface, slope: Slope | None, generator: torch.Generator
) -> dict[str, str]:
    """What is wrong with a surface's gradients, in plain words, by kind."""
    if slope is None:
        return {"zero": "The model cannot be differentiated: asking it for a gradient fails."}
    symptoms, count = {}, len(probes.points)
    if slope.damaged:
        symptoms["damaged"] = f"The gradient had NaN or infinite entries at {slope.damaged} of {count} probed points."
    if (zero := int((slope.gradient.flatten(1) == 0).all(1).sum())) >= count / 2:
        cause = "its scores are saturated" if is_saturated(slope.scores) else "a step inside it passes none"
        return symptoms | {"zero": f"The model's gradient is zero at {zero} of {count} probed points: {cause}."}

    nearby = probes.slope(surface, probes.threat.scaled(0.02).sample(probes.points, generator))
    if nearby and (cosine := float(slope.agreement(nearby).median())) < 0.5:
        words = f"The model's gradients are shattered: a move of 2% of eps turns them to a cosine of {cosine:.2f}."
        return symptoms | {"shattered": words}

    step = 0.05 * probes.threat.eps * probes.threat.direction(slope.gradient, probes.points)
    ahead, behind = (surface((probes.points + way * step).clamp(0, 1), probes.labels).guide for way in (1, -1))
    gain = lead(behind, probes.labels, probes.targets) - lead(ahead, probes.labels, probes.targets)
    promised = 2 * (slope.gradient * step).flatten(1).sum(1)
    if (wrong := int(((gain != 0) & (gain < 0.1 * promised)).sum())) >= count / 2:
        symptoms["wrong"] = (
            f"The model's gradients are wrong: following them failed at {wrong} of {count} probed points."
        )
    return symptoms
