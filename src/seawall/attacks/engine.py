"""The one attack loop. An attack is a loss, a step rule, a stop rule and a keep rule."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from seawall.attacks.blur import Blur
from seawall.models.scores import folded, lead
from seawall.models.surfaces import Scores, Surface
from seawall.runtime.devices import may_read
from seawall.runtime.rows import where_rows
from seawall.runtime.seeds import seeded
from seawall.threats.threat import Threat

# Takes the guide's scores, the true labels and the targets, if any. Gives one value per row, to be raised.
Loss = Callable[[Tensor, Tensor, Tensor | None], Tensor]

LAST_BLUR = 0.02
# Where several answers are harmless, a step lowers all that are within about this share of the scores' spread.
SOFTNESS = 0.07


class Rows(NamedTuple):
    """What to attack. One image may fill several rows, each with its own target or start."""

    origin: Tensor
    labels: Tensor
    targets: Tensor | None = None
    start: Tensor | None = None
    image: Tensor | None = None  # rows with the same number all stop once one of them succeeds
    memory: dict[str, Tensor] | None = None  # what the step rule knows of each row at the start
    roles: Tensor | None = None  # what each class counts as, in each row. By default, all but the label are errors.


class Aims(NamedTuple):
    """What the rows of one pass are after."""

    labels: Tensor
    targets: Tensor | None = None
    roles: Tensor | None = None

    def select(self, rows: Tensor | slice) -> Aims:
        return Aims(self.labels[rows], *(None if part is None else part[rows] for part in self[1:]))


class Reading(NamedTuple):
    """What one pass says of each row."""

    loss: Tensor
    gap: Tensor  # the deployed lead over the row's target; where the row is misclassified, over the winner
    gradient: Tensor | None


@dataclass
class State:
    """The rows that are still running. `memory` is the step rule's own, with one entry per row in each tensor."""

    threat: Threat
    generator: torch.Generator | None
    origin: Tensor
    point: Tensor
    steps: int
    step: int = 0
    memory: dict[str, Tensor] = field(default_factory=dict)

    def narrow(self, rows: Tensor) -> None:
        self.origin, self.point = self.origin[rows], self.point[rows]
        self.memory = {name: value[rows] for name, value in self.memory.items()}


class StepRule(Protocol):
    @property
    def needs_gradient(self) -> bool: ...

    def start(self, threat: Threat, origin: Tensor, generator: torch.Generator | None) -> Tensor: ...

    def advance(self, state: State, reading: Reading) -> Tensor:
        """The next allowed point of each row."""


class Keep(Enum):
    LAST = auto()  # never asks whether a point succeeded, so it runs every step
    LAST_SUCCESS = auto()  # or the last point, where none succeeded
    CLOSEST = auto()  # the point with the smallest gap
    # The nearest error, or else the miss that points to the nearest. It runs every step, and needs `Shrinking`.
    NEAREST = auto()


STOPPING = Keep.LAST_SUCCESS, Keep.CLOSEST


@dataclass(frozen=True)
class Attack:
    loss: Loss
    rule: StepRule
    steps: int
    keep: Keep = Keep.CLOSEST
    stop_at_success: bool = True
    draws: int = 1  # passes to average at each point, for a randomised model
    jitter: float = 0.0  # noise added to each draw, as a share of eps, to smooth a rough gradient
    blur: float = 0.0  # the first reach of `Blur`, which shrinks at each step


class Outcome(NamedTuple):
    """The kept point of each row, with the gap there. `Keep.LAST` does not measure it, and gives infinity."""

    point: Tensor
    gap: Tensor

    @classmethod
    def unattacked(cls, points: Tensor) -> Outcome:
        return cls(points.clone(), points.new_full((len(points),), torch.inf))


class Checkpoints(Protocol):
    """Where a long run leaves its state now and then, and finds it again after a kill."""

    @property
    def state(self) -> dict[str, Tensor]: ...

    @property
    def is_due(self) -> Callable[[], bool]: ...

    @property
    def save(self) -> Callable[[dict[str, Tensor]], None]: ...


