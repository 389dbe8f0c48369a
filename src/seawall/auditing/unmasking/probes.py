"""Cheap measurements of whether a surface's gradients can be taken at face value."""

from dataclasses import dataclass

import torch
from torch import Tensor

from seawall.models.scores import lead
from seawall.models.surfaces import Surface
from seawall.runtime.rows import unit
from seawall.runtime.seeds import seeded, uniform
from seawall.threats.threat import Threat

# Steps of each pixel for a finite difference, each with the error that it may leave. The first suits most models, and
# the second one with many ReLUs near their corners. The larger ones see past rounding, and must allow for curvature.
DIFFERENCES = (3e-4, 0.15), (3e-5, 0.1), (5e-3, 0.25), (3e-2, 0.35)


@dataclass(frozen=True)
class Slope:
    """A surface's scores and the gradient of one margin, at each of a few points."""

    scores: Tensor
    deployed: Tensor
    gradient: Tensor
    damaged: int = 0  # rows whose gradient had a NaN or infinite entry

    @property
    def flat(self) -> Tensor:
        return (self.gradient.flatten(1) == 0).all(1)

    def agreement(self, other: Slope) -> Tensor:
        """The cosine between the two gradients, in each of the rows that both have."""
        count = min(len(self.gradient), len(other.gradient))
        return (unit(self.gradient[:count]) * unit(other.gradient[:count])).flatten(1).sum(1)


@dataclass(frozen=True)
class ProbePoints:
    """A few points inside the threat, away from the edges of the pixel range, where slopes have kinks."""

    threat: Threat
    origin: Tensor
    points: Tensor
    labels: Tensor
    targets: Tensor
    batch_size: int
    precision: float  # the relative rounding error of the model's scores
    draws: int  # to average, for a model whose draws no seed can fix
    generator: torch.Generator

    def slope(self, surface: Surface, points: Tensor | None = None) -> Slope:
        """At these points, which stand for as many of the probes. Raises whatever the surface raises."""
        points = self.points if points is None else points
        parts = [
            self._slope(surface, points[rows], rows, draw)
            for draw in range(self.draws)
            for rows in self._batches(len(points))
        ]
        scores, deployed, gradient = (
            torch.cat(part).unflatten(0, (self.draws, -1)).mean(0) for part in zip(*parts, strict=True)
        )
        damaged = int((~gradient.isfinite()).flatten(1).any(1).sum())
        return Slope(scores, deployed, gradient.nan_to_num(0, 0, 0).contiguous(), damaged)

    def margins(self, surface: Surface, points: Tensor) -> Tensor:
        """The margins whose gradients `slope` gives, under the same draws."""
        parts = []
        for draw in range(self.draws):
            for rows in self._batches(len(points)):
                with seeded(draw):
                    parts.append(
                        -lead(
                            surface(points[rows], self.labels[rows]).guide.double(),
                            self.labels[rows],
                            self.targets[rows],
                        )
                    )
        return torch.cat(parts).view(self.draws, -1).mean(0)

    def _batches(self, count: int) -> tuple[Tensor, ...]:
        return tuple(torch.arange(count, device=self.points.device).split(self.batch_size))

    def _slope(self, surface: Surface, points: Tensor, rows: Tensor, draw: int) -> tuple[Tensor, Tensor, Tensor]:
        pixels = points.clone().requires_grad_()
        with torch.enable_grad(), seeded(draw):
            scores, deployed = surface(pixels, self.labels[rows])
            margin = -lead(scores, self.labels[rows], self.targets[rows]).sum()
            (gradient,) = torch.autograd.grad(margin + 0 * pixels.sum(), pixels)
        if scores.shape != deployed.shape:
            raise ValueError(f"its scores have the shape {tuple(scores.shape)}, and not {tuple(deployed.shape)}")
        return scores.detach(), deployed.detach(), gradient


