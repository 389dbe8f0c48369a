"""`reliable` is earned. Each check has a model here on which it is the one that objects."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from audit_helpers import with_noise
from oracle import Case, Wrapped, linear_case, status

from seawall.auditing import checks
from seawall.auditing.protocols.autoattack import AutoAttack
from seawall.auditing.protocols.default import Seawall
from seawall.auditing.protocols.ecoc_paper import EcocPaper

SHORT_AUTOATTACK = AutoAttack(iterations=3, queries=3)


def failed(result):
    return [check.name for check in result.checks if check.status == "failed"]


def test_an_honest_model_passes_every_check_with_evidence(case):
    result = case.audit()
    assert [(check.name, check.status) for check in result.checks] == [(name, "passed") for name in checks.ALL]
    assert all(check.evidence for check in result.checks)
    assert result.reliable


def test_where_no_image_stands_the_counterexamples_are_enough(case):
    result = case.audit(eps=0.5)
    assert (result.robust_accuracy, result.reliable) == (0, True)
    assert status(result, checks.GRADIENTS) == "not applicable"


@dataclass(frozen=True)
class Idle:
    name = "idle"

    def __call__(self, context, effort):
        pass


@pytest.mark.parametrize("protocol", [Idle(), EcocPaper(attacks=())])
def test_a_protocol_that_runs_no_attack_is_not_reliable(case, protocol):
    result = case.audit(protocol=protocol)
    assert status(result, checks.ATTACKED) == "failed"
    assert status(result, checks.LARGE_BUDGET) == "not run"
    assert not result.reliable


def test_a_check_that_did_not_run_is_a_doubt(case):
    def unchecked(context, effort):
        context.submit(context.open_images(), context.origin[context.open_images()])

    unchecked.name = "unchecked"
    result = case.audit(protocol=unchecked)
    assert (failed(result), result.reliable) == ([], False)
    assert "did not run" in result.findings[0]


@pytest.mark.parametrize("protocol", ["sodef-paper", EcocPaper(attacks=("FGSM",))])
def test_a_papers_protocol_is_not_a_full_one(case, protocol):
    assert failed(case.audit(protocol=protocol)) == [checks.FULL_PROTOCOL]


class Offering(Wrapped):
    def surfaces(self):
        return {"offered": lambda x, labels: (self(x), self(x))}


@pytest.mark.parametrize(
    ("wrap", "reason"),
    [
        (lambda model: Wrapped(model, after=with_noise), "is randomised"),
        (Offering, "offers guides"),
        (lambda model: Wrapped(model, after=lambda z: z.softmax(1)), "gives probabilities"),
    ],
)
def test_autoattack_is_no_full_protocol_for_a_model_that_it_overrates(wrap, reason):
    case = linear_case(2, count=30)
    result = case.audit(wrap(case.model), protocol=SHORT_AUTOATTACK)
    assert failed(result) == [checks.FULL_PROTOCOL]
    assert reason in result.findings[0]


def test_autoattack_checks_the_gradients_and_what_square_adds():
    case, protocol = linear_case(2), replace(SHORT_AUTOATTACK, queries=100)
    assert case.audit(eps=0.04, protocol=protocol).reliable
    masked = case.audit(Wrapped(case.model, before=lambda x: (x * 255).round() / 255), eps=0.04, protocol=protocol)
    assert {checks.GRADIENTS, checks.GRADIENT_FREE} <= set(failed(masked))


def test_running_out_of_time_is_a_doubt(case):
    assert status(case.audit(minutes=1e-9), checks.FINISHED) == "failed"


@pytest.fixture
def narrow_spot():
    """Its gradients are true, but lead only to a lesser minimum. Class 1 wins in one narrow spot."""
    x, spot = torch.full((8, 1, 4, 4), 0.5), torch.linspace(0, 1, 16)

    def model(x):
        flat = x.flatten(1)
        lead = 1 + (flat - 0.4).square().sum(1) - 100 * (-1e3 * (flat - spot).square().sum(1)).exp()
        return torch.stack([lead, 0 * lead], 1)

    return Case(model, x + torch.arange(8.0).view(-1, 1, 1, 1) / 100, torch.zeros(8).long())


@pytest.mark.parametrize("protocol", ["seawall", SHORT_AUTOATTACK], ids=["seawall", "autoattack"])
def test_a_model_that_no_budget_breaks_is_not_reliable(narrow_spot, protocol):
    assert failed(narrow_spot.audit(effort="quick", protocol=protocol)) == [checks.LARGE_BUDGET]


def test_a_search_without_gradients_that_does_better_is_a_doubt():
    """Near each image the gradient is true and shallow. A steeper fall further out passes no gradient."""
    x = torch.full((12, 1, 8, 8), 0.5) + torch.arange(12.0).view(-1, 1, 1, 1) / 1e3

    def model(x):
        fall = 1.5 * (x.detach().flatten(1) - 0.57).clamp(min=0).sum(1)
        lead = 3 + 0.1 * (x.flatten(1) - 0.5).sum(1) - fall
        return torch.stack([lead, 0 * lead], 1)

    assert failed(Case(model, x, torch.zeros(12).long()).audit(eps=0.1, effort="quick")) == [checks.GRADIENT_FREE]


def test_gradients_that_miss_part_of_the_model_are_not_trusted(case):
    weight = case.model[1].weight.detach().numpy()[:, :32]
    hidden = torch.arange(64).view(1, 8, 8) < 32

    def model(x):
        return case.model(x * ~hidden) + torch.from_numpy(x.detach().numpy().reshape(len(x), -1)[:, :32] @ weight.T)

    result = case.audit(model, effort="quick")
    assert status(result, checks.GRADIENTS) == "failed"
    assert result.robust.sum() <= case.robust().sum() + 1


@pytest.mark.parametrize(
    ("step", "symptom"),
    [
        (torch.Tensor.detach, "is zero at 12 of 12"),
        (lambda x: x + 1e-4 * torch.sin(1e6 * x), "are shattered"),
        (lambda x: torch.cat([x[..., :4], x[..., 4:].detach()], 3), "are wrong"),
    ],
)
def test_each_probe_of_the_gradients_names_its_symptom(step, symptom):
    case = linear_case(2, count=20)
    result = case.audit(Wrapped(case.model, before=step), effort="quick")
    assert symptom in next(check.evidence for check in result.checks if check.name == checks.GRADIENTS)


def test_a_search_that_saw_another_model_is_a_doubt(case):
    def model(x):
        scores = case.model(x)
        return scores if x.requires_grad else scores + torch.eye(5)[0]

    assert status(case.audit(model), checks.CONFIRMED) == "failed"


def test_dependence_on_batch_mates_is_a_doubt(case):
    result = case.audit(Wrapped(case.model, before=lambda x: x - x.mean(0) + 0.5), effort="quick")
    assert status(result, checks.REPEATABLE) == "failed"
    assert any("batch mates" in finding for finding in result.findings)


def test_scaling_by_the_range_of_the_batch_is_a_doubt(case):
    result = Case(Wrapped(case.model, before=lambda x: x / x.max()), case.x / 2, case.y).audit(eps=0)
    assert failed(result) == [checks.REPEATABLE]


class Diverging(torch.autograd.Function):
    """Like an adjoint ODE solver, its backward pass gives up on some batches: here, those larger than the probes'."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        assert len(gradient) < 50, "underflow in dt"
        return gradient


