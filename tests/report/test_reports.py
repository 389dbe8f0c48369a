"""What the page and the terminal show of an audit."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from audit_helpers import LINEAR, NoAttack, as_text, with_noise
from oracle import Case, Wrapped, linear_case
from safetensors.torch import save_file

import seawall
from seawall.cli.auditing import print_result
from seawall.data.decoding import read_images
from seawall.report import wording

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def shown(capsys):
    """A stored audit's page and its terminal output, each as one line of text."""

    def show(result):
        capsys.readouterr()
        print_result(seawall.load_audit(result.folder), result.folder)
        return as_text((result.folder / "report.html").read_text()), " ".join(capsys.readouterr().out.split())

    return show


def test_each_check_is_shown_with_its_status_and_evidence(case, shown, tmp_path):
    results = case.audit(effort="quick", out=tmp_path / "a"), case.audit(protocol=NoAttack(), out=tmp_path / "b")
    assert {check.status for result in results for check in result.checks} >= {"passed", "failed", "not run"}
    for result in results:
        for text in shown(result):
            for check in result.checks:
                assert f"{check.status} {check.name}" in text
                assert check.evidence in text


def test_a_users_attack_has_a_row_with_what_it_broke_and_cost(case, shown, tmp_path):
    def my_pgd(model, images, labels, eps):
        return seawall.attacks.pgd(model, images, labels, eps)

    result = case.audit(protocol=NoAttack(), attacks=[my_pgd], out=tmp_path / "audit")
    (stage,) = (stage for stage in result.stages if "my_pgd" in stage.name)
    assert stage.broke == result.broken.sum() > 0
    for text in shown(result):
        assert f"my_pgd {stage.broke} {stage.passes:,} {wording.duration(stage.seconds)}" in text


def test_a_randomised_model_is_shown_by_its_expected_accuracy(shown, tmp_path):
    case = linear_case(count=12)
    result = case.audit(Wrapped(case.model, after=with_noise), effort="quick", out=tmp_path / "audit")
    figure, interval = wording.percent(result.robust_accuracy), wording.span(result.interval)
    page, printed = shown(result)
    assert f"Expected robust accuracy {figure} 95% interval: {interval}" in page
    assert re.search(f"expected accuracy .* Linf 0.012 {figure} {interval}", printed)
    assert all("200 fresh draws" in text for text in (page, printed))


def test_a_model_that_always_gives_the_large_class_fails_the_gate(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=linear_case().x.numpy(), y=(np.arange(100) < 8).astype(int))
    Path("linear.py").write_text(LINEAR)
    save_file({"1.weight": torch.full((2, 64), 0.01), "1.bias": torch.tensor([5.0, 0.0])}, "w.safetensors")
    options = "--weights", "w.safetensors", "--data", "data.npz", "--eps", 0.01, "--effort", "quick"
    status, printed, _ = cli("audit", "linear.py:build", *options, "--out", "audit", "--fail-under", 0.9)
    assert status == 4
    assert re.search(r"robust, Linf 0.01 +92.0% +[\d.]+ to [\d.]+ +50.0%", printed)
    page = as_text(Path("audit/report.html").read_text())
    assert re.search(r"Robust accuracy 92.0% 95% interval: [\d.]+ to [\d.]+ Balanced: 50.0%", page)
    assert all("has collapsed" in text and "not reliable" in text for text in (page, printed))


def test_a_runs_warnings_reach_its_audits(shown, tmp_path):
    data = torch.full((100, 1, 8, 8), 0.5), (torch.arange(100) % 25 < 2).long()
    seawall.train("simple", data, tmp_path / "run", epochs=3, settings={"network": "cnn", "width": 0.1})
    result = seawall.audit(seawall.load(tmp_path / "run"), data, 0, out=tmp_path / "audit")
    assert all("From the model's training: Training collapsed" in text for text in shown(result))


def test_each_eps_of_a_curve_has_its_own_counts_and_8_bit_counterexamples(shown, tmp_path):
    case = linear_case(count=400)
    case = Case(case.model, case.x, case.model(case.x).argmax(1))
    places = {0.5: "eps-0.5-255", 1: "eps-1-255", 4: ""}
    result = case.audit(eps=[levels / 255 for levels in places], out=tmp_path / "audit", save_images=True)
    assert sum(stage.broke for stage in result.stages) == result.broken.sum()
    for (levels, place), point in zip(places.items(), result.curve, strict=True):
        assert point.breaks == (~case.robust(eps=levels / 255)).sum() > 0
        ties = (case.worst_lead(eps=levels / 255).abs() < 1e-4).sum()
        assert point.float_only_breaks == point.breaks if levels < 1 else point.float_only_breaks <= ties
        for text in shown(result):
            assert re.search(rf"{levels}/255 [^/]*to [\d.]+ ([\d.]+% )?{point.breaks} {point.float_only_breaks} ", text)
        with (tmp_path / "audit/images" / place / "index.csv").open() as index:
            files = [tmp_path / "audit/images" / place / row["file"] for row in csv.DictReader(index)]
        assert len(files) == point.breaks - point.float_only_breaks
        if files:
            pixels, rows = read_images(files, (1, 8, 8)) / 255, [int(file.stem) for file in files]
            assert (case.model(pixels).argmax(1) != case.y[rows]).all()
            assert (pixels - case.x[rows]).abs().max() <= levels / 255 + 1e-6


@pytest.mark.parametrize("saved_before", [False, True])
def test_saving_images_never_replaces_a_users_index(saved_before, case, tmp_path):
    case.audit(effort="quick", out=tmp_path / "audit", save_images=saved_before)
    index = tmp_path / "audit/images/index.csv"
    index.parent.mkdir(exist_ok=True)
    index.write_text("my notes")
    with pytest.raises(seawall.InputError, match=r"index\.csv"):
        case.audit(effort="quick", out=tmp_path / "audit", save_images=True)
    assert index.read_text() == "my notes"
    index.rename(tmp_path / "notes.csv")
    case.audit(effort="quick", out=tmp_path / "audit", save_images=True)
    assert index.read_text().startswith("file,class")


def test_a_curve_of_version_1_says_that_its_breaks_are_summed():
    result = seawall.load_audit(STORED / "0.1.0/ecoc-indadvt/audit")
    assert sum(stage.broke for stage in result.stages) > result.images
    assert "summed over all the radii" in wording.stages_caption(result)


@pytest.mark.parametrize(
    ("eps", "text"), [(8 / 255, "8/255"), (0.1 / 255, "0.1/255"), (0.1, "0.1"), (0.03, "0.03"), (0, "0"), (2, "2")]
)
def test_a_radius_is_shown_as_it_was_typed(eps, text):
    assert wording.radius(eps) == text
