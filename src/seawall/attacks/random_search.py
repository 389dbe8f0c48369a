"""Square Attack (Andriushchenko et al., 2020) as a step rule. It reads scores alone."""

from bisect import bisect_left
from dataclasses import dataclass

import torch
from torch import Tensor

from seawall.attacks.engine import Reading, State
from seawall.runtime.rows import where_rows
from seawall.threats.threat import Threat

# The share of the run, in ten-thousandths, after which the window's area halves.
HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


@dataclass(frozen=True)
class Square:
    """Change a random window of the best point so far. `area` is the first window's share of the image."""

    area: float = 0.8
    horizon: int = 0  # the run length that the windows shrink for; by default, the attack's own
    needs_gradient: bool = False

    def start(self, threat: Threat, origin: Tensor, generator: torch.Generator | None) -> Tensor:
        return threat.square_start(origin, generator)

    def advance(self, state: State, reading: Reading) -> Tensor:
        memory = state.memory
        if state.step == 0:
            memory.update(best=state.point, best_loss=reading.loss)
        improved = reading.loss >= memory["best_loss"]
        memory["best"] = where_rows(improved, state.point, memory["best"])
        memory["best_loss"] = torch.maximum(reading.loss, memory["best_loss"])

        threat, (height, width) = state.threat, state.point.shape[2:]
        area = self.area / 2 ** bisect_left(HALVINGS, 10_000 * state.step / (self.horizon or state.steps))
        side = max(round((area * height * width) ** 0.5), threat.smallest_window)
        return threat.square_move(state.origin, memory["best"], min(side, height), min(side, width), state.generator)
