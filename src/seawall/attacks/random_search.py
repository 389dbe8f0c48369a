"""Square Attack (Andriushchenko et al., 2020) as a step rule. It reads scores alone."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from seawall.attacks.engine import Reading, State
from seawall.runtime.rows import lengths, per_row, unit, where_rows
from seawall.threats.l2 import L2
from seawall.threats.linf import Linf
from seawall.threats.threat import Threat

Generator = torch.Generator | None

# The share of the run, in ten-thousandths, after which the window's area halves.
HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


def _signs(like: Tensor, generator: Generator, *shape: int) -> Tensor:
    return torch.randint(2, (*like.shape[:2], *shape), generator=generator).to(like, non_blocking=True).mul_(2).sub_(1)


def _windows(like: Tensor, rows: int, columns: int, generator: Generator) -> Tensor:
    """A random window in each image, as indices into its flattened rows and columns."""
    count, channels, height, width = like.shape
    top = torch.randint(height - rows + 1, (count, 1, 1), generator=generator)
    left = torch.randint(width - columns + 1, (count, 1, 1), generator=generator)
    cells = (torch.arange(rows)[:, None] * width + torch.arange(columns)).flatten()
    return (top * width + left + cells).to(like.device, non_blocking=True).expand(-1, channels, -1)


def _stripes(threat: Threat, origin: Tensor, generator: Generator) -> Tensor:
    return threat.project(origin, origin + threat.eps * _signs(origin, generator, 1, origin.shape[3]))


def _repaint(state: State, best: Tensor, rows: int, columns: int) -> Tensor:
    window = _windows(best, rows, columns, state.generator)
    origin, now = state.origin.flatten(2).gather(2, window), best.flatten(2).gather(2, window)
    change = state.threat.eps * _signs(best, state.generator, 1)
    unchanged = ((origin + change).clamp_(0, 1) - now).abs_().amax((1, 2), keepdim=True) < 1e-7
    painted = (origin + torch.where(unchanged, -change, change)).clamp_(0, 1)
    return best.flatten(2).scatter(2, window, painted).view_as(best)


@cache
def _dipole(rows: int, columns: int) -> Tensor:
    """A peak above a trough, of length 1."""

    def peak(height: int) -> Tensor:
        down, across = (torch.arange(height) - height // 2).abs(), (torch.arange(columns) - columns // 2).abs()
        ring = torch.maximum(down[:, None], across)
        return (1 / torch.arange(1, max(height, columns) // 2 + 2) ** 2).flip(0).cumsum(0).flip(0)[ring]

    return unit(torch.cat([peak(rows // 2), -peak(rows - rows // 2)])[None])[0]


def _either_dipole(like: Tensor, rows: int, columns: int, generator: Generator) -> Tensor:
    upright = torch.rand((), generator=generator) < 0.5
    return (_dipole(rows, columns) if upright else _dipole(columns, rows).T).to(like, non_blocking=True)


def _tiles(threat: Threat, origin: Tensor, generator: Generator) -> Tensor:
    height, width = origin.shape[2:]
    rows, columns = max(height // 5, 1), max(width // 5, 1)
    signs = _signs(origin, generator, -(-height // rows), -(-width // columns))
    tiled = torch.kron(signs, _either_dipole(origin, rows, columns, generator).contiguous())[..., :height, :width]
    return threat.project(origin, origin + 2 * threat.eps * unit(tiled))


def _move_mass(state: State, best: Tensor, rows: int, columns: int) -> Tensor:
    """Empty one window, and spend what that frees in another."""
    change = (best - state.origin).flatten(2)
    filled, emptied = (_windows(best, rows, columns, state.generator) for _ in range(2))
    old = change.gather(2, filled)
    shape = _either_dipole(best, rows, columns, state.generator).flatten() * _signs(best, state.generator, 1)
    shape = unit(shape + torch.nn.functional.normalize(old, dim=2))
    change.scatter_(2, emptied, 0.0).scatter_(2, filled, 0.0)
    spare = (state.threat.eps**2 * (1 - 1e-5) - lengths(change).square()).clamp_(min=0).sqrt_()
    change.scatter_(2, filled, shape * per_row(spare, shape))
    return change.view_as(best).add_(state.origin).clamp_(0, 1)


class Moves(NamedTuple):
    start: Callable[[Threat, Tensor, Generator], Tensor]
    propose: Callable[[State, Tensor, int, int], Tensor]
    smallest_side: int


# The paper gives each norm an algorithm of its own.
MOVES: dict[type[Threat], Moves] = {Linf: Moves(_stripes, _repaint, 1), L2: Moves(_tiles, _move_mass, 3)}


@dataclass(frozen=True)
class Square:
    """Change a random window of the best point so far. `area` is the first window's share of the image."""

    area: float = 0.8
    horizon: int = 0  # the run length that the windows shrink for; by default, the attack's own
    needs_gradient: bool = False

    def start(self, threat: Threat, origin: Tensor, generator: Generator) -> Tensor:
        return MOVES[type(threat)].start(threat, origin, generator)

    def advance(self, state: State, reading: Reading) -> Tensor:
        memory = state.memory
        if state.step == 0:
            memory.update(best=state.point, best_loss=reading.loss)
        improved = reading.loss >= memory["best_loss"]
        memory["best"] = where_rows(improved, state.point, memory["best"])
        memory["best_loss"] = torch.maximum(reading.loss, memory["best_loss"])

        moves, (height, width) = MOVES[type(state.threat)], state.point.shape[2:]
        area = self.area / 2 ** bisect_left(HALVINGS, 10_000 * state.step / (self.horizon or state.steps))
        side = max(round((area * height * width) ** 0.5), moves.smallest_side)
        return moves.propose(state, memory["best"], min(side, height), min(side, width))
