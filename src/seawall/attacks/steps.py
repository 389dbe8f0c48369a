"""Step rules that follow a gradient. Sizes are shares of eps."""

import math
from dataclasses import dataclass, field, replace
from functools import cache

import torch
from torch import Tensor

from seawall.attacks.engine import Reading, State, StepRule, to_boundary
from seawall.runtime.rows import per_row, unit, where_rows
from seawall.threats.threat import Threat

MOMENTUM = 0.25
# The most by which a shrinking attack's radius changes in its first step and in its last, and before it has any error.
FIRST_CHANGE, LAST_CHANGE, BLIND_GROWTH = 2.0, 0.01, 2.0
# At first, an error shrinks the radius by at least this share: a score that has saturated would ask for too little.
PUSH = 0.4


@dataclass(frozen=True, kw_only=True)
class GradientRule:
    random_start: bool = False
    needs_gradient: bool = True

    def start(self, threat: Threat, origin: Tensor, generator: torch.Generator | None) -> Tensor:
        return threat.sample(origin, generator) if self.random_start else origin


def _gradient(reading: Reading) -> Tensor:
    assert reading.gradient is not None
    return reading.gradient


def _climb(state: State, point: Tensor, gradient: Tensor, size: float | Tensor) -> Tensor:
    if state.steps == 1:
        return state.threat.leap(state.origin, point, gradient, size)
    return state.threat.climb(state.origin, point, gradient, size, state.memory)


@dataclass(frozen=True)
class Fixed(GradientRule):
    """FGSM and PGD."""

    size: float

    def advance(self, state: State, reading: Reading) -> Tensor:
        return _climb(state, state.point, _gradient(reading), self.size)


@dataclass(frozen=True)
class Cosine(GradientRule):
    """Steps that shrink along a cosine, in the direction of a running mean of the gradient."""

    size: float
    momentum: float = field(default=MOMENTUM, kw_only=True)

    def advance(self, state: State, reading: Reading) -> Tensor:
        heading = unit(_gradient(reading))
        if state.step:
            heading.add_(state.memory["heading"], alpha=self.momentum)
        state.memory["heading"] = heading
        return _climb(state, state.point, heading, self.size * (1 + math.cos(math.pi * state.step / state.steps)) / 2)


@dataclass(frozen=True)
class Inward(Cosine):
    """Starts on a threat `overshoot` times too large, and shrinks it at each step. Only the last point is allowed.

    Where the score is flat around an image, the boundary is easier to follow from its far side.
    """

    overshoot: float = 2.0

    def advance(self, state: State, reading: Reading) -> Tensor:
        spare = (self.overshoot - 1) * (1 - (state.step + 1) / state.steps)
        return super().advance(replace(state, threat=state.threat.scaled(1 + spare)), reading)


