"""An audit with no eps, against linear models whose distances have a closed form."""

import json
import math
from dataclasses import replace

import pytest
import torch
from audit_helpers import forge, with_noise
from oracle import EPS, Case, Wrapped, assert_valid, linear_case, opaque, size, status
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

import seawall
from seawall.auditing import checks, journal
from seawall.auditing.search import nearest
from seawall.auditing.statistics import median_interval

NORMS = list(EPS)


def assert_close_to_truth(result, case, norm, share=0.01):
    truth = case.distance(norm)
    assert (result.distance >= truth - 1e-5).all()
    assert (result.distance <= truth * (1 + share) + 2e-3 * truth.median()).all()


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 6, 5)])
@pytest.mark.parametrize("norm", NORMS)
def test_distances_and_proved_radii_enclose_the_closed_form(norm, shape):
    case = linear_case(count=40, shape=shape)
    result = case.distances(norm=norm, proofs=True)
    assert_close_to_truth(result, case, norm)
    truth = case.distance(norm)
    assert (result.certified_radius < truth)[truth > 0].all()
    assert (result.certified_radius >= (truth - 1 if norm == "l0" else 0.85 * truth)).float().mean() > 0.9
    torch.testing.assert_close(size(result.adversarial.double() - case.x, norm), result.distance, atol=1e-5, rtol=1e-5)
    assert (case.model(result.adversarial).argmax(1) != case.y).all()
    assert abs(result.accuracy_at(EPS[norm]) - case.robust(norm).float().mean()) <= 1 / 40 + 1e-6
    assert result.reliable
    assert result.passes <= 400 * 40


@pytest.mark.parametrize("norm", ["l1", "l0"])
def test_the_sparse_norms_work_with_an_eps_and_in_the_single_attacks(norm):
    case = linear_case(shape=(3, 8, 8))
    truth = case.robust(norm)
    assert 10 < truth.sum() < 80
    result, proved = case.audit(norm=norm), case.audit(norm=norm, proofs=True)
    assert torch.equal(result.robust, truth)
    assert torch.equal(proved.certified, truth)
    assert result.reliable
    assert_valid(result, case.model, case.x, case.y)
    attacks = seawall.attacks
    for attack, options in (
        (attacks.fgsm, {}),
        (attacks.pgd, {}),
        (attacks.apgd, {"targets": 4}),
        (attacks.square, {"queries": 500}),
    ):
        points = attack(case.model, case.x, case.y, EPS[norm], norm, **options)
        assert size(points.double() - case.x, norm).max() <= EPS[norm] + 1e-6
        broken = (case.model(points).argmax(1) != case.y).sum() - 10
        assert broken >= (0.15 if attack is attacks.square else 0.6) * (90 - truth.sum())


@pytest.mark.parametrize("recipe", ["pgd-at", "trades"])
def test_training_against_l1_makes_a_model_more_robust_in_it(recipe, sample):
    def audited(eps):
        settings = {"norm": "l1", "width": 0.25, "attack_steps": 2, "checks": 1, "batch_size": 64}
        model = seawall.train(recipe, "sample", epochs=1, eps=eps, settings=settings, progress=False)
        return Case(model, *sample).audit(norm="l1", eps=10, effort="quick").robust_accuracy

    assert audited(10) > audited(1e-4) + 0.05


def test_the_fields_that_need_an_eps_are_none(case):
    result = case.distances()
    needing = "eps", "robust", "robust_accuracy", "interval", "certified", "certified_accuracy", "certified_radius"
    assert [getattr(result, name) for name in needing] == [None] * len(needing)
    assert result.accuracy_at(0) == result.clean_accuracy == 0.9
    assert result.median_interval[0] < result.median_distance < result.median_interval[1]
    assert result.accuracy_at(result.median_distance) == 0.5
    assert all(point.robust_accuracy == result.accuracy_at(point.eps) for point in result.curve)
    with pytest.raises(seawall.InputError, match="did not measure"):
        case.audit().accuracy_at(0.5)


def test_the_medians_interval_has_the_order_statistics_of_the_tables():
    assert median_interval(torch.arange(1.0, 101)) == (50.5, (40, 61))
    assert median_interval(torch.tensor([3.0])) == (3, (0, math.inf))


def test_a_counterexample_keeps_a_margin(cnn):
    result = cnn.distances(effort="quick")
    scores = cnn.model(result.adversarial[result.broken]).detach()
    gaps = scores.amax(1) - scores.gather(1, cnn.y[result.broken, None])[:, 0]
    assert gaps.min() > 5e-6 * (scores.amax(1) - scores.amin(1)).median()
    assert (cnn.model.double()(result.adversarial.double()).argmax(1) != cnn.y).all()


def test_the_curve_agrees_with_an_audit_at_one_eps(cnn):
    result = cnn.distances()
    for eps in 0.04, 0.1:
        assert result.accuracy_at(eps) <= cnn.audit(eps=eps).robust_accuracy + 0.011


def test_ten_radii_cost_little_more_than_one(cnn):
    radii = [0.02 * step for step in range(1, 11)]
    curve = cnn.audit(eps=radii)
    assert curve.reliable
    assert curve.passes < 330 * len(cnn.y)
    assert curve.accuracy_at(radii[3]) <= cnn.audit(eps=radii[3]).robust_accuracy + 0.011


