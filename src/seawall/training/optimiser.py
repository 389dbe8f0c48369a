"""Schedules, and the optimiser of one network."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from seawall.runtime.errors import InputError, look_up, require_positive
from seawall.training.settings import require_at_most

# Muon suits layers that mix many inputs into many outputs. Adam trains the rest.
NARROWEST_FOR_MUON = 8
NEWTON_SCHULZ_STEPS = 5
# The root mean squares that a relative rate goes by. The least lets a weight leave zero, and the most spares the gains
# of normalisation layers.
LEAST_SIZE, MOST_SIZE = 0.01, 0.25
MOST_EPOCHS, MOST_CHECKS = 1_000_000, 10_000
PRECISIONS = dict.fromkeys(("auto", "float32", "bfloat16"))

Curve = tuple[tuple[float, float], ...]
CONSTANT: Curve = (0.0, 1.0), (1.0, 1.0)


@dataclass(frozen=True)
class Schedule:
    """The optimiser's settings. Muon trains the wide layers, and Adam the rest.

    Attributes:
        epochs: The length of training, which may be a fraction.
        batch_size: The number of images in a step, for each member of an ensemble.
        lr: Adam's peak learning rate.
        muon_lr: Muon's peak learning rate. At 0, Adam trains every layer.
        weight_decay: Decoupled weight decay, as in AdamW.
        momentum: The momentum of both optimisers.
        curve: Points (share of the run, share of the peak rates). Straight lines join them.
        average: The final weights are the mean over this last share of the run.
        shared_order: Whether all members of an ensemble see the same batches.
        checks: How many times to validate.
        relative_rates: Both rates are shares of the size that each layer's weights start with. Trained networks differ
            tenfold in that size.
        precision: "float32", "bfloat16", or "auto", which is bfloat16 on a CUDA device that has it. An ODE head and
            training for proofs always take float32.
    """

    epochs: float
    batch_size: int
    lr: float
    muon_lr: float = 0.0
    weight_decay: float = 0.0
    momentum: float = 0.9
    curve: Curve = ((0, 0), (0.08, 1), (1, 0))
    average: float = 0.0
    shared_order: bool = False
    checks: int = 4
    relative_rates: bool = False
    precision: str = "auto"

    def __post_init__(self) -> None:
        require_positive(epochs=self.epochs, batch_size=self.batch_size, lr=self.lr, checks=self.checks)
        look_up("precision", self.precision, PRECISIONS)
        require_at_most(MOST_EPOCHS, epochs=self.epochs)
        require_at_most(MOST_CHECKS, checks=self.checks)
        if not (self.muon_lr >= 0 and self.weight_decay >= 0 and 0 <= self.average <= 1 and 0 <= self.momentum < 1):
            raise InputError("muon_lr and weight_decay must not be negative; average and momentum must lie in [0, 1].")
        places = [place for place, _ in self.curve]
        if not places or places != sorted(places) or min(share for _, share in self.curve) < 0:
            raise InputError("curve needs points in the order of the run, with no negative rate.")

    def steps(self, images: int) -> int:
        """The number of steps in the run.

        Args:
            images: The number of training images.
        """
        return max(1, round(self.epochs * images / min(self.batch_size, images)))

    def rate(self, progress: float) -> float:
        """The share of the peak rates in force.

        Args:
            progress: The share of the run that is done.
        """
        places, shares = zip(*self.curve, strict=True)
        return float(np.interp(progress, places, shares))

    def decay(self, weight: Tensor, lr: float, fan_in: int) -> None:
        """Move the weights of a layer that Muon trains towards zero, in place.

        Args:
            weight: One network's weights, or several networks' stacked.
            lr: Muon's present learning rate.
            fan_in: The number of weights that each unit has.
        """
        weight.mul_(1 - lr * self.weight_decay)


@dataclass(frozen=True)
class SparseSchedule(Schedule):
    """Muon's steps are dense, and intervals need sparse weights.

    Attributes:
        shrinkage: At each step, every weight of Muon's moves towards zero by this share of a typical step.
    """

    shrinkage: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.shrinkage < 1:
            raise InputError("shrinkage must lie in [0, 1).")

    def decay(self, weight: Tensor, lr: float, fan_in: int) -> None:
        super().decay(weight, lr, fan_in)
        amount = lr * self.shrinkage / fan_in**0.5
        weight.sub_(weight.clamp(-amount, amount))


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each (rows, columns) matrix near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    matrices = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp_min(1e-12)
    # Each step multiplies by a polynomial in the Gram matrix. Their product is gathered on that small side.
    gram, product = matrices @ matrices.mT, None
    for step in range(NEWTON_SCHULZ_STEPS):
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        polynomial.diagonal(dim1=1, dim2=2).add_(3.4445)
        product = polynomial if product is None else polynomial @ product
        if step + 1 < NEWTON_SCHULZ_STEPS:
            gram = polynomial @ gram @ polynomial
    assert product is not None
    return product @ matrices


class Optimiser:
    """Muon (Jordan et al., 2024) and Adam, with all their state in one flat dictionary of tensors.

    torch.optim.Muon takes no convolutions, and works in bfloat16, which most CPUs have to emulate.
    """

    def __init__(self, weights: Mapping[str, Tensor], schedule: Schedule, stacked: bool = False) -> None:
        """`stacked` weights have a first dimension that counts networks."""
        self.schedule, self.lead = schedule, int(stacked)
        self.weights = {name: weight for name, weight in weights.items() if weight.requires_grad}
        self.state: dict[str, Tensor] = {}
        self.by_adam: dict[float, list[str]] = defaultdict(list)  # by the factor on their rate
        self.sizes: dict[str, float] = {}
        self.by_muon: dict[torch.Size, list[str]] = defaultdict(list)
        last_matrix = [name for name, weight in self.weights.items() if weight.ndim > 1 + self.lead][-1:]
        for name, weight in self.weights.items():
            self.state[f"momentum.{name}"] = torch.zeros_like(weight)
            if schedule.average:
                self.state[f"average.{name}"] = torch.zeros_like(weight)
            shape = weight.shape[self.lead :]
            wide = len(shape) > 1 and min(shape[:2]) >= NARROWEST_FOR_MUON and name not in last_matrix
            if schedule.relative_rates:
                self.sizes[name] = float(weight.detach().square().mean().sqrt().clamp(LEAST_SIZE, MOST_SIZE))
            if wide and schedule.muon_lr:
                self.by_muon[weight.shape].append(name)
            else:
                self.by_adam[self.sizes.get(name, 1.0)].append(name)
                self.state[f"variance.{name}"] = torch.zeros_like(weight)
                self.state[f"steps.{name}"] = torch.zeros(())

    def state_of(self, network: int) -> dict[str, Tensor]:
        return {
            name: value[network] if self.lead and not name.startswith("steps.") else value
            for name, value in self.state.items()
        }

    def zero_grad(self) -> None:
        for weight in self.weights.values():
            weight.grad = None

    @torch.no_grad()
    def step(self, step: int, steps: int) -> None:
        """Apply the gradients, and clear them."""
        rate = self.schedule.rate((step + 0.5) / steps)
        for size, names in self.by_adam.items():
            self._adam(names, size * rate * self.schedule.lr)
        for names in self.by_muon.values():
            self._muon(names, rate * self.schedule.muon_lr)
        averaged = step + 1 - steps + round(self.schedule.average * steps)
        if averaged > 0:
            for name, weight in self.weights.items():
                self.state[f"average.{name}"].lerp_(weight, 1 / averaged)
                if step + 1 == steps:
                    weight.copy_(self.state[f"average.{name}"])
        self.zero_grad()

    def _gradient(self, name: str) -> Tensor:
        weight = self.weights[name]
        return torch.zeros_like(weight) if weight.grad is None else weight.grad

    def _adam(self, names: list[str], lr: float) -> None:
        momenta, variances, steps = ([self.state[f"{k}.{n}"] for n in names] for k in ("momentum", "variance", "steps"))
        adam(
            [self.weights[name] for name in names],
            grads=[self._gradient(name) for name in names],
            exp_avgs=momenta,
            exp_avg_sqs=variances,
            max_exp_avg_sqs=[],
            state_steps=steps,
            foreach=True,
            amsgrad=False,
            beta1=self.schedule.momentum,
            beta2=0.999,
            lr=lr,
            weight_decay=self.schedule.weight_decay,
            decoupled_weight_decay=True,
            eps=1e-8,
            maximize=False,
        )

    def _muon(self, names: list[str], lr: float) -> None:
        directions = []
        for name in names:
            gradient = self._gradient(name)
            momentum = self.state[f"momentum.{name}"].lerp_(gradient, 1 - self.schedule.momentum)
            directions.append(gradient.lerp(momentum, self.schedule.momentum).flatten(1 + self.lead))
        updates = orthogonalise(torch.stack(directions).flatten(0, self.lead)).unflatten(0, (len(names), -1))
        for name, update in zip(names, updates, strict=True):
            weight, fan_in = self.weights[name], update.shape[-1]
            # An update's rows have a length of about 1.
            step = lr * self.sizes[name] * fan_in**0.5 if name in self.sizes else lr
            self.schedule.decay(weight, lr, fan_in)
            weight.sub_(update.reshape(weight.shape), alpha=step)
