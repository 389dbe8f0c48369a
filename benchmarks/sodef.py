"""SODEF's regularisers and its trained head, against the forms in the released code."""

import copy
from functools import partial

import torch
import torchdiffeq
from measuring import machine, median_seconds

import seawall
from seawall.data.sources import load_test
from seawall.defences.sodef import stability
from seawall.defences.sodef.fields import Sine

PENALTIES = 0.2, 10, 10
ROUNDS = 15


def looped_jacobians(field, states):
    """As released: one call for each sample."""
    jacobian = partial(torch.autograd.functional.jacobian, lambda z: field(0.0, z[None])[0], create_graph=True)
    return torch.stack([jacobian(state) for state in states])


def regularisers(field, states):
    def through(jacobians):
        terms = stability.terms_of(field(0.0, states), jacobians(field, states), by_rows=False)
        return stability.released_penalty(terms, PENALTIES)

    forms = {
        "the released loop": partial(through, looped_jacobians),
        "vmap(jacrev)": partial(through, stability.jacobians),
        "ours": partial(stability.released, field, states, PENALTIES),
    }

    def repeatedly(form, count):
        for _ in range(count):
            torch.autograd.grad(form(), list(field.parameters()))

    counts = dict(zip(forms, (1, 20, 20), strict=True))
    times = median_seconds({name: partial(repeatedly, forms[name], counts[name]) for name in forms}, ROUNDS)
    for name in forms:
        each = times[name] / counts[name]
        print(
            f"regularisers, 16 samples, {name}: {1000 * each:.2f} ms, {each * counts['ours'] / times['ours']:.1f}x ours"
        )


def head(model, states):
    flow, adjoint = model.head.flow, copy.deepcopy(model.head.flow)
    adjoint.solver = "adjoint-dopri5"
    times = states.new_tensor([0, flow.time]).double()
    with torch.no_grad():
        exact = torchdiffeq.odeint(copy.deepcopy(flow.field).double(), states.double(), times, rtol=1e-10, atol=1e-10)[
            -1
        ]

    def both_ways(solver):
        model.head.output(solver(states.clone().requires_grad_())).square().sum().backward()

    solvers = {"adjoint dopri5": adjoint, f"ours, {flow.steps} steps": flow}
    seconds = median_seconds({name: partial(both_ways, solver) for name, solver in solvers.items()}, ROUNDS)
    for name, solver in solvers.items():
        error = float((solver(states).detach() - exact).abs().max())
        ratio = seconds["adjoint dopri5"] / seconds[name]
        print(f"head, batch 128, {name}: {1000 * seconds[name]:.2f} ms, {ratio:.1f}x; largest error {error:.1e}")


def main():
    print(machine())
    model = seawall.train("sodef", "fashion-mnist", epochs=2, progress=False).requires_grad_()
    with torch.no_grad():
        states = model.states(load_test("fashion-mnist").batch(slice(128))[0])
    regularisers(Sine(states.shape[1]), states[:16])  # the default field needs none
    head(model, states)


if __name__ == "__main__":
    main()
