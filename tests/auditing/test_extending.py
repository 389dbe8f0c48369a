"""Attacks, attack losses and guides from a package outside the source tree."""

import importlib
import json
import sys

import pytest
import torch
from oracle import assert_valid, linear_case, opaque

PLUGINS = """
import foolbox
import torch
from torch import nn

import seawall

def foolbox_pgd(model, images, labels, eps):
    wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device=images.device)
    return foolbox.attacks.LinfPGD(rel_stepsize=0.5, steps=10)(wrapped, images, labels, epsilons=eps)[1]

def lead_of_the_rival(scores, labels, targets):
    return scores.gather(1, 1 - labels[:, None])[:, 0] - scores.gather(1, labels[:, None])[:, 0]

def own_loss(model, images, labels, eps):
    return seawall.attacks.pgd(model, images, labels, eps, steps=10, loss=lead_of_the_rival)

def no_attack(context, effort):
    pass

no_attack.name = "none"

class Offering(nn.Module):
    def __init__(self, deployed, guide):
        super().__init__()
        self.deployed, self.guide = deployed, guide

    def forward(self, pixels):
        return torch.from_numpy(self.deployed(pixels))

    def surfaces(self):
        return {"my guide": lambda pixels, labels: (self.guide(pixels), self(pixels))}
"""


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    (tmp_path / "their_attacks").mkdir()
    (tmp_path / "their_attacks/__init__.py").write_text(PLUGINS)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("their_attacks")
    del sys.modules["their_attacks"]


@pytest.fixture
def pair():
    """Two classes, on which any sound gradient attack is exact."""
    return linear_case(2)


@pytest.mark.parametrize("name", ["foolbox_pgd", "own_loss"])
def test_an_attack_alone_reaches_the_truth(plugins, pair, name):
    result = pair.audit(attacks=[getattr(plugins, name)], protocol=plugins.no_attack)
    assert torch.equal(result.robust, pair.robust())
    assert [stage.broke for stage in result.stages if name in stage.name] == [
        (pair.robust(eps=0) & ~pair.robust()).sum()
    ]
    assert_valid(result, pair.model, pair.x, pair.y)


def test_an_offered_guide_leads_the_search_and_clears_the_doubt(plugins, case):
    result = case.audit(plugins.Offering(opaque(case, one_hot=True), case.model), effort="quick")
    assert torch.equal(result.robust, case.robust())
    assert result.reliable
    assert any("my guide" in finding for finding in result.findings)


def test_the_command_line_takes_an_attack_by_either_name(plugins, cli, cnn_run, tmp_path):
    def audit(*names):
        options = "--data", "sample", "--eps", 0.02, "--n", 10, "--effort", "quick", "--json"
        return cli("audit", cnn_run, *options, *(f"--attack={name}" for name in names), "--out", tmp_path / "audit")

    status, _, error = audit("pgd")
    assert (status, "file.py:function" in error) == (2, True)
    stages = json.loads(audit("their_attacks:foolbox_pgd", f"{plugins.__file__}:foolbox_pgd")[1])["stages"]
    assert [stage["name"] for stage in stages[-2:]] == ["your attack 1: foolbox_pgd", "your attack 2: foolbox_pgd"]
