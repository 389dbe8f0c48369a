"""Images, labels and budgets, as users give them."""

import io

import numpy as np
import pytest
import torch
from conftest import run_within_3_gigabytes, write_photos
from oracle import EPS, Case, assert_valid, linear_case
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import seawall
from seawall.auditing import runner

FORMS = {
    "uint8": lambda x, y: ((x * 255).round().byte(), y),
    "numpy": lambda x, y: (x.numpy(), y.numpy()),
    "no channel axis": lambda x, y: (x[:, 0], y),
    "channels last": lambda x, y: (x.permute(0, 2, 3, 1).numpy(), y),
    "list of labels": lambda x, y: (x, y.tolist()),
    "column of labels": lambda x, y: (x, y[:, None].int()),
    "one-hot labels": lambda x, y: (x, nn.functional.one_hot(y).float()),
    "tracked": lambda x, y: (x.clone().requires_grad_(), y),
    "dataset": TensorDataset,
    "loader": lambda x, y: DataLoader(TensorDataset(x, y), batch_size=7),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_the_data_gives_the_same_result(case, form):
    result = seawall.audit(case.model, FORMS[form](case.x, case.y), EPS["linf"], progress=False)
    assert torch.equal(result.adversarial, case.audit().adversarial)


def test_normalised_pixels_are_refused_with_their_range(case):
    with pytest.raises(seawall.InputError, match=r"from -2 to 2\..*mean and std"):
        Case(case.model, (case.x - 0.5) / 0.25, case.y).audit()


def test_a_rounding_error_below_zero_is_accepted(case):
    case.x[case.x == 0] = -3e-8
    assert torch.equal(case.audit().robust, case.robust())


def test_mean_and_std_keep_eps_in_pixels():
    case = linear_case(shape=(3, 5, 5))
    mean, std = torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1), torch.tensor([0.2, 0.3, 0.1]).view(3, 1, 1)
    result = case.audit(lambda z: case.model(z * std + mean), mean=[0.4, 0.5, 0.6], std=(0.2, 0.3, 0.1))
    assert result.clean_accuracy == 0.9
    assert torch.equal(result.robust, case.robust())


def test_accuracy_near_chance_gets_a_hint(case):
    result = Case(case.model, case.x, case.y.roll(1)).audit()
    assert any("preprocessing" in finding and "class order" in finding for finding in result.findings)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("shape", [(1, 8, 200), (3, 40, 2), (1, 1, 30), (2, 3, 3)])
def test_any_image_shape_gives_valid_examples(shape, norm):
    case = linear_case(count=30, shape=shape)
    result = case.audit(norm=norm)
    assert_valid(result, case.model, case.x, case.y)
    assert torch.equal(result.robust, case.robust(norm))


