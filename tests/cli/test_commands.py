import csv
import io
import json
import re
import subprocess
import sys

import pytest
import torch
from PIL import Image

import seawall
from seawall.api.demo import MODELS, demo
from seawall.defences.catalogue import registry


def test_help_does_not_import_torch():
    line = [sys.executable, "-X", "importtime", "-m", "seawall", "audit", "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    assert "--eps" in done.stdout
    assert not re.search(r"\| +(torch|numpy)$", done.stderr, re.MULTILINE)


def test_train_then_audit(cli, tmp_path):
    run, out = tmp_path / "run", tmp_path / "audit"
    settings = "--set", "network=cnn", "--set", "width=0.2", "--set", "bits=8", "--set", "heads=4"
    assert cli("train", "ecoc", "--data", "sample", "--out", run, "--epochs", 0.3, *settings)[0] == 0
    status, printed, _ = cli(
        "audit", run, "--data", "sample", "--eps", "4/255,8/255", "--out", out, "--n", 40, "--json"
    )
    stored = json.loads((out / "result.json").read_text())
    assert status == 0
    assert stored == {"format": "seawall-audit", "version": 2, **json.loads(printed)}
    result = seawall.audit(seawall.load(run), "sample", ["4/255", "8/255"], n=40, progress=False)
    for field in "clean_accuracy", "robust_accuracy", "reliable", "findings":
        assert stored[field] == getattr(result, field)
    assert torch.equal(seawall.load_audit(out).adversarial, result.adversarial)
    assert sorted(path.name for path in out.iterdir()) == ["examples.safetensors", "report.html", "result.json"]
    page = (out / "report.html").read_text()
    for part in "Accuracy against eps", "Accuracy per class", "Ankle boot", "wrong bits per image", "Counterexamples":
        assert part in page
    assert not re.search(r"(src|href)=\"(?!data:)", page)


def test_an_audit_is_reused_and_never_overwritten(cli, cnn_run, ecoc_run, tmp_path):
    options = "--data", "sample", "--out", tmp_path / "audit", "--n", 20, "--effort", "quick"
    first = cli("audit", cnn_run, "--eps", 0.06, *options)
    assert cli("audit", cnn_run, "--eps", 0.06, *options)[:2] == first[:2]
    for model, eps, difference in (cnn_run, 0.05, "eps"), (ecoc_run, 0.06, "weights"):
        status, _, message = cli("audit", model, "--eps", eps, *options)
        assert status == 2
        assert f"differs in: {difference}" in message


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train ecco --data sample --out {out}", "Did you mean 'ecoc'"),
        ("train ecoc --data sample --out {out} --set bits", "key=value"),
        ("train ecoc --data sample --out {out} --epochs 0", "positive"),
        ("audit {run} --data sample --eps 8 --out {out}", "8/255"),
        ("audit {run} --data sample --eps 0,03 --out {out}", "ambiguous"),
        ("audit {run} --data sample --eps 0.03 --out {run}", "not empty"),
        ("audit {out} --data sample --eps 0.03 --out {out}", "no model at"),
        ("audit {run} --data sample --eps 0.03 --out {out} --device abacus", "abacus"),
        ("predict {run} {out}", "does not exist"),
        ("codes --thresholds 9,3,3", "Plotkin"),
        ("codes --thresholds 9,3", "three whole numbers"),
        ("recipes ecco", "Did you mean 'ecoc'"),
    ],
)
def test_bad_input_is_one_message_and_status_two(cli, cnn_run, tmp_path, line, message):
    status, printed, error = cli(*(word.format(run=cnn_run, out=tmp_path / "out") for word in line.split()))
    assert (status, printed, error.count("\n")) == (2, "", 1)
    assert message in error
    assert not list(tmp_path.iterdir())


def test_predict_names_the_models_classes(cli, cnn_run, cnn, tmp_path):
    for index, image in enumerate(cnn.x[:5]):
        Image.fromarray((image[0] * 255).round().byte().numpy()).save(tmp_path / f"{index}.png")
    confidence, label = cnn.model(cnn.x[:5]).softmax(1).max(1)
    rows = list(csv.DictReader(io.StringIO(cli("predict", cnn_run, tmp_path)[1])))
    assert [row["class"] for row in rows] == [cnn.model.about.class_names[number] for number in label]
    assert [float(row["confidence"]) for row in rows] == pytest.approx(confidence.tolist(), abs=1e-3)
    assert json.loads(cli("predict", cnn_run, tmp_path / "3.png", "--json")[1])[0]["label"] == label[3]


def test_codes_writes_a_matrix_that_it_can_read(cli, tmp_path):
    status, printed, _ = cli("codes", "--classes", 4, "--bits", 7, "--out", tmp_path / "code.csv")
    assert status == 0
    assert "rows 4" in printed
    assert cli("codes", "--check", tmp_path / "code.csv")[1:] == ((tmp_path / "code.csv").read_text(), printed)


def test_recipes_lists_each_recipe_and_its_settings(cli):
    assert [line.split()[0] for line in cli("recipes")[1].splitlines()] == list(registry().recipes)
    assert re.search(r"epochs +1000\n", cli("recipes", "ecoc", "--paper", "--data", "cifar10")[1])


def test_the_demo_trains_audits_and_reports(cli, tmp_path, monkeypatch):
    overview = demo(tmp_path / "demo", fraction=0.05)[0]
    page = (tmp_path / "demo" / "report.html").read_text()
    assert [row[0] for row in overview.rows] == [name for name, *_ in MODELS]
    assert all(
        f"<summary>{row[0]}</summary>" in page and f"Robust accuracy<b>{row[2]}" in page for row in overview.rows
    )
    assert demo(tmp_path / "demo", fraction=0.05)[0] == overview
    monkeypatch.setattr("seawall.api.demo.demo", lambda *_: [overview])
    printed = cli("demo", "--out", tmp_path / "demo")[1].split()
    certified = next(row for row in overview.rows if row[0] == "certified CNN")
    assert " ".join([*certified[:2], certified[-1], certified[2]]) in " ".join(printed)
