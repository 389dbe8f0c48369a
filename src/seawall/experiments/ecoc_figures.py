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
from seawall.experiments.lab import SEED, Lab, Trainee
from seawall.models.surfaces import own_surface
from seawall.report import plots
from seawall.report.tables import Table
from seawall.runtime.seeds import stream
from seawall.threats.linf import Linf

REDUCED = {"small": ("ECOC(16,4)", "ECOC(16,2)", "ECOC(16,1)"), "smoke": ("ECOC(16,4)", "ECOC(16,1)")}
DATA = {"small": "fashion-mnist", "paper": "cifar10"}
CURVE_ATTACK = "PGD-cw-es"
HISTOGRAM_ATTACKS = "FGSM", "PGD-es", "PGD-cw-es"


def _trainees(lab: Lab) -> list[Trainee]:
    names = REDUCED.get(lab.scale) or [name for name in TABLE_2 if name.startswith("ECOC")]
    return [setup.model(lab, name) for name in names]


def _radii(lab: Lab) -> list[float]:
    """The paper goes to 0.08 on CIFAR-10. Grey images hold out for longer."""
    count = {"paper": 8, "small": 4, "smoke": 2}[lab.scale]
    return [round((0.08 if lab.colour else 0.24) * step / count, 3) for step in range(count + 1)]


def _passes(lab: Lab, attacks: int) -> int:
    size = setup.SIZES[lab.scale]
    return size.images * attacks * (2 * size.attacks.pgd_steps + 100)


def _label(lab: Lab) -> str:
    attacked = min(len(lab.test), setup.SIZES[lab.scale].images)
    return setup.label(lab, _trainees(lab)[0], attacked, fewer_models=True)


def figure1(lab: Lab) -> Outputs:
    size, radii = setup.SIZES[lab.scale], _radii(lab)
    ways: dict[str, dict[str, Any]] = {
        CURVE_ATTACK: {"protocol": replace(size.attacks, attacks=(CURVE_ATTACK,))},
        "our audit": {"effort": size.effort},
    }
    figure, panels = plots.canvas(len(ways), note=lab.note)
    rows = []
    for axes, (way, options) in zip(panels, ways.items(), strict=True):
        curves = {
            trainee.name: lab.audit(trainee, f"curve, {way}", radii, "linf", n=size.images, **options).curve
            for trainee in _trainees(lab)
        }
        plots.draw_curves(axes, curves, "Linf eps, in pixel units")
        axes.set_title(way)
        rows += [(name, way, *(points(point.robust_accuracy) for point in curve)) for name, curve in curves.items()]
    caption = f"Accuracy at each eps. In the paper, every model is near 0 at 0.08 on CIFAR-10. {_label(lab)}"
    return Outputs(
        {"": Table(("model", "attack", *(f"{eps:g}" for eps in radii)), sorted(rows), caption)}, {"": figure}
    )


def _histograms(lab: Lab, model: nn.Module) -> dict[str, list[int]]:
    """The wrong bits of each successful attack. `es` keeps the last success, so no row stops early."""
    assert isinstance(model, ECOC)
    size = setup.SIZES[lab.scale]
    pixels, labels = lab.attacked(size.images)
    engine = Engine(Linf(setup.eps(lab)), stream(SEED), diversity.BATCH_SIZE)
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


def figure2(lab: Lab) -> Outputs:
    size, panels, rows, counts = setup.SIZES[lab.scale], {}, [], []
    for trainee in _trainees(lab):
        ours = lab.audit(trainee, "linf", setup.eps(lab), "linf", n=size.images, effort=size.effort).details["ecoc"]
        histograms = lab.remember(trainee, "hamming", partial(_histograms, lab)) | {"our audit": ours["hamming_broken"]}
        panels[trainee.name] = histograms, ours["error_threshold"], ours["row_distance"]
        means = (sum(bits * n for bits, n in enumerate(h)) / sum(h) if sum(h) else None for h in histograms.values())
        cells = (*means, ours["error_correlation"], ours["gradient_agreement"])
        rows.append((trainee.name, *("" if value is None else f"{value:.2f}" for value in cells)))
        counts += [(trainee.name, a, str(bits), str(n)) for a, h in histograms.items() for bits, n in enumerate(h)]

    figures = {}
    for key, names in {"": [name for name in panels if not name.endswith(",2)")], "figure3": list(panels)}.items():
        figures[key], drawn = plots.canvas(len(names), 3 if key else 2, note=lab.note)
        for axes, name in zip(drawn, names, strict=True):
            draw_hamming(axes, *panels[name])
            axes.set_title(name)
    caption = (
        "The mean number of wrong bits in a counterexample, and how far two bits agree on clean images. Our audit "
        "stops at its first success. In the paper, shared trunks peak at the row distance, and independent members "
        f"below it. {_label(lab)}"
    )
    summary = Table(("model", *HISTOGRAM_ATTACKS, "our audit", "error correlation", "gradient cosine"), rows, caption)
    return Outputs(
        {"": summary, "counts": Table(("model", "attack", "wrong bits", "images"), counts, _label(lab))}, figures
    )


EXPERIMENTS = {
    "ecoc-figure1": Experiment(
        "Accuracy against eps.", DATA, _trainees, lambda lab: _passes(lab, len(_radii(lab))), figure1
    ),
    "ecoc-figure2": Experiment(
        "Wrong bits under attack, with Figure 3.",
        DATA,
        _trainees,
        lambda lab: _passes(lab, len(HISTOGRAM_ATTACKS)),
        figure2,
    ),
}