MISTAKES = {
    "Label 7 is out of range: the model has 5": lambda x, y: {"data": (x, y.clamp(max=0) + 7)},
    "Label -1 is out of range": lambda x, y: {"data": (x, y - 1)},
    "no images": lambda x, y: {"data": (x[:0], y[:0])},
    "100 images, but 99 labels": lambda x, y: {"data": (x, y[1:])},
    "NaN": lambda x, y: {"data": (x * torch.nan, y)},
    "failed on images of 1 x 4 x 8": lambda x, y: {"data": (x[:, :, :4], y)},
    "Did you mean 8/255": lambda x, y: {"eps": 8},
    "not negative": lambda x, y: {"eps": -0.1},
    "a fraction such as 8/255": lambda x, y: {"eps": "small"},
    "Did you mean 'linf'": lambda x, y: {"norm": "inf"},
    "Did you mean 'thorough'": lambda x, y: {"effort": "through"},
    "Did you mean 'fashion-mnist'": lambda x, y: {"data": "fashionmnist"},
    "n must be a positive": lambda x, y: {"n": 0},
    "n must be a whole": lambda x, y: {"n": 2.5},
    "mean and std together": lambda x, y: {"mean": 0.5},
    "one for each of the 1 channels": lambda x, y: {"mean": [0.5] * 2, "std": [0.2] * 2},
    "Device 'abacus'": lambda x, y: {"device": "abacus"},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(case, message):
    with pytest.raises(seawall.InputError, match=message):
        seawall.audit(case.model, **{"data": (case.x, case.y), "eps": 0.01, **MISTAKES[message](case.x, case.y)})


def test_eps_zero_gives_the_clean_accuracy(case):
    result = case.audit(eps=0)
    assert result.robust_accuracy == result.clean_accuracy == 0.9


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_several_eps_values_share_work_and_give_the_exact_curve(case, norm):
    radii = [factor * EPS[norm] for factor in (2, 0, 0.5, 1)]
    result = case.audit(norm=norm, eps=radii)
    assert [point.eps for point in result.curve] == sorted(radii)
    for point in result.curve:
        assert point.robust_accuracy == int(case.robust(norm, point.eps).sum()) / 100
    assert result.robust_accuracy == result.curve[-1].robust_accuracy
    assert result.passes < sum(case.audit(norm=norm, eps=eps).passes for eps in radii)


@pytest.mark.parametrize("survivors", [0, 1])
def test_one_survivor_or_none_gives_a_correct_report(case, survivors, tmp_path):
    rows = torch.cat([(~case.robust()).nonzero()[:19, 0], case.robust().nonzero()[:survivors, 0]])
    result = Case(case.model, case.x[rows], case.y[rows]).audit(out=tmp_path / "audit")
    assert result.robust.tolist() == [False] * 19 + [True] * survivors
    assert result.reliable
    assert f"Robust accuracy<b>{5.0 * survivors}%" in (tmp_path / "audit" / "report.html").read_text()


def test_a_single_image_can_be_audited(case):
    for row in 0, int(case.robust().nonzero()[0]):
        result = Case(case.model, case.x[row : row + 1], case.y[row : row + 1]).audit()
        assert result.robust.tolist() == [bool(case.robust()[row])]


def test_the_same_seed_gives_the_same_result(cnn):
    first = cnn.audit(eps=0.06, seed=3)
    torch.rand(5)
    assert torch.equal(cnn.audit(eps=0.06, seed=3).adversarial, first.adversarial)


def through_png(pixels):
    file = io.BytesIO()
    Image.fromarray((pixels[0] * 255).round().byte().numpy()).save(file, "png")
    return torch.from_numpy(np.array(Image.open(file)))[None] / 255


@pytest.mark.parametrize(("norm", "eps"), [("linf", 3 / 255), ("linf", 1.9 / 255), ("l2", 0.08)])
def test_examples_survive_a_png_file_or_are_counted_apart(case, norm, eps):
    result = case.audit(norm=norm, eps=eps)
    saved = torch.stack([through_png(image) for image in result.adversarial[result.eight_bit]])
    change = (saved - case.x[result.eight_bit]).flatten(1)
    assert change.norm(p=torch.inf if norm == "linf" else 2, dim=1).max() <= eps + 1e-6
    assert (case.model(saved).argmax(1) != case.y[result.eight_bit]).all()
    assert result.float_only_breaks == result.broken.sum() - len(saved)
    if norm == "linf":
        assert result.float_only_breaks == (case.robust(norm, int(eps * 255 + 1e-6) / 255) & ~result.robust).sum()


def test_a_time_budget_ends_with_a_valid_result_that_says_so(cnn):
    result = cnn.audit(eps=0.06, effort="thorough", minutes=1e-4)
    assert result.cut_short
    assert not result.reliable
    assert any("cut short" in finding for finding in result.findings)
    assert_valid(result, cnn.model, cnn.x, cnn.y)


def test_blocks_of_images_give_the_same_answer(case, monkeypatch):
    monkeypatch.setattr(runner, "LARGEST_BLOCK", 33)
    assert torch.equal(case.audit().robust, case.robust())


def test_a_sample_is_drawn_from_the_whole_set(case):
    order = case.y.argsort()
    result = Case(case.model, case.x[order], case.y[order]).audit(n=30)
    assert result.images == 30
    assert len(result.labels.unique()) == 5


def test_the_interval_is_the_exact_binomial_one(case):
    rows = torch.cat([(~case.robust()).nonzero()[:7, 0], case.robust().nonzero()[:3, 0]])
    assert Case(case.model, case.x[rows], case.y[rows]).audit().interval == pytest.approx((0.0667, 0.6525), abs=1e-4)


def test_258_images_of_1024_pixels_are_audited_within_3_gigabytes(tmp_path):
    write_photos(tmp_path / "photos", {"cat": 129, "dog": 129})
    layers = "nn.AvgPool2d(64), nn.Flatten(), nn.Linear(768, 2)"
    (tmp_path / "m.py").write_text(f"from torch import nn\nbuild = nn.Sequential({layers})")
    options = "--data", "photos", "--size", "1024", "--eps", "0", "--out", "audit"
    run_within_3_gigabytes(tmp_path, "audit", "m.py:build", *options)
    assert seawall.load_audit(tmp_path / "audit").identity.shape == (3, 1024, 1024)
