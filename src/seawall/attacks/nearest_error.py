"""The L2 attack of Carlini and Wagner (2017). It seeks the nearest error and has no threat to project on."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adam import adam

from seawall.attacks import losses
from seawall.attacks.engine import Aims, Attack, Engine, Rows
from seawall.attacks.steps import Fixed
from seawall.models.surfaces import Surface
from seawall.runtime.devices import may_read
from seawall.runtime.errors import require_positive
from seawall.runtime.rows import lengths, per_row, where_rows

# Only its loss is used: the engine reads the margin and its gradient, and Adam takes the step.
MARGIN = Attack(losses.margin, Fixed(0.0), steps=0)
# Keeps a black or white pixel finite in tanh space.
SQUEEZE = 0.999999


@dataclass(frozen=True)
class CarliniWagner:
    """Minimise `distance squared + constant * lead`, with a search for each image's constant."""

    steps: int = 1000
    searches: int = 5
    lr: float = 5e-3
    first_constant: float = 1e-2

    def __post_init__(self) -> None:
        require_positive(steps=self.steps, searches=self.searches, lr=self.lr, first_constant=self.first_constant)

    def run(self, engine: Engine, surface: Surface, rows: Rows, enough: float = 0.0) -> Tensor:
        """The nearest error found for each row, or its origin. A row stops at an error within `enough`."""
        descent = _Descent(engine, surface, rows, self.lr)
        constant = torch.full_like(descent.distance, self.first_constant)
        low, high = torch.zeros_like(constant), torch.full_like(constant, torch.inf)
        live = torch.arange(len(constant), device=constant.device)
        for _ in range(self.searches):
            fooled = torch.zeros_like(constant, dtype=torch.bool)
            for step in range(self.steps):
                if not len(live) or engine.interrupt():
                    return descent.nearest
                fooled[live] |= descent.step(live, constant[live])
                if may_read(live.device, step):
                    live = (descent.distance > enough).nonzero()[:, 0]
            low, high = torch.where(fooled, low, constant), torch.where(fooled, constant, high)
            constant = torch.where(high.isinf(), 10 * constant, (low + high) / 2)
        return descent.nearest


class _Descent:
    """Adam in tanh space. As in CleverHans, each constant carries on from where the one before stopped."""

    def __init__(self, engine: Engine, surface: Surface, rows: Rows, lr: float) -> None:
        self.engine, self.surface, self.rows, self.lr = engine, surface, rows, lr
        self.nearest, self.distance = rows.origin.clone(), rows.origin.new_full((len(rows.origin),), torch.inf)
        self.free = ((2 * rows.origin - 1) * SQUEEZE).atanh()
        self.momentum, self.variance, self.count = (
            torch.zeros_like(self.free),
            torch.zeros_like(self.free),
            torch.zeros(()),
        )

    def step(self, live: Tensor, constant: Tensor) -> Tensor:
        """Returns which of the live rows were misclassified before the step."""
        squashed = self.free[live].tanh()
        point = (squashed + 1) / 2
        change = point - self.rows.origin[live]
        reading = self.engine.read(MARGIN, self.surface, point, Aims(self.rows.labels[live]), gradient=True)
        assert reading.gradient is not None
        wrong, length = reading.gap < -self.engine.depth, lengths(change)
        closer = wrong & (length < self.distance[live])
        self.nearest[live] = where_rows(closer, point, self.nearest[live])
        self.distance[live] = torch.where(closer, length, self.distance[live])

        pull = per_row(constant * ((reading.loss < 0) | ~wrong), point) * reading.gradient
        gradient = torch.zeros_like(self.free).index_copy_(0, live, (2 * change - pull) * (1 - squashed.square()) / 2)
        adam(
            *([self.free], [gradient], [self.momentum], [self.variance], [], [self.count]),
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self.lr,
            weight_decay=0,
            eps=1e-8,
            maximize=False,
        )
        return wrong