@pytest.mark.parametrize("wrap", [{"after": lambda s: (1000 * s).softmax(1)}, {"before": torch.Tensor.detach}])
def test_masked_gradients_do_not_lengthen_the_distances(wrap, case):
    result = case.distances(Wrapped(case.model, **wrap))
    assert_close_to_truth(result, case, "linf", share=0.03)


def test_a_model_that_gives_labels_alone_is_not_reliable():
    case = linear_case(count=20)
    assert not case.distances(opaque(case, one_hot=True), effort="quick").reliable


def test_a_search_that_falls_short_is_caught_by_the_audit_at_one_eps(case, monkeypatch):
    monkeypatch.setattr(nearest, "MARGIN_SHARE", 1.0)
    assert status(case.distances(), checks.AGREES_AT_ONE_EPS) == "failed"


def test_a_model_with_no_errors_has_infinite_distances(case, tmp_path):
    constant = Wrapped(case.model, after=lambda scores: 0 * scores + torch.arange(5.0))
    result = Case(constant, case.x[:9], torch.full((9,), 4)).distances(effort="quick", out=tmp_path)
    assert result.distance.isinf().all()
    assert not result.reliable
    assert json.loads((tmp_path / "result.json").read_text())["median_distance"] is None
    assert seawall.load_audit(tmp_path).contradictions == []


def test_what_has_no_distances_is_refused(case, cli, cnn_run):
    with pytest.raises(seawall.InputError, match="randomised"):
        case.distances(Wrapped(case.model, after=with_noise))
    with pytest.raises(seawall.InputError, match="needs an eps"):
        case.distances(protocol="ecoc-paper")
    assert "Give an --eps" in cli("audit", cnn_run, "--data", "sample", "--fail-under", 0.5)[2]


@pytest.mark.parametrize("norm", NORMS)
def test_it_is_stored_verified_and_saved_as_pictures(norm, tmp_path):
    case = linear_case(count=30)
    result = case.distances(norm=norm, proofs=True, out=tmp_path, save_images=True)
    stored = seawall.load_audit(tmp_path, (case.x, case.y))
    assert (stored.contradictions, stored.eps, stored.summary()) == ([], None, result.summary())
    assert torch.equal(stored.adversarial, result.adversarial)
    found = seawall.verify(stored, case.model, progress=False)
    assert (found.problems, found.proofs) == ([], int((result.certified_radius > 0).sum()))
    files = list(tmp_path.glob("images/*/*.png"))
    assert len(files) == 27
    for file in files:
        assert case.model(pil_to_tensor(Image.open(file))[None] / 255).argmax() != case.y[int(file.stem)]


def test_verify_catches_distances_that_were_stretched(case, tmp_path):
    result = case.distances()
    examples = result.evidence.examples
    kept = examples.select(~examples.eight_bit)
    origin = case.x[kept.image]
    kept = replace(kept, perturbations=(origin + 1.5 * kept.perturbations).clamp(0, 1) - origin)
    kept = replace(kept, predictions=case.model(origin + kept.perturbations).argmax(1))
    forged = forge(result, tmp_path / "forged", evidence=replace(result.evidence, examples=kept))
    assert "fresh attack lowers" in " ".join(seawall.verify(forged, case.model, progress=False).problems)


def test_a_killed_audit_resumes_to_the_same_distances(cnn, tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "SAVE_SECONDS", 0)
    case, calls = Case(cnn.model, cnn.x[:20], cnn.y[:20]), [0, math.inf]

    def fragile(scores):
        calls[0] += 1
        if calls[0] > calls[1]:
            raise KeyboardInterrupt
        return scores

    model = Wrapped(cnn.model, after=fragile)
    whole = case.distances(model, effort="quick", out=tmp_path / "whole")
    total, calls[:] = calls[0], (0, 0.6 * calls[0])
    with pytest.raises(KeyboardInterrupt):
        case.distances(model, effort="quick", out=tmp_path / "killed")
    calls[:] = 0, math.inf
    assert torch.equal(case.distances(model, effort="quick", out=tmp_path / "killed").distance, whole.distance)
    assert calls[0] < 0.8 * total


def test_more_time_proves_larger_radii(cnn):
    case = Case(cnn.model, cnn.x[:2], cnn.y[:2])
    cheap, searched = (case.distances(effort="quick", proofs=True, prove=seconds) for seconds in (0, 6))
    assert (searched.certified_radius >= cheap.certified_radius).all()
    assert 0 < cheap.certified_radius.sum() < searched.certified_radius.sum()


def test_the_command_needs_no_eps_and_its_audits_compare(cli, cnn_run, ecoc_run, tmp_path):
    for run in cnn_run, ecoc_run:
        line = "--data", "sample", "--n", 12, "--effort", "quick", "--no-proofs", "--norm", "l2"
        status, printed, _ = cli("audit", run, *line, "--out", tmp_path / run.name)
        assert (status, "Median L2 distance" in printed) == (0, True)
    assert "Confirmed" in cli("verify", tmp_path / "cnn")[1]
    assert "median distance" in cli("compare", tmp_path / "cnn", tmp_path / "ecoc", "--out", tmp_path / "both")[1]
    assert (tmp_path / "both/curves.pdf").read_bytes().startswith(b"%PDF")
    assert {line.split(",")[0] for line in (tmp_path / "both/curves.csv").open()} == {"model", "cnn", "ecoc"}
