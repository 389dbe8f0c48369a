"""Solving an ODE head's equation."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torchdiffeq
from torch import Tensor, nn

from seawall.runtime.errors import TrainingError, look_up, require_positive

# Table 8's five solvers, and the adjoint form that SODEF's released code trains with.
ADAPTIVE = {"max_num_steps": 1000.0}
FIXED = {"step_size": 0.05}
SOLVERS: dict[str, dict[str, float]] = {
    "fitted": {},
    **dict.fromkeys(("dopri5", "adjoint-dopri5", "adaptive_heun"), ADAPTIVE),
    **dict.fromkeys(("euler", "midpoint", "rk4"), FIXED),
}
TOLERANCE = 1e-3
STEP_COUNTS = 1, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128, 192, 256


def runge_kutta(field: nn.Module, state: Tensor, start: float, end: float, steps: int) -> Tensor:
    """The classic fourth-order method. torchdiffeq's loop costs more than a small field, and cannot be exported."""
    size = (end - start) / steps
    for step in range(steps):
        time = start + step * size
        first = field(time, state)
        second = field(time + size / 2, state.add(first, alpha=size / 2))
        third = field(time + size / 2, state.add(second, alpha=size / 2))
        fourth = field(time + size, state.add(third, alpha=size))
        state = state.add(first + fourth, alpha=size / 6).add(second + third, alpha=size / 3)
    return state


class Flow(nn.Module):
    """Carries (batch, n) states along a field from time 0 to `time`.

    The default solver takes a fixed number of equal steps, so its cost is bounded and no image affects another.
    `fit` chooses that number for the field. torchdiffeq's adaptive solvers share one step size across a batch.
    """

    fitted_steps: Tensor

    def __init__(self, field: nn.Module | None, time: float = 5.0, solver: str = "fitted") -> None:
        super().__init__()
        look_up("solver", solver, SOLVERS)
        require_positive(time=time)
        self.field, self.time, self.solver, self.steps = field, time, solver, 20
        # The buffer is what gets saved. The plain number is what runs, with no wait on a device.
        self.register_buffer("fitted_steps", torch.tensor(self.steps))
        self.register_load_state_dict_post_hook(_read_steps)

    def forward(self, state: Tensor) -> Tensor:
        return self.between(state, 0, self.time)

    def between(self, state: Tensor, start: float, end: float) -> Tensor:
        if self.field is None:
            return state
        if self.solver == "fitted":
            return runge_kutta(self.field, state, start, end, math.ceil(self.steps * (end - start) / self.time - 1e-9))
        if self.solver == "unrolled euler":
            size = (end - start) / self.steps
            for step in range(self.steps):
                state = state + size * self.field(start + step * size, state)
            return state
        solve = torchdiffeq.odeint_adjoint if self.solver.startswith("adjoint") else torchdiffeq.odeint
        method, times = self.solver.removeprefix("adjoint-"), state.new_tensor([start, end])
        with solving():
            path: Tensor = solve(
                self.field, state, times, rtol=TOLERANCE, atol=TOLERANCE, method=method, options=SOLVERS[self.solver]
            )
        return path[-1]

    @property
    def is_adaptive(self) -> bool:
        return SOLVERS[self.solver] is ADAPTIVE

    def unroll(self) -> None:
        """Swap torchdiffeq's solver for plain steps, which can be exported."""
        if self.solver != "fitted":
            self.steps = round(self.time / FIXED["step_size"]) or 1
            self.solver = "unrolled euler" if self.solver == "euler" else "fitted"

    @torch.no_grad()
    def fit(self, states: Tensor) -> None:
        """Take the fewest steps that carry all but the worst hundredth of these states to within the tolerance."""
        if self.field is None or self.solver != "fitted":
            return
        field, states = copy.deepcopy(self.field).cpu().double(), states.cpu().double()
        for steps in STEP_COUNTS:
            coarse, fine = (runge_kutta(field, states, 0, self.time, count) for count in (steps, 2 * steps + 1))
            # The rest may sit on a ridge between two equilibria, where any error grows.
            if ((coarse - fine).abs() / (1 + fine.abs())).amax(1).nan_to_num(1).quantile(0.99) <= TOLERANCE:
                self.steps = steps
                self.fitted_steps.fill_(steps)
                return
        raise _too_stiff(f"{STEP_COUNTS[-1]} steps do not reach an error of {TOLERANCE}")


@contextmanager
def solving() -> Iterator[None]:
    """torchdiffeq gives up with a failed assertion, in an adjoint's backward pass too."""
    try:
        yield
    except AssertionError as error:
        if not str(error).startswith(("max_num_steps", "underflow in dt", "non-finite values")):
            raise
        raise _too_stiff(str(error)[:40]) from None


def _read_steps(flow: Flow, keys: Any) -> None:
    flow.steps = max(1, min(int(flow.fitted_steps), STEP_COUNTS[-1]))


def _too_stiff(evidence: str) -> TrainingError:
    return TrainingError(f"The ODE is too stiff, or diverges ({evidence}). Shorten its time, or lower head_lr.")
