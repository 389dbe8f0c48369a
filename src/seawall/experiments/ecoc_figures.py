"""Figures 1, 2 and 3 of the ECOC paper."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from seawall.attacks.engine import Engine, Rows
from seawall.auditing.protocols.ecoc_paper import preset
from seawall.defences.ecoc import diversity
from seawall.defences.ecoc.model import ECOC
from seawall.defences.ecoc.report import draw_hamming
from seawall.experiments import ecoc_setup as setup
from seawall.experiments.ecoc_published import TABLE_2
from seawall.experiments.experiment import Experiment, Outputs, points
from seawall.experiments.workspace import SEED, ModelSpec, Workspace
from seawall.models.surfaces import own_surface
from seawall.report import plots
from seawall.report.tables import Table
from seawall.runtime.seeds import stream
from seawall.threats.linf import Linf

SIXTEEN_BITS = "ECOC(16,4)", "ECOC(16,2)", "ECOC(16,1)"
REDUCED = {"large": SIXTEEN_BITS, "small": SIXTEEN_BITS, "smoke": ("ECOC(16,4)", "ECOC(16,1)")}
DATA = {"small": "fashion-mnist", "paper": "cifar10"}
CURVE_ATTACK = "PGD-cw-es"
HISTOGRAM_ATTACKS = "FGSM", "PGD-es", "PGD-cw-es"


def _specs(workspace: Workspace) -> list[ModelSpec]:
    names = REDUCED.get(workspace.scale) or [name for name in TABLE_2 if setup.MODELS[name].recipe == "ecoc"]
    return [setup.model(workspace, name) for name in names]


def _radii(workspace: Workspace) -> list[float]:
    """The paper goes to 0.08 on CIFAR-10. Grey images hold out for longer."""
    count = {"paper": 8, "smoke": 2}.get(workspace.scale, 4)
    return [round((0.08 if workspace.colour else 0.24) * step / count, 3) for step in range(count + 1)]


def _passes(workspace: Workspace, attacks: int) -> int:
    size = setup.SIZES[workspace.scale]
    return size.images * attacks * (2 * size.attacks.pgd_steps + 100)


def _label(workspace: Workspace) -> str:
    attacked = min(len(workspace.test), setup.SIZES[workspace.scale].images)
    return setup.label(workspace, _specs(workspace)[0], attacked, fewer_models=True)


def figure1(workspace: Workspace) -> Outputs:
    size, radii = setup.SIZES[workspace.scale], _radii(workspace)
    ways: dict[str, dict[str, Any]] = {
        CURVE_ATTACK: {"protocol": replace(size.attacks, attacks=(CURVE_ATTACK,))},
        "our audit": {"effort": size.effort},
    }
    figure, panels = plots.canvas(len(ways), note=workspace.note)
    rows = []
    for axes, (way, options) in zip(panels, ways.items(), strict=True):
        curves = {
            spec.name: workspace.audit(spec, f"curve, {way}", radii, "linf", n=size.images, **options).curve
            for spec in _specs(workspace)
        }
        plots.draw_curves(axes, curves, "Linf eps, in pixel units")
        axes.set_title(way)
        rows += [(name, way, *(points(point.robust_accuracy) for point in curve)) for name, curve in curves.items()]
    caption = f"Accuracy at each eps. In the paper, every model is near 0 at 0.08 on CIFAR-10. {_label(workspace)}"
    return Outputs(
        {"": Table(("model", "attack", *(f"{eps:g}" for eps in radii)), sorted(rows), caption)}, {"": figure}
    )


def _histograms(workspace: Workspace, model: nn.Module) -> dict[str, list[int]]:
    """The wrong bits of each successful attack. `es` keeps the last success, so no row stops early."""
    assert isinstance(model, ECOC)
    size = setup.SIZES[workspace.scale]
    pixels, labels = workspace.attacked(size.images)
    engine = Engine(Linf(setup.eps(workspace)), stream(SEED), diversity.BATCH_SIZE)
    model.requires_grad_(False)

    def right(images: torch.Tensor) -> torch.Tensor:
        return torch.cat([model(batch) for batch in images.split(engine.batch_size)]).argmax(1) == labels

    histograms, correct = {}, right(pixels)
    for name in HISTOGRAM_ATTACKS:
        attack = preset(name, size.attacks.pgd_steps, stop_at_success=False)
        point = pixels.clone()
        point[correct] = engine.run(attack, own_surface(model), Rows(pixels[correct], labels[correct])).point
        wrong = diversity.wrong_bits(model.bits, point, model.code[labels])
        histograms[name] = diversity.hamming_histogram(wrong[correct & ~right(point)])
    return histograms


def figure2(workspace: Workspace) -> Outputs:
    size, panels, rows, counts = setup.SIZES[workspace.scale], {}, [], []
    for spec in _specs(workspace):
        ours = workspace.audit(spec, "linf", setup.eps(workspace), "linf", n=size.images, effort=size.effort).details[
            "ecoc"
        ]
        attacks = HISTOGRAM_ATTACKS, size, setup.eps(workspace)
        histograms = workspace.measured(spec, "hamming", partial(_histograms, workspace), attacks)
        histograms["our audit"] = ours["hamming_broken"]
        panels[spec.name] = histograms, ours["error_threshold"], ours["row_distance"]
        means = (sum(bits * n for bits, n in enumerate(h)) / sum(h) if sum(h) else None for h in histograms.values())
        cells = (*means, ours["error_correlation"], ours["gradient_agreement"])
        rows.append((spec.name, *("" if value is None else f"{value:.2f}" for value in cells)))
        counts += [(spec.name, a, str(bits), str(n)) for a, h in histograms.items() for bits, n in enumerate(h)]

    figures = {}
    in_figure2 = [name for name in panels if setup.MODELS[name].settings["heads"] != 2]
    for key, names in {"": in_figure2, "figure3": list(panels)}.items():
        figures[key], drawn = plots.canvas(len(names), 3 if key else 2, note=workspace.note)
        for axes, name in zip(drawn, names, strict=True):
            draw_hamming(axes, *panels[name])
            axes.set_title(name)
    caption = (
        "The mean number of wrong bits in a counterexample, and how far two bits agree on clean images. Our audit "
        "stops at its first success. In the paper, shared trunks peak at the row distance, and independent members "
        f"below it. {_label(workspace)}"
    )
    summary = Table(("model", *HISTOGRAM_ATTACKS, "our audit", "error correlation", "gradient cosine"), rows, caption)
    return Outputs(
        {"": summary, "counts": Table(("model", "attack", "wrong bits", "images"), counts, _label(workspace))}, figures
    )


EXPERIMENTS = {
    "ecoc-figure1": Experiment(
        "Accuracy against eps.", DATA, _specs, lambda workspace: _passes(workspace, len(_radii(workspace))), figure1
    ),
    "ecoc-figure2": Experiment(
        "Wrong bits under attack, with Figure 3.",
        DATA,
        _specs,
        lambda workspace: _passes(workspace, len(HISTOGRAM_ATTACKS)),
        figure2,
    ),
}