def tied_share(scores: Tensor) -> float:
    """The share of rows in which two of the top scores sit on one plateau, and so cannot show an attack's progress."""
    top = scores.nan_to_num(0).topk(min(scores.shape[1], 20), dim=1).values
    if scores.shape[1] == 2:  # a one-hot answer has no tie, but every row has the same two values
        margins = top[:, 0] - top[:, 1]
        return float((margins == margins.mode().values).float().mean()) if len(margins) > 1 else 0.0
    tied = top[:, 1:] == top[:, :-1]
    return float((tied & (top[:, 1:] == top[:, 1:][tied].mode().values)).any(1).float().mean()) if tied.any() else 0.0


def find_symptom(probes: ProbePoints, surface: Surface, slope: Slope) -> str:
    """What is wrong with a surface's gradients, in plain words, or nothing."""
    count, zero = len(probes.points), int(slope.flat.sum())
    if zero >= count / 2:
        cause = "its scores are saturated" if tied_share(slope.scores) > 0.5 else "a step inside it passes none"
        return f"The model's gradient is zero at {zero} of {count} probed points: {cause}."
    if (cosine := _cosine_nearby(probes, surface, slope)) < 0.5:
        return f"The model's gradients are shattered: a move of 2% of eps turns them to a cosine of {cosine:.2f}."
    errors: list[float] = []
    for step, allowed in DIFFERENCES:
        errors.append(_difference_error(probes, surface, slope, step, repeats=2 if errors else 1))
        if errors[-1] <= allowed:
            return ""
    return f"The model's gradients are wrong: they miss {min(1, *errors):.0%} of the change that a small step makes."


def _cosine_nearby(probes: ProbePoints, surface: Surface, slope: Slope) -> float:
    nearby = probes.slope(surface, probes.threat.scaled(0.02).sample(probes.points, probes.generator))
    return float(slope.agreement(nearby)[~slope.flat].median())


def _difference_error(probes: ProbePoints, surface: Surface, slope: Slope, step: float, repeats: int) -> float:
    """The share of the change under random steps that no positive multiple of the gradient explains.

    A random direction also finds a branch of the model that passes no gradient, which following the gradient does not.
    """
    centre = -lead(slope.scores.double(), probes.labels, probes.targets)
    changes, predictions, noises = [], [], []
    for _ in range(repeats):
        signs = uniform(probes.points, probes.generator).sign()
        ahead, behind = ((probes.points + way * step * signs).clamp(0, 1) for way in (1, -1))
        changes.append(probes.margins(surface, ahead) - probes.margins(surface, behind))
        predictions.append((slope.gradient * (ahead - behind)).flatten(1).sum(1).double())
        redrawn = probes.margins(surface, probes.points) - centre if probes.draws > 1 else 0
        noises.append(probes.precision * slope.scores.abs().gather(1, probes.labels[:, None])[:, 0] + redrawn)
    change, predicted, noise = (torch.cat(part).nan_to_num(0, 0, 0) for part in (changes, predictions, noises))
    power, floor = change.square().sum(), noise.square().sum()
    if power <= 4 * floor:  # the step is lost in the rounding, which says nothing; a larger one may say more
        return 0.0 if step == DIFFERENCES[-1][0] and predicted.square().sum() <= 16 * floor else 1.0
    explained = (change * predicted).sum().clamp(min=0).square() / predicted.square().sum().clamp_min(1e-300)
    return float(((power - explained - floor).clamp(min=0) / power).sqrt())


def predicts_a_step(probes: ProbePoints, surface: Surface) -> bool:
    """Whether a step of the attack changes the scores as the gradient says. Rounding may swallow a small one."""
    start = probes.slope(surface, probes.origin)
    for share in 1, 0.25:
        step = share * probes.threat.eps * probes.threat.direction(start.gradient, probes.origin)
        point = (probes.origin + step).clamp(0, 1)
        end = probes.slope(surface, point)
        predicted = ((start.gradient + end.gradient) / 2 * (point - probes.origin)).flatten(1).sum(1)
        before, after = (lead(slope.scores, probes.labels, probes.targets) for slope in (start, end))
        if ((before - after) / predicted - 1).abs().nan_to_num(1).median() < 0.05:
            return True
    return False
