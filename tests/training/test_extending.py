"""Networks, objectives, recipes and whole defences from a package outside the source tree."""

import importlib
import json
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch import nn
from training_helpers import assert_same_weights, interrupted

import seawall
from seawall import defences, pieces
from seawall.defences.catalogue import find_section

LAYERS = """
from torch import nn

SLOPE = 0.1

def perceptron(shape, outputs, width=1.0):
    hidden = round(16 * width)
    return nn.Sequential(nn.Flatten(), nn.Linear(81, hidden), nn.LeakyReLU(SLOPE), nn.Linear(hidden, outputs))

def pretrained():
    model = perceptron((1, 9, 9), 3)
    for weight in model.parameters():
        nn.init.constant_(weight, 0.01)
    return model
"""
RECIPES = """
from __future__ import annotations
from dataclasses import dataclass, replace
from torch import nn
from seawall import pieces
from .layers import perceptron

@dataclass(frozen=True)
class Smoothed(pieces.Objective):
    adversary: pieces.Adversary
    smoothing: float = 0.1

    def losses(self, learner, batch):
        scores = learner(self.adversary.perturb(learner, batch))
        yield 1.0 * nn.functional.cross_entropy(scores, batch.labels, label_smoothing=self.smoothing)

@dataclass(frozen=True)
class Clipped(pieces.Architecture):
    ceiling: float = 0.9

    def build(self, networks):
        return nn.Sequential(nn.Hardtanh(0.0, self.ceiling), *networks.make())

def smoothed(task):
    '''Label smoothing.'''
    base = pieces.recipe("pgd-at", task)
    return replace(base, width=0.2, objective=Smoothed(base.objective.adversary))

def clipped(task):
    return replace(smoothed(task), network=perceptron, width=1, architecture=Clipped())
"""


class Package:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        for name, source in {"__init__": "", "layers": LAYERS, "recipes": RECIPES}.items():
            (folder / f"{name}.py").write_text(source)

    def forget(self):
        for name in [name for name in sys.modules if name.startswith(("acme", "seawall.defences.acme"))]:
            del sys.modules[name]

    def edit(self, old, new):
        for path in self.folder.glob("*.py"):
            path.write_text(path.read_text().replace(old, new))
        self.forget()


@pytest.fixture
def acme(tmp_path, monkeypatch):
    package = Package(tmp_path / "acme")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.chdir(tmp_path)
    yield package
    package.forget()


def train(recipe, data, out="run", **options):
    return seawall.train(recipe, data, out, **{"epochs": 2, "eps": 0.05, "progress": False} | options)


def test_an_objective_is_used_with_its_settings_and_its_run_opens_without_it(acme, bars):
    recipe = importlib.import_module("acme.recipes").smoothed
    sharp, soft = (train(recipe, bars, f"run{value}", settings={"smoothing": value}) for value in (0, 0.9))
    assert sharp(bars[0]).softmax(1).amax(1).mean() > 0.8 > 0.5 > soft(bars[0]).softmax(1).amax(1).mean()
    assert "robust_accuracy" in soft.about.metrics[-1]
    acme.forget()
    assert_same_weights(seawall.load("run0.9"), soft)
    assert "acme" not in sys.modules


def test_a_network_serves_as_the_members_of_an_ensemble(acme, bars):
    network = importlib.import_module("acme.layers").perceptron
    model = train("ecoc-indadvt", bars, settings={"network": network, "bits": 3, "width": 2})
    assert [len(member.network[1][1].weight) for member in model.members] == [32, 32, 32]
    assert (model(bars[0]).argmax(1) == bars[1]).all()
    assert torch.equal(seawall.load("run", network=network)(bars[0]), model(bars[0]))


@pytest.mark.parametrize(
    ("training", "opening"),
    [
        (("acme.recipes:clipped", "--set", "ceiling=0.7"), ("--recipe", "acme.recipes:clipped")),
        (("trades", "--set", "network=acme/layers.py:perceptron"), ("--network", "acme/layers.py:perceptron")),
    ],
)
def test_the_command_line_trains_with_a_users_code_and_never_imports_it_unasked(acme, bars, cli, training, opening):
    np.savez("bars.npz", x=bars[0], y=bars[1])
    assert cli("train", *training, "--data", "bars.npz", "--eps", 0.05, "--epochs", 2, "--out", "run")[0] == 0
    acme.edit("SLOPE = 0.1", "SLOPE = 0.1; open('imported', 'w').close()")
    line = "audit", "run", "--data", "bars.npz", "--eps", 0.05, "--n", 10, "--effort", "quick", "--out", "audit"
    status, _, error = cli(*line)
    assert (status, "your own code" in error, opening[0] in error) == (2, True, True)
    assert not (acme.folder.parent / "imported").exists()
    status, printed, error = cli(*line, *opening, "--json")
    assert (status, json.loads(printed)["clean_accuracy"], "has changed" in error) == (0, 1, False)


def test_loading_gives_an_architecture_its_stored_settings(acme, bars):
    model = train("acme.recipes:clipped", bars, settings={"ceiling": 0.5})
    loaded = seawall.load("run", recipe="acme.recipes:clipped")
    assert loaded[0].max_val == 0.5
    assert torch.equal(loaded(bars[0]), model(bars[0]))