@dataclass(frozen=True)
class Shrinking(Cosine):
    """Each row has its own radius, which moves towards the boundary, as in FMN (Pintor et al., 2021).

    A row's memory gives its first "radius", the "ceiling" past which an error is of no use, its "clean gap", the
    "margin" that an error must have, and whether it is "blind", with no error known. With an `overshoot`, the first
    steps are in a threat that many times too large.
    """

    overshoot: float = 1.0
    haste: float = 1.0  # scales the radius's early changes, which would throw away a start that is nearly the best

    def advance(self, state: State, reading: Reading) -> Tensor:
        memory, threat, progress = state.memory, state.threat, (state.step + 1) / state.steps
        radius, distance = memory["radius"], threat.distance(state.origin, state.point)
        errs = reading.gap < -memory["margin"]
        memory["ceiling"] = torch.where(
            errs, torch.minimum(memory["ceiling"], threat.below(distance)), memory["ceiling"]
        )
        haste = self.haste * (1 - progress) ** 2
        most = 1 + LAST_CHANGE + FIRST_CHANGE * haste
        is_blind = memory["blind"] = memory["blind"] & ~errs
        # It aims a little past the margin, so that a step which lands where it aimed has found an error.
        factor = to_boundary(memory["clean gap"], reading.gap + 1.2 * memory["margin"])
        factor = torch.where(is_blind, factor.clamp(1.1, BLIND_GROWTH), factor.clamp(1 / most, most))
        factor = torch.where(errs, factor.clamp(max=1 / (1 + PUSH * haste)), factor)
        if state.step:
            radius = torch.where(errs, torch.minimum(radius, distance), radius) * factor
        else:
            gradient = _gradient(reading)
            slope = (gradient * threat.fitted(1).direction(gradient, state.point)).flatten(1).sum(1)
            radius = torch.where(
                is_blind, (distance + reading.gap / slope).nan_to_num(torch.inf).clamp(1e-6 * radius, radius), radius
            )
        memory["radius"] = torch.minimum(radius.clamp(min=threat.smallest), memory["ceiling"])
        spare = (self.overshoot - 1) * max(0.0, 1 - 2 * progress)
        if spare:
            memory["radius"] = torch.where(is_blind, memory["radius"], memory["ceiling"])
        return super().advance(replace(state, threat=threat.with_radii(memory["radius"] * (1 + spare))), reading)


@cache
def _checkpoints(steps: int) -> dict[int, int]:
    """Each step at which APGD reviews its step size, with the number of steps since the last review."""
    reviews, at, wait = {}, 0, max(int(0.22 * steps), 1)
    while (at := at + wait) < steps:
        reviews[at] = wait
        wait = max(wait - max(int(0.03 * steps), 1), int(0.06 * steps), 1)
    return reviews


@dataclass(frozen=True)
class Automatic(GradientRule):
    """APGD (Croce and Hein, 2020): where the loss stalls, halve the step and go back to the best point."""

    def advance(self, state: State, reading: Reading) -> Tensor:
        memory, point, loss, gradient = state.memory, state.point, reading.loss, _gradient(reading)
        if state.step == 0:
            memory.update(previous=point, best=point, best_gradient=gradient, size=torch.full_like(loss, 2))
            memory.update(last_loss=loss, best_loss=loss, reviewed_loss=loss, rises=torch.zeros_like(loss))
            memory.update(halved=torch.ones_like(loss, dtype=torch.bool))
        improved = loss > memory["best_loss"]
        memory["best"] = where_rows(improved, point, memory["best"])
        memory["best_gradient"] = where_rows(improved, gradient, memory["best_gradient"])
        memory["best_loss"] = torch.maximum(loss, memory["best_loss"])
        memory.update(rises=memory["rises"] + (loss > memory["last_loss"]), last_loss=loss)

        if wait := _checkpoints(state.steps).get(state.step):
            stuck = ~memory["halved"] & (memory["reviewed_loss"] >= memory["best_loss"])
            halve = stuck | (memory["rises"] <= 0.75 * wait)
            point = where_rows(halve, memory["best"], point)
            gradient = where_rows(halve, memory["best_gradient"], gradient)
            memory.update(size=torch.where(halve, memory["size"] / 2, memory["size"]), halved=halve)
            memory.update(reviewed_loss=memory["best_loss"], rises=torch.zeros_like(loss))

        goal = _climb(state, point, gradient, per_row(memory["size"], point))
        if state.step:
            goal = state.threat.project(state.origin, goal.lerp(2 * point - memory["previous"], 0.25))
        memory["previous"] = point
        return goal


@dataclass(frozen=True)
class EightBit(GradientRule):
    """Another rule, held to images that a PNG file can store."""

    rule: StepRule

    def advance(self, state: State, reading: Reading) -> Tensor:
        state.point = state.memory.get("unrounded", state.point)
        state.memory["unrounded"] = self.rule.advance(state, reading)
        return state.threat.snap(state.origin, state.memory["unrounded"])
