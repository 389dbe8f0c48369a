"""The ECOC paper's models and attacks, at each scale."""

import re
from dataclasses import dataclass
from typing import Any

from seawall.attacks.nearest_error import CarliniWagner
from seawall.auditing.protocols.ecoc_paper import EcocPaper
from seawall.experiments.workspace import RATES, ModelSpec, Workspace


@dataclass(frozen=True)
class Size:
    images: int
    attacks: EcocPaper
    effort: str
    training: dict[str, Any]  # in place of the paper's settings
    adversarial: dict[str, Any]  # for Table 4's models, on top of `training`


OUR_OPTIMISER = {**RATES, "batch_size": 64, "momentum": 0.8, "weight_decay": 0, "checks": 1}
SIZES = {
    "paper": Size(2000, EcocPaper(), "standard", {}, {}),
    "small": Size(
        200,
        EcocPaper(20, CarliniWagner(steps=30, searches=3, lr=0.1, first_constant=0.3)),
        "standard",
        {"network": "table5", "width": 0.25, "epochs": 0.7, **OUR_OPTIMISER},
        {"network": "cnn", "epochs": 0.5},
    ),
    "smoke": Size(
        8,
        EcocPaper(2, CarliniWagner(steps=2, searches=1)),
        "quick",
        {"network": "cnn", "width": 0.1, "epochs": 0.15, **OUR_OPTIMISER},
        {},
    ),
}
BASELINE = "PGD-trained CNN"


def eps(workspace: Workspace) -> float:
    return 0.031 if workspace.colour else 0.06


def _scaled(workspace: Workspace, spec: ModelSpec) -> ModelSpec:
    if workspace.scale == "paper":
        return ModelSpec(spec.name, spec.recipe, spec.settings, paper=True)
    return spec.with_settings(**SIZES[workspace.scale].training, flip=workspace.colour, noise=0)


def model(workspace: Workspace, name: str) -> ModelSpec:
    """SIMPLE, ENSEMBLE6, ECOC(16,4) and so on."""
    numbers = [int(number) for number in re.findall(r"\d+", name)]
    if name.startswith("ECOC"):
        return _scaled(workspace, ModelSpec(name, "ecoc", {"bits": numbers[0], "heads": numbers[1], "code": "random"}))
    return _scaled(
        workspace, ModelSpec(name, "ensemble", {"members": numbers[0]}) if numbers else ModelSpec(name, "simple")
    )


def adversarial_model(workspace: Workspace, name: str) -> ModelSpec:
    """IndAdvT 2, RegAdvT 10 and so on, with the paper's training attack at every scale."""
    method, steps = name.split()
    attack = {"attack_steps": int(steps), "step_size": 1 / 3, "eps_warmup": 0}
    if method == "IndAdvT":
        attack["linear_attack"] = False
    spec = ModelSpec(name, f"ecoc-{method.lower()}", {"eps": eps(workspace), "bits": 16, "code": "random", **attack})
    return _scaled(workspace, spec).with_settings(**SIZES[workspace.scale].adversarial)


def baseline(workspace: Workspace, rival: ModelSpec) -> ModelSpec:
    """A PGD-trained CNN that gets as long to train as its rival took."""
    settings = {
        "network": "cnn",
        "width": 0.1 if workspace.scale == "smoke" else 0.5,
        "eps": eps(workspace),
        "flip": workspace.colour,
    }
    spec = ModelSpec(f"{BASELINE}, time of {rival.name}", "pgd-at", settings | RATES | {"checks": 2})
    return workspace.with_time_budget(spec, workspace.seconds(rival))


def label(workspace: Workspace, example: ModelSpec, attacked: int, fewer_models: bool) -> str:
    """What the figures were measured on, and what this scale reduces."""
    words = f"{workspace.data_name}, {attacked:,} attacked test images, Linf {eps(workspace):g} in pixel units."
    if workspace.scale == "paper":
        return f"The paper's settings. {words}"
    recipe, attacks = workspace.config(example).recipe, SIZES[workspace.scale].attacks
    fewer = "fewer models; " if fewer_models else ""
    return (
        f"Reduced scale ({workspace.scale}). {words} Reduced: {fewer}{recipe.network} "
        f"networks of width {recipe.width:g}; {recipe.schedule.epochs:g} epochs with Muon; "
        f"{attacks.pgd_steps} PGD steps; C&W with {attacks.carlini_wagner.searches} searches of "
        f"{attacks.carlini_wagner.steps} steps."
    )
