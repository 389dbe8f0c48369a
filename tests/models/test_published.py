"""Models as people ship them. Each is a tiny one of its kind, built here."""

import argparse
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm
import torch
import torchvision
import transformers
from oracle import Wrapped
from PIL import Image
from torch import nn

import seawall
from seawall.data.decoding import read_images
from seawall.runtime.seeds import seeded


@pytest.fixture
def files(tmp_path):
    """Smooth photos of several sizes."""
    (tmp_path / "loose").mkdir()
    for number, size in enumerate([(301, 250), (240, 333), (500, 375), (64, 90)]):
        coarse = np.random.default_rng(number).integers(0, 256, (12, 12, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC).save(tmp_path / f"loose/{number}.jpg")
    return sorted((tmp_path / "loose").iterdir())


def assert_as_published(model, files, expected, tmp_path):
    known = model.about
    torch.testing.assert_close(
        model(read_images(files, known.shape, known.framing) / 255), expected, atol=2e-5, rtol=1e-4
    )
    assert [row.label for row in seawall.predict(model, files, progress=False)] == expected.argmax(1).tolist()
    result = seawall.audit(model, files[0].parent, 0, out=tmp_path / "audit", proofs=False, progress=False)
    assert torch.equal(result.labels, expected.argmax(1))
    assert torch.equal(seawall.load_audit(tmp_path / "audit").original, result.original)


def test_a_timm_model_gets_timms_own_crop(files, tmp_path):
    bare = timm.create_model("test_resnet").eval()
    torch.save(bare.state_dict(), tmp_path / "w.pt")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(bare))
    expected = bare(torch.stack([transform(Image.open(file)) for file in files]))
    assert_as_published(seawall.load("timm:test_resnet", weights=tmp_path / "w.pt"), files, expected, tmp_path)


def test_a_torchvision_model_gets_torchvisions_own_crop(files, tmp_path):
    bare = torchvision.models.squeezenet1_1().eval()
    torch.save(bare.state_dict(), tmp_path / "w.pt")
    transform = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()
    expected = bare(torch.stack([transform(Image.open(file)) for file in files]))
    assert_as_published(seawall.load("torchvision:squeezenet1_1", weights=tmp_path / "w.pt"), files, expected, tmp_path)


PROCESSORS = {
    "cropped": lambda: transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.875),
    "squashed": lambda: transformers.ViTImageProcessor(size={"height": 32, "width": 40}),
    "blue first": lambda: transformers.MobileViTImageProcessor(size={"shortest_edge": 36}, crop_size=32),
}


def save_transformers(folder, processor="cropped", kind=transformers.ResNetForImageClassification):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], id2label=dict(enumerate("abc")))
    with seeded(0):
        bare, processor = kind(config).eval(), PROCESSORS[processor]()
    for part in bare, processor:
        part.save_pretrained(folder)
    return bare, processor


@pytest.mark.parametrize("name", PROCESSORS)
def test_a_hugging_face_folder_brings_its_preprocessing_and_labels(name, files, tmp_path):
    bare, processor = save_transformers(tmp_path / "model", name)
    expected = bare(**processor([Image.open(file) for file in files], return_tensors="pt")).logits
    model = seawall.load(f"hf:{tmp_path / 'model'}" if name == "cropped" else tmp_path / "model")
    assert model.about.class_names == ("a", "b", "c")
    assert_as_published(model, files, expected, tmp_path)


