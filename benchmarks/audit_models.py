"""The models of the audit benchmark. It trains them itself, briefly: they are opponents, not results."""

import argparse
import importlib
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch
from audit_held_out import HELD_OUT
from safetensors.torch import load_file, save_file
from torch import nn

import seawall
from seawall.data.images import ImageSet, from_arrays
from seawall.data.sources import load_test, load_training


@dataclass(frozen=True)
class Case:
    name: str
    model: nn.Module
    x: torch.Tensor
    y: torch.Tensor
    norm: str
    eps: float

    @property
    def key(self) -> str:
        return f"{self.name}, {self.norm} {self.eps:.3g}, {len(self.y)} images"


@dataclass(frozen=True)
class Opponent:
    recipe: str
    data: str
    images: int
    threats: dict[str, float]
    settings: dict = field(default_factory=dict)


def _cifar(**settings):
    return {"flip": True, "shift": 2, "epochs": 3, **settings}


# The search was tuned on these models' validation images.
TUNING = {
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
    "Table 5, PGD": Opponent(
        *("pgd-at", "fashion-mnist", 60, {"linf": 0.06}),
        {"network": "table5", "width": 0.25, "epochs": 0.7, "batch_size": 64},
    ),
    "TRADES CNN": Opponent("trades", "mnist", 100, {"linf": 0.3, "l2": 2.0}, {"width": 0.5, "eps": 0.3, "epochs": 1.5}),
    "ResNet": Opponent(
        "pgd-at",
        "cifar10",
        150,
        {"linf": 8 / 255, "l2": 0.5},
        _cifar(width=0.25, eps="8/255", attack_steps=2, step_size=0.9),
    ),
    "100 classes": Opponent(
        *("pgd-at", "cifar100", 200, {"linf": 4 / 255, "l2": 0.5}),
        _cifar(network="cnn", width=0.5, eps="4/255", attack_steps=1, step_size=1.25),
    ),
}


def model_options(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--work", type=Path, default=Path("runs/audit-benchmark"), help="where the models are kept")
    parser.add_argument("--data", type=Path, help="a folder of NAME.npz files to use in place of downloads")
    parser.add_argument("--cases", type=Path, help="a folder whose cases.py has cases(), yielding objects like Case")
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    return parser


def case_groups(options: argparse.Namespace) -> dict[str, list[Case]]:
    """Every case of the benchmark, on test images."""
    groups = {
        "tuning models": tuning_cases(options),
        "held-out models": [case for name in HELD_OUT if options.only in name for case in _held_out(name, options)],
        "your models": outside_cases(options),
    }
    return {title: cases for title, cases in groups.items() if cases}


def tuning_cases(options: argparse.Namespace, validation_images: int = 0) -> list[Case]:
    cases = []
    for name, opponent in TUNING.items():
        if options.only in name:
            data, folder = _source(opponent.data, options), _place(name, options)
            if not folder.exists():
                seawall.train(opponent.recipe, data, folder, settings={"checks": 1, **opponent.settings})
            model = seawall.load(folder)
            images = load_training(data)[1] if validation_images else load_test(data)
            x, y = images.sample(validation_images or opponent.images, seed=0).batch()
            cases += [Case(f"{name}, {opponent.data}", model, x, y, *threat) for threat in opponent.threats.items()]
    return cases


def outside_cases(options: argparse.Namespace) -> list[Case]:
    if not options.cases:
        return []
    sys.path.insert(0, str(options.cases))
    given = [case for case in importlib.import_module("cases").cases() if options.only in case.name]
    return [Case(case.name, case.model, case.x, case.y, case.norm, case.eps) for case in given]


def _held_out(name: str, options: argparse.Namespace) -> list[Case]:
    opponent, weights = HELD_OUT[name], _place(name, options).with_suffix(".safetensors")
    training, test = _splits(opponent.data, options)
    if not weights.exists():
        weights.parent.mkdir(parents=True, exist_ok=True)
        save_file(opponent.trained(*training.batch()).state_dict(), weights)
    model = opponent.build().eval()
    model.load_state_dict(load_file(weights))
    x, y = test.sample(opponent.images, seed=0).batch()
    return [Case(f"{name}, {opponent.data}", model, x, y, *threat) for threat in opponent.threats.items()]


def _splits(data: str, options: argparse.Namespace) -> tuple[ImageSet, ImageSet]:
    if data == "digits":
        digits = importlib.import_module("sklearn.datasets").load_digits()
        return from_arrays(digits.images[:, None].astype("float32") / 16, digits.target).split(0.2)
    source = _source(data, options)
    return load_training(source)[0], load_test(source)


def _source(data: str, options: argparse.Namespace) -> Path | str:
    local = options.data and options.data / f"{data}.npz"
    return local if local and local.exists() else data


def _place(name: str, options: argparse.Namespace) -> Path:
    return options.work / "".join(filter(str.isalnum, name))
