"""Proofs inside the audit, and `verify`'s second proof."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
from audit_helpers import forge, with_noise
from needles import IMAGE, LABEL, NARROW, WIDE, needle, scores
from oracle import EPS, Case, Wrapped, assert_valid, linear_case, opaque
from tiny_networks import with_margin
from torch import nn

import seawall
from seawall.auditing import journal, proving, runner
from seawall.auditing.ledger import CrossedBounds
from seawall.auditing.stored import write_result
from seawall.proofs.prover import Prover
from seawall.report import wording
from seawall.runtime.outputs import output_folder

NO_PROOF = "No proof about this model is possible, because "


class NoAttack:
    name: ClassVar[str] = "none"

    def __call__(self, context, effort):
        return None

    def __repr__(self):
        return "NoAttack()"


@pytest.fixture(scope="module")
def proved():
    case = linear_case()
    return case, case.audit(eps=[0, EPS["linf"] / 2, EPS["linf"]], prove=0)


def branching_case(margin):
    """One image whose exact margin is known, and which the cheap bounds do not prove."""
    model, image, threat = with_margin(1, margin)
    return Case(model, image, LABEL), {"eps": threat.eps, "protocol": NoAttack()}


def test_the_two_bounds_meet_on_a_linear_model_at_each_eps(proved):
    case, result = proved
    assert torch.equal(result.certified, case.robust())
    assert result.certified_accuracy == result.robust_accuracy == result.summary()["certified_accuracy"]
    expected = [(int(case.robust(eps=point.eps).sum()), 0) for point in result.curve]
    assert [(point.proved, point.open) for point in result.curve] == expected
    assert result.reliable
    assert result.findings == []
    assert_valid(result, case.model, case.x, case.y)


def test_the_two_bounds_meet_in_l2(case):
    assert torch.equal(case.audit(norm="l2", prove=0).certified, case.robust("l2"))


@pytest.mark.parametrize("last", [nn.Identity(), nn.Sigmoid()])
def test_a_single_output_is_proved_against_its_own_threshold(last):
    case = linear_case(classes=1)
    assert torch.equal(case.audit(Wrapped(case.model, after=last), prove=0).certified, case.robust())


def test_the_normalisation_is_part_of_what_is_proved(case):
    model = Wrapped(case.model, before=lambda x: x * 0.1 + 0.5)
    assert torch.equal(case.audit(model, mean=0.5, std=0.1, prove=0).certified, case.robust())


def test_proved_images_are_not_attacked_but_by_the_users_own_attack(case):
    sound = Case(case.model, case.x[case.robust()], case.y[case.robust()])
    result, seen = sound.audit(prove=0), []
    assert [stage.name for stage in result.stages] == [proving.BOUNDS]
    assert result.passes < sound.audit().passes / 10
    sound.audit(prove=0, attacks=[lambda model, x, y, eps: seen.append(len(x)) or x])
    assert sum(seen) == len(sound.y)


def test_without_proofs_nothing_is_claimed(case):
    result = case.audit(proofs=False)
    assert (result.certified, result.certified_accuracy, result.findings) == (None, None, [])


@pytest.mark.parametrize(
    ("wrap", "cause"),
    [
        (lambda case: Wrapped(case.model, after=lambda z: z + 0 * z.round()), "operator `round`"),
        (lambda case: Wrapped(case.model, after=lambda z: z if z.max() > -1e9 else -z), "branch on the data"),
        (lambda case: Wrapped(case.model, after=lambda z: z * (1 + (len(z) > 2))), "batch"),
        (lambda case: Wrapped(case.model, after=with_noise), "randomised"),
        (opaque, "out of PyTorch"),
    ],
)
def test_a_refusal_is_a_finding_that_leaves_the_attacks_figure_alone(wrap, cause):
    case = linear_case(count=12)
    result, attacked = (case.audit(wrap(case), effort="quick", proofs=proofs) for proofs in (True, False))
    assert (result.certified, result.certified_accuracy) == (None, None)
    (finding,) = set(result.findings) - set(attacked.findings)
    assert finding.startswith(NO_PROOF)
    assert cause in finding
    assert result.reliable == attacked.reliable


def test_a_model_that_changes_late_loses_its_earlier_proofs_and_is_attacked_afresh(case, monkeypatch):
    monkeypatch.setattr(runner, "LARGEST_BLOCK", 50)
    changed, audit_block = [], runner.audit_block
    monkeypatch.setattr(runner, "audit_block", lambda *given: (audit_block(*given), changed.append(True))[0])
    result = case.audit(Wrapped(case.model, after=lambda z: z * 1.0 if changed else z), prove=0)
    assert result.certified is None
    assert result.findings == [f"{NO_PROOF}its operators or weights change from one call to the next."]
    assert not result.evidence.lower.any()
    assert len(changed) == 4
    assert result.reliable
    assert torch.equal(result.robust, case.robust())


@pytest.mark.parametrize("whole", [True, False], ids=["an image", "one pair"])
def test_a_counterexample_to_a_proof_raises(monkeypatch, whole):
    def model(x):
        return torch.cat([scores(needle(x)), 0 * needle(x)], 1)

    def attack(model, x, y, eps):
        return torch.full_like(x, 0.57)

    monkeypatch.setattr(Prover, "bound", lambda *_: torch.tensor([[False, True, whole]]))
    with pytest.raises(CrossedBounds):
        Case(model, IMAGE, LABEL).audit(eps=WIDE.eps, prove=0, effort="quick", attacks=[attack])


def test_a_needle_that_no_attack_finds_is_left_open_and_then_found_by_branching():
    case = Case(lambda x: scores(needle(x)), IMAGE, LABEL)
    cheap = case.audit(eps=[NARROW.eps, WIDE.eps], protocol=NoAttack(), prove=0)
    assert [(point.proved, point.open, point.breaks) for point in cheap.curve] == [(1, 0, 0), (0, 1, 0)]
    assert case.audit(eps=WIDE.eps, protocol=NoAttack(), prove=30).broken.all()


def test_a_search_proves_what_the_bounds_cannot_and_verify_repeats_it():
    case, options = branching_case(0.01)
    assert not case.audit(prove=0, **options).certified.any()
    result = case.audit(prove=60, **options)
    assert result.certified.all()
    found = seawall.verify(result, case.model, progress=False)
    assert (found.problems, found.proofs) == ([], 1)
    assert not any("proofs" in line for line in found.not_checked)

    hurried = seawall.verify(result, case.model, prove=0, progress=False)
    assert (hurried.problems, hurried.proofs) == ([], 0)
    assert "proofs of 1 images, whose search ran out of time" in hurried.not_checked[-1]


def test_a_search_finds_the_counterexample_that_an_exact_solver_shows():
    case, options = branching_case(-0.03)
    result = case.audit(prove=60, **options)
    assert result.broken.all()
    assert_valid(result, case.model, case.x, case.y)


@pytest.mark.parametrize("rounds", [0, 20])
def test_verify_refuses_a_forged_proof(tmp_path, rounds):
    case, options = branching_case(-1e-4)
    result = case.audit(prove=0, **options)
    claim = {"lower": torch.tensor([result.eps], dtype=torch.float64), "rounds": torch.tensor([rounds])}
    forged = forge(result, tmp_path / "forged", evidence=replace(result.evidence, **claim))
    assert forged.certified_accuracy == 1
    assert "its proof fails" in seawall.verify(forged, case.model, progress=False).problems[0]


def test_a_stored_proof_of_a_broken_image_contradicts_the_evidence(proved, tmp_path):
    _, result = proved
    everything = replace(result.evidence, lower=torch.full_like(result.evidence.lower, result.eps))
    with output_folder(tmp_path / "forged", "forgery", files=()) as folder:
        write_result(replace(result, evidence=everything), folder)
    assert "have an error within the proved radius" in seawall.load_audit(tmp_path / "forged").contradictions[0]


def test_verify_proves_every_radius_again_and_needs_a_model_that_has_proofs(proved):
    case, result = proved
    found = seawall.verify(result, case.model, progress=False)
    assert (found.problems, found.proofs) == ([], result.curve[1].proved)
    other = Wrapped(case.model, after=lambda z: z + 0 * z.round())
    assert "none about this model is possible" in seawall.verify(result, other, progress=False).problems[0]


def test_a_resume_keeps_what_the_clock_decided(tmp_path, monkeypatch):
    one, options = branching_case(0.01)
    case = Case(one.model, one.x.repeat(2, 1, 1, 1), one.y.repeat(2))
    ticks, searches, search = itertools.count(), itertools.count(), Prover.search

    def dying(*given):
        if next(searches):
            raise KeyboardInterrupt
        return search(*given)

    monkeypatch.setattr(journal, "SAVE_SECONDS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(proving, "CLOCK", lambda: 10 * next(ticks))
        patch.setattr(Prover, "search", dying)
        with pytest.raises(KeyboardInterrupt):
            case.audit(prove=60, out=tmp_path / "audit", **options)
    assert case.audit(prove=60, out=tmp_path / "audit", **options).certified.tolist() == [False, True]
    assert seawall.load_audit(tmp_path / "audit").certified.tolist() == [False, True]
    with pytest.raises(seawall.InputError, match="differs in: prove"):
        case.audit(prove=61, out=tmp_path / "audit", **options)


@pytest.mark.parametrize("options", [{"prove": -1}, {"prove": True}, {"prove": "1"}, {"prove": 1, "proofs": False}])
def test_a_time_that_cannot_be_used_is_refused(case, options):
    with pytest.raises(seawall.InputError, match="prove"):
        case.audit(**options)


def test_the_commands_show_proved_broken_and_open_images(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text("import oracle\n\ndef build():\n    return oracle.linear_case().model\n")
    case, given = linear_case(), ("--data", "images.npz", "--eps", 0.006, "--eps", EPS["linf"])
    np.savez("images.npz", x_test=case.x.numpy(), y_test=case.y.numpy())
    proved = int(case.robust().sum())
    _, text, _ = cli("audit", "mine.py:build", *given, "--prove", 1, "--out", "with")
    assert f"Robust accuracy is exactly {proved}.0%" in text
    assert f"{proved} proved, 0 open, {90 - proved} broken" in Path("with/report.html").read_text()
    assert (
        "proved" not in cli("audit", "mine.py:build", *given, "--no-proofs", "--out", "without")[1].split("Report")[0]
    )
    assert cli("compare", "with", "without", "--out", "both")[0] == 0
    counts = [f"with,{proved},0,{90 - proved},10", f"without,no proofs,{proved},{90 - proved},10"]
    assert Path("both/proofs.csv").read_text().splitlines()[1:] == counts
    status, text, _ = cli("verify", "with", "--model", "mine.py:build")
    assert status == 0
    assert f"{int(case.robust(eps=0.006).sum())} images were proved again" in text


def test_open_images_lie_between_the_two_bounds():
    case, options = branching_case(0.01)
    words = wording.both_bounds(case.audit(prove=0, **options))
    assert words.startswith("Robust accuracy lies between 0.0% proved and 100.0% not broken. 1 image is open")