@dataclass(frozen=True)
class Engine:
    """Runs attacks. The live rows are batched afresh at each step, so batches stay full as rows finish."""

    threat: Threat
    generator: torch.Generator | None = None
    batch_size: int = 256
    # A success shallower than this could be undone by rounding, so the row carries on.
    depth: float = 0.0
    interrupt: Callable[[], bool] = lambda: False
    # torchdiffeq's adjoint solves a stable ODE backwards, where it is unstable, and gives up with a failed assertion.
    # Where this is given it is told, and the batch goes on without a gradient.
    diverged: Callable[[], object] | None = None
    checkpoints: Checkpoints | None = None

    def run(self, attack: Attack, surface: Surface, rows: Rows) -> Outcome:
        start = attack.rule.start(self.threat, rows.origin, self.generator) if rows.start is None else rows.start
        state = State(self.threat, self.generator, rows.origin, start, attack.steps, memory=dict(rows.memory or {}))
        kept, live = Outcome.unattacked(start), torch.arange(len(start), device=start.device)
        if self.checkpoints and self.checkpoints.state:
            state, kept, live = _restored(state, self.checkpoints.state)
        aims = Aims(rows.labels, rows.targets, rows.roles).select(live)
        first = state.step
        for state.step in range(first, attack.steps + 1):
            if self.checkpoints and self.checkpoints.is_due():
                self.checkpoints.save(_as_tensors(state, kept, live))
            last = state.step == attack.steps
            if not len(live) or self.interrupt() or (last and attack.keep is Keep.LAST):
                break
            gradient = attack.rule.needs_gradient and not last
            guide = _blurred(surface, attack.blur, state.step / attack.steps) if attack.blur and gradient else surface
            with self._draws_of(state, attack):
                reading = self.read(attack, guide, state.point, aims, gradient)
            if attack.keep is not Keep.LAST:
                gap = _by_distance(state, reading.gap) if attack.keep is Keep.NEAREST else reading.gap
                _keep(attack.keep, kept, live, state.point, gap)
            if last:
                break
            state.point = attack.rule.advance(state, reading)
            stops = attack.stop_at_success and attack.keep in STOPPING and may_read(start.device, state.step)
            if stops and (done := kept.gap[live] < -self.depth).any():
                if rows.image is not None:
                    done = torch.isin(rows.image[live], rows.image[live[done]])
                going = (~done).nonzero()[:, 0]
                state.narrow(going)
                live, aims = live[going], aims.select(going)
        return Outcome(state.point, kept.gap) if attack.keep is Keep.LAST else kept

    def _draws_of(self, state: State, attack: Attack) -> AbstractContextManager[None]:
        """A randomised model's draws follow from the attack's own stream, which a checkpoint holds."""
        if attack.draws == 1 or self.checkpoints is None:
            return nullcontext()
        return seeded(int(torch.randint(2**31, (), generator=state.generator)))

    def read(self, attack: Attack, surface: Surface, point: Tensor, aims: Aims, gradient: bool) -> Reading:
        batches = -(-len(point) // self.batch_size)
        size = -(-len(point) // batches)
        parts = []
        for first in range(0, len(point), size):
            rows = slice(first, first + size)
            parts.append(self._average(attack, surface, point[rows], aims.select(rows), gradient))
        if len(parts) == 1:
            return parts[0]
        loss, gap, gradients = zip(*parts, strict=True)
        return Reading(torch.cat(loss), torch.cat(gap), torch.cat(gradients) if gradient else None)

    def _average(self, attack: Attack, surface: Surface, point: Tensor, aims: Aims, gradient: bool) -> Reading:
        def draw(pixels: Tensor) -> Reading:
            try:
                return _read_once(attack, surface, pixels, aims, gradient)
            except AssertionError:
                if not (gradient and self.diverged):
                    raise
            self.diverged()
            return _read_once(attack, surface, pixels, aims, False)._replace(gradient=torch.zeros_like(point))

        first = draw(point)
        if attack.draws == 1 or (attack.jitter and not gradient):
            return first
        noise = self.threat.scaled(attack.jitter)
        others = (noise.sample(point, self.generator) if attack.jitter else point for _ in range(attack.draws - 1))
        loss, gap, gradients = zip(first, *map(draw, others), strict=True)
        total = torch.stack(gradients).mean(0) if gradient else None
        if attack.jitter:
            return first._replace(gradient=total)
        return Reading(torch.stack(loss).mean(0), torch.stack(gap).mean(0), total)


def _as_tensors(state: State, kept: Outcome, live: Tensor) -> dict[str, Tensor]:
    assert state.generator is not None
    tensors = {
        "step": torch.tensor(state.step),
        "point": state.point,
        "live": live,
        "stream": state.generator.get_state(),
    }
    groups = {"kept": kept._asdict(), "memory": state.memory}
    return tensors | {f"{group}/{name}": value for group, values in groups.items() for name, value in values.items()}


def _restored(fresh: State, saved: dict[str, Tensor]) -> tuple[State, Outcome, Tensor]:
    def group(name: str) -> dict[str, Tensor]:
        return {key.partition("/")[2]: value for key, value in saved.items() if key.startswith(f"{name}/")}

    assert fresh.generator is not None
    fresh.generator.set_state(saved["stream"].cpu())
    live = saved["live"]
    state = replace(
        fresh, origin=fresh.origin[live], point=saved["point"], step=int(saved["step"]), memory=group("memory")
    )
    return state, Outcome(**group("kept")), live


def keep_nearest(point: Tensor, gap: Tensor, slots: Tensor, new_points: Tensor, new_gaps: Tensor) -> Tensor:
    """Store in each slot of `point` and `gap` the offer with the smallest gap. Returns the slots that changed."""
    lowest = gap.scatter_reduce(0, slots, new_gaps, "amin")
    winners = ((new_gaps == lowest[slots]) & (new_gaps < torch.inf)).nonzero()[:, 0]
    winner = torch.full_like(gap, -1, dtype=torch.long).scatter_reduce(0, slots[winners], winners, "amax")
    changed = (winner >= 0).nonzero()[:, 0]
    point[changed], gap[changed] = new_points[winner[changed]], new_gaps[winner[changed]]
    return changed


def _blurred(surface: Surface, first_reach: float, progress: float) -> Surface:
    def blurred(pixels: Tensor, labels: Tensor) -> Scores:
        with Blur(first_reach * (LAST_BLUR / first_reach) ** progress):
            return surface(pixels, labels)

    return blurred


def _read_once(attack: Attack, surface: Surface, point: Tensor, aims: Aims, with_gradient: bool) -> Reading:
    gradient, (labels, targets, roles) = None, aims
    with torch.set_grad_enabled(with_gradient):
        pixels = point.detach().requires_grad_(with_gradient)
        guide, deployed = surface(pixels, labels)
        values = attack.loss(folded(guide, labels, roles, SOFTNESS), labels, targets)
        if with_gradient and values.requires_grad:
            (gradient,) = torch.autograd.grad(values.sum(), pixels, allow_unused=True)
    if with_gradient:
        gradient = torch.zeros_like(point) if gradient is None else gradient.nan_to_num(0, 0, 0).contiguous()
    if attack.keep is Keep.LAST:
        return Reading(values.detach(), point.new_full((len(point),), torch.inf), gradient)
    deployed = folded(deployed.detach(), labels, roles)
    margin = lead(deployed, labels).nan_to_num(-torch.inf)
    gap = margin if targets is None else torch.where(margin < 0, margin, lead(deployed, labels, targets))
    return Reading(values.detach(), gap.to(point.dtype), gradient)


def to_boundary(clean_gap: Tensor, gap: Tensor) -> Tensor:
    """The factor on a change that would close the gap, if the gap fell along a straight line."""
    return (clean_gap / (clean_gap - gap).clamp_min(0.02 * clean_gap)).nan_to_num(1)


def _by_distance(state: State, gap: Tensor) -> Tensor:
    """In place of a gap: -1 / the distance of an error, and of a miss the distance that it points to."""
    distance, memory = state.threat.distance(state.origin, state.point), state.memory
    estimate = torch.maximum(distance, memory["radius"]) * to_boundary(memory["clean gap"], gap + memory["margin"])
    return torch.where(gap < -memory["margin"], -1 / distance.clamp_min(1e-30), estimate)


def _keep(rule: Keep, kept: Outcome, live: Tensor, point: Tensor, gap: Tensor) -> None:
    best = kept.gap[live]
    # Ties go to the later point: on a plateau, it has followed the guide further.
    better = (gap < 0) | (best >= 0) if rule is Keep.LAST_SUCCESS else gap <= best
    kept.point.index_copy_(0, live, where_rows(better, point, kept.point.index_select(0, live)))
    kept.gap.index_copy_(0, live, torch.where(better, gap, best))
