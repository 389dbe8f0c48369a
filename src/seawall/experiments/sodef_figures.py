"""Figures 1 and 2 of the SODEF paper's supplement."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional

from seawall.attacks.presets import FGSM
from seawall.auditing.result import CurvePoint
from seawall.auditing.statistics import binomial_interval
from seawall.defences.sodef.model import SODEF
from seawall.defences.sodef.report import draw_eigenvalues
from seawall.experiments import sodef_setup as setup
from seawall.experiments.experiment import Experiment, Outputs, points
from seawall.experiments.sodef_tables import CIFAR_10
from seawall.experiments.workspace import ModelSpec, Workspace
from seawall.report import plots
from seawall.report.tables import Table
from seawall.threats.linf import Linf

FEATURE_RADII = 0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0
IN_PIXELS, IN_FEATURES = ("no ODE", "SODEF"), ("V alone", "ODE", "SODEF")


def _specs(names: tuple[str, ...], workspace: Workspace) -> list[ModelSpec]:
    return [setup.model(workspace, name) for name in names]


def _curve(radii: tuple[float, ...], shares: list[float], count: int) -> list[CurvePoint]:
    return [
        CurvePoint(eps, s, binomial_interval(round(s * count), count)) for eps, s in zip(radii, shares, strict=True)
    ]


def _rows(curves: dict[str, list[CurvePoint]]) -> list[tuple[str, ...]]:
    return [(name, *(points(point.robust_accuracy) for point in curve)) for name, curve in curves.items()]


def figure1(workspace: Workspace) -> Outputs:
    size = setup.SIZES[workspace.scale]
    radii = tuple(round(setup.eps(workspace) * share, 4) for share in (0, 0.25, 0.5, 1, 1.5, 2))
    count, curves = min(size.images, len(workspace.test)), {}

    def under_fgsm(model: nn.Module) -> list[float]:
        return [workspace.accuracy(model, workspace.perturb(model, FGSM, Linf(eps), count)) for eps in radii]

    for name, spec in zip(IN_PIXELS, _specs(IN_PIXELS, workspace), strict=True):
        curves[f"{name}, FGSM"] = _curve(radii, workspace.measured(spec, "fgsm", under_fgsm, (radii, count)), count)
        curves[f"{name}, our audit"] = workspace.audit(
            spec, "curve", list(radii), "linf", n=count, effort=size.effort
        ).curve
    figure, (axes,) = plots.canvas(note=workspace.note)
    plots.draw_curves(axes, curves, "Linf eps, in pixel units")
    units = "Linf eps in pixel units"
    if workspace.colour:
        units += ", a fifth of the paper's normalised ones"
    table = Table(
        ("model and attack", *(f"{eps:g}" for eps in radii)), _rows(curves), setup.label(workspace, count, units)
    )
    return Outputs({"": table}, {"": figure})


def _under_feature_fgsm(workspace: Workspace, count: int, model: nn.Module) -> list[float]:
    """Features have no box to stay in, so this is no job for the engine."""
    assert isinstance(model, SODEF)
    pixels, labels = workspace.attacked(count)
    with torch.no_grad():
        states = model.states(pixels)
    rest = nn.Sequential(model.head.flow, model.head.output)
    (gradient,) = torch.autograd.grad(functional.cross_entropy(rest(states.requires_grad_()), labels), states)
    return [workspace.accuracy(rest, (states.detach() + eps * gradient.sign(), labels)) for eps in FEATURE_RADII]


def figure2(workspace: Workspace) -> Outputs:
    size = setup.SIZES[workspace.scale]
    count, curves, stable = min(size.images, len(workspace.test)), {}, []
    figure, (*spectra, last) = plots.canvas(3, note=workspace.note)
    for name, spec in zip(IN_FEATURES, _specs(IN_FEATURES, workspace), strict=True):
        shares = workspace.measured(
            spec, "feature fgsm", partial(_under_feature_fgsm, workspace, count), (FEATURE_RADII, count)
        )
        curves[name] = _curve(FEATURE_RADII, shares, count)
        found = workspace.audit(spec, "linf", setup.eps(workspace), "linf", n=count, effort=size.effort).details.get(
            "sodef"
        )
        stable.append(points(found and found["negative_eigenvalues"]))
        if found:
            draw_eigenvalues(axes := spectra.pop(0), found["eigenvalues"])
            axes.set_title(f"Eigenvalues: {name}")
    plots.draw_curves(last, curves, "Linf eps, in units of z(0)")
    last.set_title("FGSM on the features")
    caption = setup.label(workspace, count, "FGSM on z(0), with eps in its units")
    caption += " At 0.5 on CIFAR-10, the paper has 0 without an ODE, 18.5 for ODE and 59.9 for SODEF."
    header = "model", *(f"{eps:g}" for eps in FEATURE_RADII), "eigenvalues with a negative real part"
    rows = [(*row, share) for row, share in zip(_rows(curves), stable, strict=True)]
    return Outputs({"": Table(header, rows, caption)}, {"": figure})


def _passes(workspace: Workspace) -> int:
    return 600 * setup.SIZES[workspace.scale].images


EXPERIMENTS = {
    "sodef-figure1": Experiment(
        "Accuracy against eps in pixels.", CIFAR_10, partial(_specs, IN_PIXELS), _passes, figure1
    ),
    "sodef-figure2": Experiment(
        "Eigenvalues, and accuracy against eps in features.",
        CIFAR_10,
        partial(_specs, IN_FEATURES),
        _passes,
        figure2,
    ),
}
