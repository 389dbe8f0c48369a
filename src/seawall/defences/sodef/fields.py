"""Vector fields for an ODE head. Each maps a time and (batch, n) states to their velocities, as torchdiffeq expects."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

Time = float | Tensor


class Attractor(nn.Module):
    """`c - z`, where c is the equilibrium of the class that z points to: a continuous Hopfield network.

    Its Jacobian is -I, but on the thin ridges between classes. No state crosses a ridge.
    """

    RADIUS, SHARPNESS = 5.0, 10_000.0
    directions: Tensor  # (classes, n), of unit length

    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.register_buffer("directions", torch.eye(dimension))

    def forward(self, time: Time, state: Tensor) -> Tensor:
        scores = state @ self.directions.T
        # The clamp changes no weight that float32 could add, and keeps the softmax clear of slow subnormal numbers.
        behind = (self.SHARPNESS * (scores - scores.detach().amax(1, keepdim=True))).clamp_min(-40)
        return torch.addmm(state, behind.softmax(1), self.directions, beta=-1, alpha=self.RADIUS)


class Sine(nn.Module):
    """`sin(-(Wz + b))`, the field of SODEF's released code."""

    def __init__(self, dimension: int, rate: float = 0.02, phase: float = 0.0) -> None:
        super().__init__()
        self.layer = nn.Linear(dimension, dimension)
        # From random weights, the regularisers settle on a field that is not stable.
        self.layer.weight.detach().copy_(rate * torch.eye(dimension))
        self.layer.bias.detach().fill_(phase)

    def forward(self, time: Time, state: Tensor) -> Tensor:
        return torch.addmm(self.layer.bias, state, self.layer.weight.T, beta=-1, alpha=-1).sin()


class SineStack(nn.Module):
    """Several such layers."""

    def __init__(self, dimension: int, hidden: tuple[int, ...]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise((dimension, *hidden, dimension)))

    def forward(self, time: Time, state: Tensor) -> Tensor:
        for layer in self.layers:
            state = (-layer(state)).sin()
        return state


class Timed(nn.Module):
    """The plain ODE-net's field: a sine layer that also reads the time."""

    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.layer, self.drift = nn.Linear(dimension, dimension), nn.Parameter(torch.zeros(dimension))

    def forward(self, time: Time, state: Tensor) -> Tensor:
        phase: Tensor = self.layer(state) + time * self.drift
        return (-phase).sin()


class StableLinear(nn.Module):
    """`-C C^T z`, which is stable for any C of full rank (Table 4)."""

    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.factor = nn.Parameter(0.2 * nn.init.orthogonal_(torch.empty(dimension, dimension)))

    def forward(self, time: Time, state: Tensor) -> Tensor:
        return -(state @ self.factor) @ self.factor.T


class FreeLinear(nn.Module):
    """`C^T z + b`, with no constraint (Table 4)."""

    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.layer = nn.Linear(dimension, dimension)
        self.layer.weight.detach().mul_(0.1)

    def forward(self, time: Time, state: Tensor) -> Tensor:
        velocity: Tensor = self.layer(state)
        return velocity


FIELDS: dict[str, Callable[[int], nn.Module | None]] = {
    "attractor": Attractor,
    "sine": Sine,
    # Each coordinate has a ridge at 0 and equilibria at -pi and pi, so states with other signs stay apart.
    "bistable-sine": partial(Sine, rate=1.0, phase=math.pi),
    "two-layer": partial(SineStack, hidden=(256,)),
    "mlp": partial(SineStack, hidden=(256, 256)),
    "timed": Timed,
    "stable-linear": StableLinear,
    "linear": FreeLinear,
    "none": lambda dimension: None,
}