def test_a_hugging_face_model_runs_no_code_of_its_own_and_must_be_a_classifier(tmp_path):
    save_transformers(tmp_path / "bare", kind=transformers.ResNetModel)
    with pytest.raises(seawall.InputError, match="no trained classifier"):
        seawall.load(tmp_path / "bare")
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.A", "AutoModelForImageClassification": "mine.B"}}
    (tmp_path / "bare/config.json").write_text(json.dumps(config))
    (tmp_path / "bare/mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(seawall.InputError, match="code of its own"):
        seawall.load(tmp_path / "bare")
    assert not (tmp_path / "ran").exists()


def test_our_onnx_export_gets_the_figure_of_its_weights(cli, cnn, tmp_path):
    seawall.export(cnn.model, tmp_path / "model.onnx")
    model = seawall.load(tmp_path / "model.onnx")
    ours, theirs = cnn.audit(model, eps=0.1, proofs=True), cnn.audit(eps=0.1)
    assert (ours.robust.sum(), ours.reliable, ours.class_names) == (theirs.robust.sum(), True, theirs.class_names)
    assert ours.certified is None
    model.copy.forward = lambda _: pytest.fail("a verdict ran the copy")
    assert (model(ours.adversarial).argmax(1) == cnn.y).equal(ours.robust)
    line = "--data", "sample", "--eps", 0.1, "--n", 8, "--effort", "quick", "--out", tmp_path / "audit"
    assert cli("audit", tmp_path / "model.onnx", *line)[0] == 0
    assert "Confirmed" in cli("verify", tmp_path / "audit")[1]


def save_onnx(path, case, batch="batch", channels_last=False, last="Identity", domain=""):
    weight, bias = (part.detach().numpy() for part in case.model[1].parameters())
    make, floats = onnx.helper, onnx.TensorProto.FLOAT
    nodes = [
        make.make_node("Flatten", ["x"], ["flat"]),
        make.make_node("Gemm", ["flat", "w", "b"], ["logits"], transB=1),
        make.make_node(last, ["logits"], ["y"], domain=domain),
    ]
    takes = make.make_tensor_value_info("x", floats, [batch, 8, 8, 1] if channels_last else [batch, 1, 8, 8])
    weights = [onnx.numpy_helper.from_array(weight, "w"), onnx.numpy_helper.from_array(bias, "b")]
    graph = make.make_graph(nodes, "linear", [takes], [make.make_tensor_value_info("y", floats, [batch, 5])], weights)
    sets = [make.make_opsetid("", 17), *([make.make_opsetid(domain, 1)] if domain else [])]
    onnx.save(make.make_model(graph, opset_imports=sets, ir_version=9), path)
    return seawall.load(path)


@pytest.mark.parametrize("options", [{"batch": 1}, {"batch": 8}, {"channels_last": True}, {"last": "Softmax"}])
def test_an_onnx_file_from_elsewhere_gets_the_closed_form(options, case, tmp_path):
    result = case.audit(save_onnx(tmp_path / "model.onnx", case, **options), effort="quick")
    assert torch.equal(result.robust, case.robust())
    assert result.reliable


def test_an_operator_that_cannot_be_converted_is_named(case, tmp_path):
    model = save_onnx(tmp_path / "model.onnx", case, last="QuickGelu", domain="com.microsoft")
    result = case.audit(model, effort="quick", n=20)
    assert "QuickGelu" in " ".join(result.findings)
    assert result.broken.any()
    assert not result.reliable
    (tmp_path / "page.onnx").write_text("<html>")
    with pytest.raises(seawall.InputError, match="cannot open"):
        seawall.load(tmp_path / "page.onnx")


def test_an_exported_program_names_no_device(cnn, tmp_path):
    seawall.export(cnn.model, tmp_path / "model.pt2")
    assert seawall.load(tmp_path / "model.pt2").to("meta")(cnn.x.to("meta")).shape == (100, 10)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_training_checkpoint_loads_and_runs_no_code(tmp_path):
    bare, x = timm.create_model("test_resnet", num_classes=4).eval(), torch.rand(2, 3, 32, 32)
    extras = {"args": argparse.Namespace(lr=0.1, output=Path("runs")), "metric": np.float64(0.7), "seen": np.arange(3)}
    torch.save(bare.state_dict(), tmp_path / "plain.pt")
    torch.save({"state_dict": bare.state_dict(), "hook": Trap(tmp_path / "ran"), **extras}, tmp_path / "last.pth.tar")
    plain, whole = (seawall.load("timm:test_resnet", weights=tmp_path / name) for name in ("plain.pt", "last.pth.tar"))
    assert torch.equal(whole(x), plain(x))
    assert not (tmp_path / "ran").exists()


def test_torchvisions_old_densenet_names_load(tmp_path):
    build = "import torchvision\nbuild = lambda: torchvision.models.DenseNet(4, (1,), 8, num_classes=3)\n"
    (tmp_path / "net.py").write_text(build)
    weights = seawall.load(f"{tmp_path}/net.py:build").state_dict()
    old = {
        name.replace("layer1.norm", "layer1.norm.").replace("layer1.conv", "layer1.conv."): 1 + v
        for name, v in weights.items()
    }
    torch.save(old, tmp_path / "old.pth")
    loaded = seawall.load(f"{tmp_path}/net.py:build", weights=tmp_path / "old.pth").state_dict()
    assert all(torch.equal(loaded[name], 1 + value) for name, value in weights.items())


def test_a_hardened_backbone_loads_back_into_its_own_class(case, tmp_path):
    mine = Wrapped(nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 5)))
    seawall.train("pgd-at", (case.x, case.y), tmp_path / "run", eps=0.01, epochs=1, backbone=mine, progress=False)
    hardened = seawall.load(tmp_path / "run", backbone=mine)
    seawall.export(hardened, tmp_path / "hardened.pt")
    assert not torch.equal(mine(case.x), hardened(case.x))
    mine.load_state_dict(torch.load(tmp_path / "hardened.pt"))
    assert torch.equal(mine(case.x), hardened(case.x))


def test_a_hardened_library_network_says_what_goes_before_it(photos, capsys, tmp_path):
    bare = timm.create_model("test_resnet")
    torch.save(bare.state_dict(), tmp_path / "w.pt")
    backbone = seawall.load("timm:test_resnet", weights=tmp_path / "w.pt")
    hardened = seawall.train("simple", photos, epochs=0.5, backbone=backbone, size=(3, 16, 16), progress=False)
    seawall.export(hardened, tmp_path / "hardened.safetensors")
    assert "enlarge each image to (96, 96)" in capsys.readouterr().err
    x, again = torch.rand(2, 3, 16, 16), seawall.load("timm:test_resnet", weights=tmp_path / "hardened.safetensors")
    torch.testing.assert_close(again(nn.functional.interpolate(x, 96, mode="bilinear")), hardened(x))
