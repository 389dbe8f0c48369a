"""SODEF's stability constraints, (3) to (5), on the Jacobian J of a field f at the states z0."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seawall.defences.sodef.fields import Sine
from seawall.defences.sodef.flow import Flow
from seawall.runtime.rows import lengths, unit
from seawall.runtime.text import counted

# Past this, `exp` carries on along its tangent. Equation (7) overflows float32 at initialisation without it.
LARGEST_EXPONENT = 5.0
# Constraint (3) gives no number. The report counts a speed below this share of the state's length as small.
SMALL_SPEED = 0.05
EIGENVALUES_SHOWN, MOMENTS = 1280, 10
RANDOM_CHANGE = "small random change"


class Terms(NamedTuple):
    """Each is (batch, n)."""

    velocity: Tensor
    diagonal: Tensor  # J_ii
    excess: Tensor  # the other entries' absolute sum, minus |J_ii|: negative where the diagonal dominates


def jacobians(field: nn.Module, states: Tensor) -> Tensor:
    """(batch, n, n), for any field."""
    matrices: Tensor = torch.func.vmap(torch.func.jacrev(lambda state: field(0.0, state[None])[0]))(states)
    return matrices


def terms_of(velocity: Tensor, jacobian: Tensor, by_rows: bool) -> Terms:
    diagonal = jacobian.diagonal(dim1=1, dim2=2)
    return Terms(velocity, diagonal, jacobian.abs().sum(2 if by_rows else 1) - 2 * diagonal.abs())


def terms(field: nn.Module, states: Tensor, by_rows: bool) -> Terms:
    if type(field) is not Sine:
        return terms_of(field(0.0, states), jacobians(field, states), by_rows)
    # J = -diag(cos(Wz + b)) W, so it need not be formed.
    weight = field.layer.weight
    phase = torch.addmm(field.layer.bias, states, weight.T, beta=-1, alpha=-1)
    slope = phase.cos()
    diagonal = slope * weight.diagonal().neg()
    total = slope.abs() * weight.abs().sum(1) if by_rows else slope.abs() @ weight.abs()
    return Terms(phase.sin(), diagonal, total.sub(diagonal.abs(), alpha=2))


def _safe_exp(exponent: Tensor) -> Tensor:
    capped = exponent.clamp(max=LARGEST_EXPONENT)
    return capped.exp() * (1 + exponent - capped)


def equation7(field: nn.Module, states: Tensor, weights: tuple[float, float, float] = (1, 0.05, 0.05)) -> Tensor:
    """The three regularisers of the SODEF paper's equation (7), as a mean over the batch.

    Args:
        field: The vector field, such as `head.flow.field`.
        states: The (batch, dimension) states z0.
        weights: Of the penalties on the speed, on the Jacobian's diagonal, and on its rows' lack of diagonal dominance.
    """
    velocity, diagonal, excess = terms(field, states, by_rows=True)
    parts = lengths(velocity), _safe_exp(diagonal.sum(1)), _safe_exp(excess.sum(1))
    return (weights[0] * parts[0] + weights[1] * parts[1] + weights[2] * parts[2]).mean()


def released_penalty(found: Terms, weights: tuple[float, float, float]) -> Tensor:
    penalty = found.velocity.square() * (2500 * weights[0])
    penalty = penalty.add((found.diagonal + 1).exp(), alpha=weights[1])
    return penalty.add(((found.excess + 1) / 10).exp(), alpha=weights[2]).mean()


def released(field: nn.Module, states: Tensor, weights: tuple[float, float, float] = (0.2, 10, 10)) -> Tensor:
    """The regularisers of SODEF's released code. They act on each coordinate, and ask for dominance by columns.

    Args:
        field: The vector field, such as `head.flow.field`.
        states: The (batch, dimension) states z0.
        weights: Of the penalties on the speed, on the Jacobian's diagonal, and on its lack of diagonal dominance.
    """
    return released_penalty(terms(field, states, by_rows=False), weights)


def steady_state(flow: Flow, final: Tensor) -> Tensor:
    """TisODE's penalty: the integral of |f| from just before the end to half as far again, by Euler steps."""
    assert flow.field is not None
    size, total = 0.05 * flow.time, final.new_zeros(())
    state = final - 2 * size * flow.field(flow.time, final)
    for _ in range(12):
        velocity = flow.field(flow.time, state)
        state, total = state + size * velocity, total + size * velocity.abs().mean()
    return 0.01 * total


def _separation(states: Tensor, labels: Tensor) -> Tensor:
    """The mean distance between the classes' mean states. One class has none, and counts as 1."""
    present, places, counts = labels.unique(return_inverse=True, return_counts=True)
    means = states.new_zeros(len(present), states.shape[1]).index_add_(0, places, states) / counts[:, None]
    return torch.pdist(means.float().cpu()).mean() if len(present) > 1 else torch.ones(())


def _shrinkage(flow: Flow, states: Tensor, moved: Tensor, labels: Tensor) -> list[float]:
    """The median share of a change that is left at each moment, of the states that were moved.

    Lengths are measured against the classes' separation at that moment, so shrinking everything counts for nothing.
    """
    rows = lengths(moved - states) > 1e-4 * lengths(states)
    moved = moved[rows]

    def sizes() -> Tensor:
        return lengths(moved - states[rows]) / _separation(states, labels)

    shares, first = [1.0], sizes()
    for moment in range(MOMENTS if len(moved) else 0):
        times = flow.time * moment / MOMENTS, flow.time * (moment + 1) / MOMENTS
        states, moved = flow.between(torch.cat([states, moved]), *times).split([len(states), len(moved)])
        shares.append(float((sizes() / first).nan_to_num(1, 1).median()))
    return shares


@torch.no_grad()
def describe(flow: Flow, states: Tensor, attacked: Tensor, labels: Tensor) -> dict[str, Any]:
    assert flow.field is not None
    count = min(len(states), max(2, 2**21 // states.shape[1] ** 2))
    some = states[:count]
    velocity, jacobian = flow.field(0.0, some).float(), jacobians(flow.field, some).float().nan_to_num(0, 0, 0)
    rows, columns = (terms_of(velocity, jacobian, by_rows) for by_rows in (True, False))
    eigenvalues = torch.linalg.eigvals(jacobian.cpu())
    met = {
        "small_speed": lengths(velocity) < SMALL_SPEED * lengths(some),
        "negative_diagonal": (rows.diagonal < 0).all(1),
        "dominant_by_rows": (rows.excess < 0).all(1),
        "dominant_by_columns": (columns.excess < 0).all(1),
        "stable": (eigenvalues.real < 0).all(1),
    }
    noise = torch.randn(states.shape, generator=torch.Generator().manual_seed(0)).to(states)
    changes = {RANDOM_CHANGE: states + 0.01 * lengths(states)[:, None] * unit(noise), "counterexamples": attacked}
    shrinkage = {name: _shrinkage(flow, states, moved, labels) for name, moved in changes.items()}
    return {
        "images": count,
        "time": flow.time,
        "solver": counted(flow.steps, "Runge-Kutta step") if flow.solver == "fitted" else flow.solver,
        "shares": {name: float(flags.float().mean()) for name, flags in met.items()},
        "negative_eigenvalues": float((eigenvalues.real < 0).float().mean()),
        "eigenvalues": torch.view_as_real(eigenvalues.flatten()[:EIGENVALUES_SHOWN])
        .double()
        .round(decimals=4)
        .tolist(),
        "shrinkage": {name: shares for name, shares in shrinkage.items() if len(shares) > 1},
        "change_left": shrinkage[RANDOM_CHANGE][-1],
    }