def test_a_backward_pass_that_fails_only_in_the_search_is_a_doubt(case):
    result = case.audit(Wrapped(case.model, before=Diverging.apply), effort="quick")
    assert failed(result) == [checks.GRADIENTS]


def test_state_that_shows_only_late_is_a_doubt(case):
    seen = [0]

    def model(x):
        seen[0] += len(x)
        return case.model(x) * (1 if seen[0] < 2500 else 1.5)

    assert failed(case.audit(model)) == [checks.REPEATABLE]


@pytest.fixture
def lopsided():
    """Classes of 92 to 8, and a model that gives the first to all of them, though an attack can move it."""
    case = linear_case(2)
    case.model[1].bias.data[0] += 14
    case.y = (torch.arange(100) >= 92).long()
    return case


def test_always_the_larger_class_is_a_collapse(lopsided):
    result = lopsided.audit()
    assert (result.robust_accuracy, result.balanced_robust_accuracy, result.balanced_clean_accuracy) == (0.92, 0.5, 0.5)
    assert failed(result) == [checks.NOT_COLLAPSED]


def test_a_collapse_fails_fail_under(cli, lopsided, tmp_path):
    torch.save(lopsided.model.state_dict(), tmp_path / "w.pt")
    (tmp_path / "m.py").write_text("from torch import nn\nbuild = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))")
    np.savez(tmp_path / "d.npz", x=lopsided.x.numpy(), y=lopsided.y.numpy())
    line = "audit", f"{tmp_path}/m.py:build", "--weights", tmp_path / "w.pt", "--data", tmp_path / "d.npz"
    assert cli(*line, "--eps", 0.01, "--out", tmp_path / "audit", "--fail-under", 0.9)[0] == 4


def test_a_good_model_on_unequal_classes_has_not_collapsed():
    case = linear_case(2, count=400)
    case.y = case.model(case.x).argmax(1)
    rows = torch.cat([(case.y == 0).nonzero()[:99, 0], (case.y == 1).nonzero()[:2, 0]])
    assert Case(case.model, case.x[rows], case.y[rows]).audit(effort="quick").reliable


def test_a_runs_warnings_reach_its_audits(cnn, tmp_path):
    vars(cnn.model)["about"] = replace(cnn.model.about, warnings=("Catastrophic overfitting.",))
    assert "From the model's training: Catastrophic overfitting." in cnn.audit(eps=0).findings


def test_a_protocols_own_check_counts(case):
    class Doubting(Seawall):
        def __call__(self, context, effort):
            return [*super().__call__(context, effort), checks.verdict("my own check", False, "It failed.")]

    result = case.audit(protocol=Doubting(), effort="quick")
    assert (result.checks[-1].name, result.reliable) == ("my own check", False)