@pytest.mark.parametrize("source", ["acme/layers.py:perceptron", "acme.layers:perceptron"])
@pytest.mark.parametrize("key", ["network", "architecture", "name"])
def test_an_edited_record_cannot_make_seawall_import_anything(acme, bars, key, source, tmp_path):
    train("pgd-at", bars, epochs=0.1, settings={"width": 0.1})
    acme.edit("SLOPE = 0.1", "raise SystemExit")
    record = json.loads((tmp_path / "run/run.json").read_text())
    (record["plan"]["settings"] if key == "network" else record["plan"])[key] = source
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    if key == "name":
        assert seawall.load("run").about.plan.name == source
    else:
        with pytest.raises(seawall.InputError, match=f"Unknown {key}"):
            seawall.load("run")


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize(
    ("old", "new", "part"),
    [("yield 1.0", "yield 2.0", "recipe"), ("(0.0,", "(0.1,", "architecture"), ("E = 0.1", "E = 0.2", "network")],
)
def test_changed_code_never_gets_a_stale_run(acme, bars, finished, old, new, part):
    unbroken = train("acme.recipes:clipped", bars, "run" if finished else None)
    if not finished:
        with interrupted():
            train("acme.recipes:clipped", bars)
    acme.edit(old, new)
    with pytest.raises(seawall.InputError, match=f"differs in: the code of the {part}\\)"):
        train("acme.recipes:clipped", bars)
    acme.edit(new, old)
    acme.edit("from torch", "# A comment.\nfrom torch")
    assert_same_weights(train("acme.recipes:clipped", bars), unbroken)


def test_a_backbone_with_the_same_weights_and_other_code_is_another_run(acme, bars, capsys):
    options = {"backbone": "acme/layers.py:pretrained", "eps": None}
    assert_same_weights(train("simple", bars, **options), train("simple", bars, **options))
    seawall.load("run", backbone=options["backbone"])
    assert "has changed" not in capsys.readouterr().err
    acme.edit("E = 0.1", "E = 0.2")
    with pytest.raises(seawall.InputError, match="the code of the backbone"):
        train("simple", bars, **options)
    seawall.load("run", backbone=options["backbone"])
    assert "the code of the backbone, or the version of Python, has changed" in capsys.readouterr().err


def test_a_run_with_a_users_architecture_serves_as_a_backbone(acme, bars):
    first = train("acme.recipes:clipped", bars, "first")
    model = train("sodef", bars, backbone=first, eps=None)
    with pytest.raises(seawall.InputError, match="--backbone"):
        seawall.load("run")
    assert torch.equal(seawall.load("run", backbone=first)(bars[0]), model(bars[0]))


@dataclass(frozen=True)
class Distilling(pieces.Objective):
    teacher: nn.Module

    def losses(self, learner, batch):
        yield (learner(batch.pixels) - self.teacher(batch.pixels).detach()).square().mean()


def test_another_teacher_is_another_run(acme, bars):
    teacher = nn.Sequential(nn.Flatten(), nn.Linear(81, 3))
    options = {"recipe": with_objective(Distilling(teacher)), "data": bars, "epochs": 0.1, "eps": None}
    assert_same_weights(train(**options), train(**options))
    nn.init.zeros_(teacher[1].weight)
    with pytest.raises(seawall.InputError, match="the code of the recipe"):
        train(**options)


class Returning(pieces.Objective):
    def losses(self, learner, batch):
        return learner(batch.pixels).sum()


class Unstored(Returning):
    def __init__(self):
        self.weight = 2


def with_objective(objective):
    return lambda task: replace(pieces.recipe("simple", task), width=0.1, objective=objective)


@pytest.mark.parametrize(
    ("recipe", "network", "message"),
    [
        ("simple", lambda shape, outputs: nn.Flatten(), r"must give \(2, 3\) scores"),
        ("simple", lambda shape, outputs: nn.Linear(5, outputs), "failed with RuntimeError"),
        ("simple", lambda: nn.Flatten(), "failed with TypeError"),
        ("simple", nn.Flatten(), "Give a module as backbone"),
        ("simple", "acme.layers:perceptor", "Did you mean 'perceptron'"),
        ("acme/missing.py:recipe", None, "does not exist"),
        (lambda task: None, None, "must return a pieces.Recipe"),
        (with_objective(Returning), None, "must be an instance of pieces.Objective"),
        (with_objective(Returning()), None, "must yield"),
        (with_objective(Unstored()), None, "Make Unstored a dataclass"),
    ],
)
def test_a_mistake_in_a_users_code_is_named(acme, bars, recipe, network, message):
    with pytest.raises(seawall.InputError, match=message):
        seawall.train(recipe, bars, settings={"network": network} if network is not None else {})


def test_a_new_defence_is_one_folder(acme, bars, cli, tmp_path, monkeypatch):
    acme.edit("    ceiling: float = 0.9", "    ceiling: float = 0.9\n    kind = 'clipped'")
    acme.edit("network=perceptron", "network='perceptron'")
    with (acme.folder / "recipes.py").open("a") as file:
        file.write("from seawall.training.registry import Defence\n")
        file.write("DEFENCE = Defence([smoothed, clipped], [Clipped], {'perceptron': perceptron})\n")
    (acme.folder / "report.py").write_text("SECTION = 'its section'")
    monkeypatch.setattr(defences, "__path__", [*defences.__path__, str(tmp_path)])
    assert "Label smoothing." in cli("recipes")[1]
    assert find_section("acme") == "its section"
    model = train("clipped", bars, settings={"ceiling": 0.6})
    assert torch.equal(seawall.load("run")(bars[0]), model(bars[0]))
