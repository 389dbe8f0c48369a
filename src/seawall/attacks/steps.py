"""Step rules that follow a gradient. Sizes are shares of eps."""

import math
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from seawall.attacks.engine import Reading, State, StepRule
from seawall.runtime.rows import per_row, unit, where_rows
from seawall.threats.threat import Threat

MOMENTUM = 0.25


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
    step = state.threat.direction(gradient, point).mul_(size * state.threat.eps)
    return state.threat.project(state.origin, step.add_(point))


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

    def advance(self, state: State, reading: Reading) -> Tensor:
        heading = unit(_gradient(reading))
        if state.step:
            heading.add_(state.memory["heading"], alpha=MOMENTUM)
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
