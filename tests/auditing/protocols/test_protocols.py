"""AutoAttack and the ECOC paper's attacks, through the ledger."""

import pytest
import torch
from oracle import Case, Wrapped, assert_valid, linear_case
from pyautoattack import AutoAttack as Peer

import seawall
from seawall.attacks.engine import Engine, Rows
from seawall.attacks.nearest_error import CarliniWagner
from seawall.auditing.protocols.autoattack import AutoAttack
from seawall.auditing.protocols.ecoc_paper import COLUMNS, EcocPaper, preset
from seawall.models.surfaces import own_surface
from seawall.runtime.seeds import stream
from seawall.threats.catalogue import make_threat

SHORT_PAPER = EcocPaper(pgd_steps=15, carlini_wagner=CarliniWagner(steps=15, searches=2, lr=0.2, first_constant=1))


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_the_autoattack_protocol_gives_autoattacks_own_verdicts(cnn, norm):
    case, eps = Case(cnn.model, cnn.x[:30], cnn.y[:30]), {"linf": 0.1, "l2": 1.5}[norm]
    peer = Peer(case.model, eps=eps, norm=norm.capitalize(), seed=0)
    peer.apgd.n_iter = peer.apgd_targeted.n_iter = peer.fab.n_iter = 3
    peer.square.n_queries = 20
    result = case.audit(norm=norm, eps=eps, protocol=AutoAttack(iterations=3, queries=20))
    assert torch.equal(result.robust, peer.run_standard_evaluation(case.x, case.y)[1] == case.y)
    assert [stage.name for stage in result.stages] == ["APGD-CE", "APGD-T", "FAB-T", "Square"]
    assert_valid(result, case.model, case.x, case.y)


def test_autoattack_runs_with_too_few_classes_for_its_dlr_loss():
    case = linear_case(2)
    result = case.audit(protocol=AutoAttack(iterations=5, queries=5))
    assert torch.equal(result.robust, case.robust())
    assert any("APGD-T was left out" in finding for finding in result.findings)


def test_autoattack_obeys_a_time_budget(cnn):
    result = cnn.audit(eps=0.1, protocol="autoattack", minutes=0.005)
    assert result.cut_short
    assert_valid(result, cnn.model, cnn.x, cnn.y)


@pytest.fixture
def ecoc(ecoc_run, sample):
    return Case(seawall.load(ecoc_run), sample[0][:50], sample[1][:50])


def test_the_paper_protocol_runs_every_attack_and_our_audit_leaves_no_more(ecoc):
    paper, ours = ecoc.audit(eps=0.06, protocol=SHORT_PAPER), ecoc.audit(eps=0.06)
    alone = {stage.name: stage.withstood for stage in paper.stages if stage.withstood is not None}
    assert tuple(alone) == COLUMNS
    assert ours.robust.sum() <= paper.robust.sum() <= min(alone[name] for name in COLUMNS[:-2])
    assert alone["PGD-es"] <= alone["FGSM"] < 50 * paper.clean_accuracy
    for result in paper, ours:
        assert_valid(result, ecoc.model, ecoc.x, ecoc.y)
    assert (ours.reliable, ours.findings) == (True, [])


def test_a_model_without_a_saturating_step_gets_no_plus_attacks(case):
    result = case.audit(norm="l2", protocol=SHORT_PAPER)
    assert [stage.name for stage in result.stages if stage.withstood] == [n for n in COLUMNS if not n.endswith("+")]


def test_early_stopping_keeps_the_last_success():
    """The model errs on the way up, and is right again at the top."""

    def model(x):
        height = x.flatten(1).mean(1, keepdim=True)
        wrong = ((height > 0.55) & (height < 0.75)).float()
        return torch.cat([0.5 - wrong, height - height.detach()], dim=1)

    origin, labels = torch.full((1, 1, 1, 1), 0.5), torch.tensor([0])
    rows, engine = Rows(origin, labels, start=origin), Engine(make_threat("linf", 0.3), stream(0))
    kept = engine.run(preset("PGD-es", 5, stop_at_success=False), own_surface(model), rows).point
    assert float(kept) == pytest.approx(0.7)
    assert float(engine.run(preset("PGD", 5), own_surface(model), rows).point) == pytest.approx(0.8)


def test_an_ecoc_audit_describes_the_code(ecoc):
    result = ecoc.audit(eps=0.06, effort="quick")
    section = result.details["ecoc"]
    wrong = ecoc.model.bits(ecoc.x) * ecoc.model.code[ecoc.y] <= 0
    assert section["hamming_clean"] == [int((wrong.sum(1) == count).sum()) for count in range(9)]
    assert section["bit_accuracy_clean"] == pytest.approx((1 - wrong.float().mean(0)).tolist())
    assert sum(section["hamming_broken"]) == result.broken.sum()
    assert (section["row_distance"], section["error_threshold"]) == (4, 2)
    assert 0 < section["error_correlation"] < 1
    assert 0 < section["gradient_agreement"] < 1


@pytest.mark.parametrize("protocol", [SHORT_PAPER, "sodef-paper", AutoAttack(iterations=2, queries=2)])
def test_no_other_protocol_calls_a_masked_model_reliable(case, protocol):
    masked = Wrapped(case.model, before=lambda x: (x * 255).round() / 255)
    assert not case.audit(masked, protocol=protocol).reliable
