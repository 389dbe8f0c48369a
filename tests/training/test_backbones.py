"""Starting from a trained network."""

import pytest
import torch
from torch import nn
from training_helpers import assert_same_weights, interrupted

import seawall
from seawall.nets.enlarge import Enlarge
from seawall.training.optimiser import Optimiser, Schedule

timm = pytest.importorskip("timm")


@pytest.fixture
def library_network(tmp_path):
    """One of timm's smallest networks, with weights from a file."""

    def load(name):
        torch.save(timm.create_model(name).state_dict(), tmp_path / "weights.pt")
        return seawall.load(f"timm:{name}", weights=tmp_path / "weights.pt")

    return load


def images(height, width):
    generator = torch.Generator().manual_seed(0)
    return torch.rand(40, 3, height, width, generator=generator), torch.arange(40) % 2


def harden(backbone, data, out=None, **options):
    return seawall.train("trades", data, out, epochs=0.5, eps="4/255", backbone=backbone, progress=False, **options)


def enlargements(model):
    return [part.size for part in model.modules() if isinstance(part, Enlarge)]


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("test_resnet", (16, 32), [(48, 96)]),
        ("test_resnet", (100, 100), []),
        ("test_vit3", (32, 32), [(160, 160)]),
        ("test_vit3", (160, 160), []),
    ],
)
def test_small_images_are_enlarged_inside_a_run_that_loads_again(library_network, tmp_path, name, shape, expected):
    data = images(*shape)
    model = harden(library_network(name), data, tmp_path / "run")
    assert enlargements(model) == expected
    loaded = seawall.load(tmp_path / "run")
    assert loaded.about.shape == (3, *shape)
    assert torch.equal(loaded(data[0]), model(data[0]))


def test_enlarging_can_be_turned_off(library_network):
    assert enlargements(harden(library_network("test_resnet"), images(32, 32), enlarge=False)) == []


def test_a_run_with_relative_rates_resumes_to_the_same_weights(library_network, tmp_path):
    backbone, data, options = library_network("test_resnet"), images(16, 16), {"settings": {"batch_size": 3}}
    with interrupted():
        harden(backbone, data, tmp_path / "run", **options)
    resumed = harden(backbone, data, tmp_path / "run", **options)
    assert resumed.about.plan.settings["relative_rates"]
    assert_same_weights(resumed, harden(backbone, data, **options))


@pytest.mark.parametrize("muon_lr", [0, 0.01])
def test_relative_rates_move_small_and_large_weights_by_the_same_share(muon_lr):
    def share_moved(size):
        torch.manual_seed(0)
        layer, last = nn.Parameter(size * torch.randn(16, 64)), nn.Parameter(torch.ones(2, 16))
        before, layer.grad = layer.detach().clone(), torch.randn(16, 64)
        schedule = Schedule(1, 1, 0.01, muon_lr, curve=((0, 1), (1, 1)), relative_rates=True)
        Optimiser({"layer": layer, "last": last}, schedule).step(0, 1)
        return float((layer.detach() - before).norm() / before.norm())

    assert share_moved(0.02) == pytest.approx(share_moved(0.2), rel=0.01)
    assert share_moved(0.2) == pytest.approx(0.01, rel=0.3)
