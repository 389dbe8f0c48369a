"""Other people's models, and what happens after an audit: compare, verify and export."""

import csv
import json
import os
import subprocess
import sys

import onnxruntime
import pytest
import torch
from conftest import write_photos
from safetensors.torch import save_file

import seawall
from seawall.attacks.blur import Blur
from seawall.auditing.statistics import paired_difference
from seawall.data.decoding import read_images

RIVAL = """
from pathlib import Path
from torch import nn

def build():
    Path(__file__).with_name("ran").touch()
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
"""
SHORT = "--data", "sample", "--n", 30, "--effort", "quick"


@pytest.fixture
def rival(tmp_path, sample):
    (tmp_path / "rival.py").write_text(RIVAL)
    means = torch.stack([sample[0][sample[1] == label].mean(0).flatten() for label in range(10)])
    return f"{tmp_path}/rival.py:build", {"1.weight": means, "1.bias": -means.square().sum(1) / 2}


@pytest.fixture(scope="module")
def audited(cnn_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("audits") / "cnn"
    seawall.audit(seawall.load(cnn_run), "sample", [0.06, 0.1], effort="quick", n=30, out=folder, progress=False)
    return folder


def test_weights_load_with_prefixes_or_nested(rival, tmp_path):
    source, weights = rival
    torch.save({"epoch": 3, "state_dict": {f"module.{name}": v for name, v in weights.items()}}, tmp_path / "w.pt")
    save_file(weights, tmp_path / "w.safetensors")
    for name in "w.pt", "w.safetensors":
        torch.testing.assert_close(dict(seawall.load(source, weights=tmp_path / name).state_dict()), weights)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("kind", ["page", "cut off", "pickled", "other model"])
def test_a_bad_weights_file_is_named_and_never_run(rival, kind, tmp_path):
    path = tmp_path / "bad.pt"
    torch.save({"pickled": Trap(tmp_path / "sprung"), "other model": {"a": torch.ones(1)}}.get(kind, rival[1]), path)
    if kind in ("page", "cut off"):
        path.write_bytes(b"<!DOCTYPE html>" if kind == "page" else path.read_bytes()[:3000])
    with pytest.raises(seawall.InputError, match=r"bad\.pt"):
        seawall.load(rival[0], weights=path)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("source", ["torchvision:squeezenet1_1", "timm:test_resnet"])
def test_a_librarys_network_serves_as_ecoc_members(source, tmp_path):
    x, y = torch.rand(12, 1, 32, 32), torch.arange(12) % 2
    settings = {"network": source, "bits": 2, "muon_lr": 0}
    model = seawall.train("ecoc", (x, y), tmp_path / "run", epochs=1, settings=settings, progress=False)
    assert torch.equal(seawall.load(tmp_path / "run")(x), model(x))


def test_a_librarys_network_gets_its_own_normalisation(tmp_path):
    import timm

    bare, x = timm.create_model("test_resnet", num_classes=4).eval(), torch.rand(2, 3, 32, 32)
    torch.save(bare.state_dict(), tmp_path / "w.pt")
    mean, std = (torch.tensor(bare.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    torch.testing.assert_close(seawall.load("timm:test_resnet", weights=tmp_path / "w.pt")(x), bare((x - mean) / std))


def test_compare_pairs_like_audits_and_refuses_others(cli, audited, cnn_run, tmp_path):
    cli("audit", cnn_run, *SHORT, "--eps", 0.1, "--out", tmp_path / "again")
    status, printed, _ = cli("compare", audited, tmp_path / "again", "--out", tmp_path / "table")
    assert status == 0
    assert "within noise" in printed
    assert {path.suffix for path in (tmp_path / "table").iterdir()} == {".md", ".tex", ".csv", ".html", ".pdf"}
    others = {
        "threats differ": ["--eps", 0.05],
        "L2": ["--eps", 0.1, "--norm", "l2"],
        "images": ["--eps", 0.1, "--sample", 1],
    }
    for reason, options in others.items():
        cli("audit", cnn_run, *SHORT, *options, "--out", tmp_path / reason)
        status, _, error = cli("compare", audited, tmp_path / reason)
        assert status == 2
        assert reason in error.partition("because")[2]


def test_a_paired_interval_covers_the_true_difference_when_one_model_never_loses():
    draws = torch.rand(1000, 100, generator=torch.Generator().manual_seed(0))
    intervals = [paired_difference(row < 0.6, row < 0.3)[1] for row in draws]
    assert 0.93 < sum(low <= 0.3 <= high for low, high in intervals) / len(draws) < 0.98


def test_awkward_names_stay_text(cli, tmp_path):
    names = "<script>", "=1+1", "a_b%"
    write_photos(tmp_path / "photos", dict.fromkeys(names, 12))
    seawall.train("simple", tmp_path / "photos", tmp_path / "run", settings={"network": "cnn", "width": 0.2})
    for name in names:
        options = "--data", tmp_path / "photos", "--eps", 0.4, "--save-images"
        assert cli("audit", tmp_path / "run", *options, "--out", tmp_path / name)[0] == 0
    assert cli("compare", *(tmp_path / name for name in names), "--out", tmp_path / "table")[0] == 0
    page = (tmp_path / "table/report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert r"a\_b\%" in (tmp_path / "table/models.tex").read_text()
    tables = (tmp_path / "table/models.csv").read_text(), (tmp_path / "a_b%/images/index.csv").read_text()
    for text in *tables, cli("predict", tmp_path / "run", tmp_path / "photos")[1]:
        assert "'=1+1" in [cell for row in csv.reader(text.splitlines()) for cell in row]


def test_saved_images_are_still_counterexamples(cli, cnn_run, tmp_path):
    cli("audit", cnn_run, *SHORT, "--eps", "24/255", "--out", tmp_path, "--save-images")
    result, files = seawall.load_audit(tmp_path), sorted(tmp_path.glob("images/*/*.png"))
    assert len(files) == result.broken.sum() - result.float_only_breaks > 0
    pixels = read_images(files, (1, 28, 28))
    assert (seawall.load(cnn_run)(pixels / 255).argmax(1) != torch.tensor([int(f.parent.name) for f in files])).all()
    assert (pixels.int() - result.original[[int(file.stem) for file in files]]).abs().max() <= 24


def test_fail_under_has_a_status_for_each_outcome(cli, cnn_run, tmp_path):
    def status(bar, out, *options):
        return cli("audit", cnn_run, *SHORT, "--eps", 0.06, "--out", tmp_path / out, "--fail-under", bar, *options)[0]

    assert [status(0.1, "a"), status(0.99, "a"), status(0.1, "b", "--minutes", 1e-6), status(50, "a")] == [0, 3, 4, 2]


def test_verify_runs_code_only_when_it_is_named_again(cli, rival, tmp_path):
    source, weights = rival
    torch.save(weights, tmp_path / "w.pt")
    options = "--weights", tmp_path / "w.pt", "--mean", 0.01, "--std", 0.9
    assert cli("audit", source, *options, *SHORT, "--eps", 0.06, "--out", tmp_path / "audit")[0] == 0
    (tmp_path / "ran").unlink()
    status, _, error = cli("verify", tmp_path / "audit")
    assert (status, "can run code" in error, (tmp_path / "ran").exists()) == (2, True, False)
    assert cli("verify", tmp_path / "audit", "--model", source)[0] == 0


def test_an_onnx_file_has_the_scores_and_the_names_at_any_batch_size(cli, ecoc_run, sample, tmp_path):
    assert cli("export", ecoc_run, "--out", tmp_path / "model.onnx")[0] == 0
    session, model = onnxruntime.InferenceSession(tmp_path / "model.onnx"), seawall.load(ecoc_run)
    for x in sample[0][:1], sample[0]:
        torch.testing.assert_close(
            torch.tensor(session.run(None, {"pixels": x.numpy()})[0]), model(x), atol=1e-3, rtol=0
        )
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"])[9] == "Ankle boot"
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()
    assert "already exists" in cli("export", ecoc_run, "--out", tmp_path / "model.onnx")[2]


def test_a_program_runs_without_seawall_and_can_be_audited(cnn_run, cnn, tmp_path):
    model = seawall.train("sodef", "sample", backbone=cnn_run, epochs=1, settings={"solver": "dopri5", "time": 0.2})
    seawall.export(model, tmp_path / "model.pt2")
    script = "import sys, torch; sys.modules['seawall'] = None; "
    script += "print(torch.export.load(sys.argv[1]).module()(torch.zeros(5, 1, 28, 28)).shape[0])"
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.pt2"], text=True).strip() == "5"
    shipped, original = (cnn.audit(m, eps=0.06, effort="quick") for m in (seawall.load(tmp_path / "model.pt2"), model))
    assert shipped.class_names == original.class_names
    assert shipped.robust_accuracy == pytest.approx(original.robust_accuracy, abs=0.011)


def test_an_export_is_in_eval_mode_and_its_activations_can_be_blurred(sample, tmp_path):
    model = seawall.train("simple", sample, epochs=1, settings={"network": "resnet", "width": 0.1}).train()
    seawall.export(model, tmp_path / "model.pt2")
    assert model.training
    found, x = [], sample[0][:4].clone().requires_grad_()
    for one in model.eval(), seawall.load(tmp_path / "model.pt2"):
        with Blur(1.0):
            scores = one(x)
        found.append((scores, torch.autograd.grad(scores[:, 0].sum(), x)))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


TWO_HEADS = """
import torch


class TwoHeads(torch.nn.Sequential):
    def forward(self, pixels):
        scores = super().forward(pixels.flatten(1))
        return {"auxiliary": -scores, "main": scores}


def make():
    return TwoHeads(torch.nn.Linear(784, 10))
"""


def test_a_model_with_two_heads_exports_the_named_one_and_is_no_backbone(cli, sample, tmp_path):
    (tmp_path / "two.py").write_text(TWO_HEADS)
    name, file = f"{tmp_path / 'two.py'}:make", tmp_path / "main.pt2"
    line = "export", name, "--size", "1x28x28", "--out", file
    assert "Which is it?" in cli(*line)[2]
    assert cli(*line, "--output", "main")[0] == 0
    torch.testing.assert_close(seawall.load(file)(sample[0]), seawall.load(name)(sample[0])["main"])
    with pytest.raises(seawall.InputError, match="return its class scores alone"):
        seawall.train("sodef", sample, backbone=name)


def test_mean_and_std_work_with_half_precision_weights(rival, sample, tmp_path):
    torch.save(rival[1], tmp_path / "w.pt")
    model = seawall.load(rival[0], weights=tmp_path / "w.pt", mean=0, std=1)
    expected = seawall.audit(model, sample, 0).clean_accuracy
    model[1].bfloat16()
    assert seawall.audit(model, sample, 0).clean_accuracy == pytest.approx(expected, abs=0.05)
