"""`seawall.compare`, on results in memory and in folders."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from audit_helpers import edit_summary
from oracle import linear_case

import seawall
from seawall.auditing.statistics import expected_difference

STORED = Path(__file__).parents[1] / "stored"


def test_results_and_folders_are_compared_and_share_their_images(tmp_path):
    case, other = linear_case(count=40), linear_case(count=40, seed=1).model
    stored, rival = case.audit(effort="quick", out=tmp_path / "mine"), case.audit(other, effort="quick")
    found = seawall.compare([tmp_path / "mine", rival], tmp_path / "table")
    assert [row[0] for row in found.models.rows] == ["mine", "Sequential"]
    (row,) = found.differences.rows
    assert float(row[2]) == pytest.approx(100 * (stored.robust_accuracy - rival.robust_accuracy))
    assert 'alt="Image' in (tmp_path / "table/report.html").read_text().partition("<h2>Sequential")[0]
    assert "Sequential (2)" in str(seawall.compare([rival, rival]))
    with pytest.raises(seawall.InputError, match="not what was audited"):
        seawall.compare([stored, rival], tmp_path / "wrong", data=(1 - case.x, case.y))
    assert not (tmp_path / "wrong").exists()
    for audits in [stored], tmp_path / "mine", [stored, tmp_path / "mine"]:
        with pytest.raises(seawall.InputError, match="Give"):
            seawall.compare(audits)


def test_audits_of_both_versions_are_compared(tmp_path):
    old = shutil.copytree(STORED.parent / "auditing/audits-0.1.0/curve", tmp_path / "old/audit")
    linear_case(3, 24, (1, 4, 4)).audit(eps=0.04, effort="quick", out=tmp_path / "new/audit")
    (row,) = seawall.compare([old, tmp_path / "new/audit"]).differences.rows
    assert row[:3] == ("old/audit", "new/audit", "0.0")


@pytest.mark.parametrize("name", ["ecoc-indadvt", "sodef"])
def test_damaged_details_of_version_1_get_one_clear_message(name, tmp_path):
    source = STORED / "0.1.0" / name / "audit"
    for key in json.loads((source / "result.json").read_text())["details"]:
        folder = shutil.copytree(source, tmp_path / key)
        edit_summary(folder, lambda fields, key=key: fields["details"].update({key: "x"}))
        with pytest.raises(seawall.InputError, match=r"result\.json is damaged: a field of details"):
            seawall.compare([folder, source], tmp_path / "table")


@pytest.mark.parametrize("shared", [False, True], ids=["a draw for each image", "one draw for all"])
def test_the_interval_of_a_difference_covers_the_truth_for_a_randomised_model(shared):
    generator, covered = torch.Generator().manual_seed(0), 0
    for _ in range(400):
        chance = torch.rand(50, 1, generator=generator)
        first = torch.rand(1 if shared else 50, 200, generator=generator) < chance
        low, high = expected_difference(first, chance > 0.7)[1]
        covered += low <= 0.5 - 0.3 <= high
    assert 0.93 < covered / 400 < 0.995
