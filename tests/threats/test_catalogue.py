"""A new norm is one file."""

import sys

import pytest
import torch
from oracle import EPS

import seawall
from seawall import threats
from seawall.threats import catalogue

DOUBLED = """
from seawall.threats.linf import Linf
from seawall.threats.threat import Threat

class Doubled(Threat):
    norm, title = "doubled", "Twice Linf"

    @property
    def half(self):
        return Linf(self.eps / 2)

    def size(self, change):
        return 2 * self.half.size(change)

    def project(self, origin, point):
        return self.half.project(origin, point)

    def direction(self, gradient, point):
        return gradient.sign() / 2

    def sample(self, origin, generator=None):
        return self.half.sample(origin, generator)

    def snap(self, origin, point):
        return self.half.snap(origin, point)

    def whole_box(self, pixels):
        return Doubled(2.0)

    def minimise(self, origin, slopes):
        return self.half.minimise(origin, slopes)
"""


@pytest.fixture
def doubled(tmp_path, monkeypatch):
    (tmp_path / "doubled.py").write_text(DOUBLED)
    monkeypatch.setattr(threats, "__path__", [*threats.__path__, str(tmp_path)])
    monkeypatch.setattr(catalogue, "THREATS", catalogue.find_threats())
    yield "doubled"
    del sys.modules["seawall.threats.doubled"]


def test_a_new_norm_is_audited_stored_verified_attacked_and_trained_against(doubled, case, tmp_path):
    eps = 2 * EPS["linf"]
    result = case.audit(norm=doubled, eps=eps, out=tmp_path / "audit")
    assert torch.equal(result.robust, case.robust())
    assert result.reliable
    assert "Twice Linf" in (tmp_path / "audit/report.html").read_text()
    assert seawall.verify(seawall.load_audit(tmp_path / "audit"), case.model, (case.x, case.y)).problems == []
    attacked = seawall.attacks.pgd(case.model, case.x, case.y, eps, doubled, steps=5)
    assert float((attacked - case.x).abs().max()) == pytest.approx(EPS["linf"], abs=1e-6)
    settings = {"norm": doubled, "width": 0.1}
    model = seawall.train("pgd-at", (case.x, case.y), epochs=1, eps=eps, settings=settings, progress=False)
    assert model.about.plan.settings["norm"] == doubled


def test_autoattack_refuses_a_norm_that_it_lacks(doubled, case):
    with pytest.raises(seawall.InputError, match="no attacks in the norm Twice Linf"):
        case.audit(norm=doubled, eps=0.1, protocol="autoattack")
