"""A user's own attack is judged like any other."""

import errno

import pytest
import torch
from oracle import EPS, Case, assert_valid

import seawall
from seawall.auditing import journal
from seawall.auditing.checkpoints import BlockCheckpoints

EPSILON = EPS["linf"]


@pytest.fixture
def needle(case):
    """The oracle, but for a spot that no gradient leads to: its first row, raised by half of eps."""
    case.x[:, 0, 0] = 0.5

    def model(x):
        hit = ((x[:, 0, 0] - 0.5 - EPSILON / 2).abs() < 1e-5).all(1, keepdim=True)
        return torch.where(hit, -case.model(x), case.model(x))

    return Case(model, case.x, case.y), case.robust()


def insider(model, images, labels, eps):
    assert model(images.requires_grad_()).requires_grad
    images = images.detach()
    images[:, 0, 0] += eps / 2
    return images


def test_its_breaks_count_and_its_stage_shows_them_with_their_cost(needle, tmp_path):
    case, stood = needle
    result = case.audit(attacks=[insider], out=tmp_path / "audit")
    assert_valid(result, case.model, case.x, case.y)
    stage = result.stages[-1]
    assert (result.robust_accuracy, stage.name, stage.broke) == (0, "your attack 1: insider", stood.sum())
    assert stage.passes >= 2 * stood.sum()
    assert stage.name in (tmp_path / "audit/report.html").read_text()


@pytest.mark.parametrize(
    ("attack", "finding"),
    [
        (lambda model, x, y, eps: 1 - x, "outside the threat"),
        (lambda model, x, y, eps: x.mul_(torch.nan), "outside the threat"),
        (lambda model, x, y, eps: x[:1], "it returned"),
        (lambda model, x, y, eps: 1 / 0, "ZeroDivisionError"),
        (lambda model, x, y, eps: torch.load("no such perturbation.pt"), "FileNotFoundError"),
    ],
)
def test_a_faulty_attack_changes_nothing_and_is_a_finding(case, attack, finding):
    result = case.audit(attacks=attack, effort="quick")
    assert torch.equal(result.robust, case.robust())
    assert torch.equal(result.original, case.x)
    assert any(finding in words for words in result.findings)


def test_an_attack_that_is_no_function_is_refused(case):
    with pytest.raises(seawall.InputError, match="attacks takes a list of functions"):
        case.audit(attacks=["pgd"])


def test_a_full_disk_is_never_blamed_on_the_attack(case, tmp_path, monkeypatch):
    def save(self, steps):
        if steps[-1].name.startswith("your attack"):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(journal, "SAVE_SECONDS", 0)
    monkeypatch.setattr(BlockCheckpoints, "save", save)
    with pytest.raises(OSError, match="No space left"):
        case.audit(attacks=[lambda model, x, y, eps: x], effort="quick", out=tmp_path / "audit")
