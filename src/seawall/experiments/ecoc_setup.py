"""The ECOC paper's models and attacks, at each scale."""

import re
from dataclasses import dataclass
from typing import Any

from seawall.attacks.nearest_error import CarliniWagner
from seawall.auditing.protocols.ecoc_paper import EcocPaper
from seawall.experiments.lab import RATES, Lab, Trainee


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


def eps(lab: Lab) -> float:
    return 0.031 if lab.colour else 0.06


def _scaled(lab: Lab, trainee: Trainee) -> Trainee:
    if lab.scale == "paper":
        return Trainee(trainee.name, trainee.recipe, trainee.settings, paper=True)
    return trainee.having(**SIZES[lab.scale].training, flip=lab.colour, noise=0)


def model(lab: Lab, name: str) -> Trainee:
    """SIMPLE, ENSEMBLE6, ECOC(16,4) and so on."""
    numbers = [int(number) for number in re.findall(r"\d+", name)]
    if name.startswith("ECOC"):
        return _scaled(lab, Trainee(name, "ecoc", {"bits": numbers[0], "heads": numbers[1], "code": "random"}))
    return _scaled(lab, Trainee(name, "ensemble", {"members": numbers[0]}) if numbers else Trainee(name, "simple"))


def adversarial_model(lab: Lab, name: str) -> Trainee:
    """IndAdvT 2, RegAdvT 10 and so on, with the paper's training attack at every scale."""
    method, steps = name.split()
    attack = {"attack_steps": int(steps), "step_size": 1 / 3, "linear_attack": False, "eps_warmup": 0}
    trainee = Trainee(name, f"ecoc-{method.lower()}", {"eps": eps(lab), "bits": 16, "code": "random", **attack})
    return _scaled(lab, trainee).having(**SIZES[lab.scale].adversarial)


def baseline(lab: Lab, rival: Trainee) -> Trainee:
    """A PGD-trained CNN that gets as long to train as its rival took."""
    settings = {"network": "cnn", "width": 0.1 if lab.scale == "smoke" else 0.5, "eps": eps(lab), "flip": lab.colour}
    trainee = Trainee(f"{BASELINE}, time of {rival.name}", "pgd-at", settings | RATES | {"checks": 2})
    return lab.given_time(trainee, lab.seconds(rival))


def label(lab: Lab, example: Trainee, attacked: int, fewer_models: bool) -> str:
    """What the figures were measured on, and what this scale reduces."""
    words = f"{lab.data_name}, {attacked:,} attacked test images, Linf {eps(lab):g} in pixel units."
    if lab.scale == "paper":
        return f"The paper's settings. {words}"
    recipe, attacks = lab.plan(example).recipe, SIZES[lab.scale].attacks
    return (
        f"Reduced scale ({lab.scale}). {words} Reduced: {'fewer models; ' * fewer_models}{recipe.architecture.network} "
        f"networks of width {recipe.architecture.width:g}; {recipe.schedule.epochs:g} epochs with Muon; "
        f"{attacks.pgd_steps} PGD steps; C&W with {attacks.carlini_wagner.searches} searches of "
        f"{attacks.carlini_wagner.steps} steps."
    )
