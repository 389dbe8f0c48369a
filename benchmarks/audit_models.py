"""The models of the audit benchmark. It trains them itself, briefly: they are opponents, not results."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

import seawall
from seawall.data.sources import load_test


@dataclass(frozen=True)
class Case:
    name: str
    model: nn.Module
    x: torch.Tensor
    y: torch.Tensor
    norm: str
    eps: float


@dataclass(frozen=True)
class Opponent:
    recipe: str
    data: str
    images: int
    threats: dict[str, float]
    settings: dict = field(default_factory=dict)


def _cifar(**settings):
    return {"flip": True, "shift": 2, "epochs": 3, **settings}


# Those marked * were never used to tune the audit.
OPPONENTS = {
    "plain CNN": Opponent(
        "simple", "fashion-mnist", 200, {"linf": 0.03, "l2": 0.5}, {"network": "cnn", "width": 0.5, "epochs": 2}
    ),
    "PGD CNN": Opponent(
        "pgd-at", "fashion-mnist", 150, {"linf": 0.1, "l2": 1.5}, {"width": 0.5, "eps": 0.1, "epochs": 2}
    ),
    "ECOC(8,2)": Opponent(
        *("ecoc", "fashion-mnist", 100, {"linf": 0.06, "l2": 1.0}),
        {"network": "cnn", "width": 0.25, "bits": 8, "heads": 2, "epochs": 1},
    ),
    "Table 5, PGD*": Opponent(
        *("pgd-at", "fashion-mnist", 60, {"linf": 0.06}),
        {"network": "table5", "width": 0.25, "epochs": 0.7, "batch_size": 64},
    ),
    "TRADES CNN": Opponent("trades", "mnist", 100, {"linf": 0.3, "l2": 2.0}, {"width": 0.5, "eps": 0.3, "epochs": 1.5}),
    "ResNet*": Opponent(
        "pgd-at",
        "cifar10",
        150,
        {"linf": 8 / 255, "l2": 0.5},
        _cifar(width=0.25, eps="8/255", attack_steps=2, step_size=0.9),
    ),
    "100 classes*": Opponent(
        *("pgd-at", "cifar100", 200, {"linf": 4 / 255, "l2": 0.5}),
        _cifar(network="cnn", width=0.5, eps="4/255", attack_steps=1, step_size=1.25),
    ),
}


def trained_cases(name: str, work: Path, data_folder: Path | None):
    opponent = OPPONENTS[name]
    local = data_folder and data_folder / f"{opponent.data}.npz"
    data = local if local and local.exists() else opponent.data
    folder = work / "".join(filter(str.isalnum, name))
    model = seawall.train(opponent.recipe, data, folder, settings={"checks": 1, **opponent.settings}, progress=False)
    x, y = load_test(data).sample(opponent.images, seed=0).batch()
    return [Case(f"{name}, {opponent.data}", model, x, y, norm, eps) for norm, eps in opponent.threats.items()]
