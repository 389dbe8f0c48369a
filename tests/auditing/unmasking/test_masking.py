"""Hiding the gradients does not raise the figure."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from oracle import Wrapped, assert_valid
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import seawall
from seawall.data.sources import load_test
from seawall.nets import compact
from seawall.nets.normalise import Normalise

EPS = 16 / 255


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def through_numpy(x):
    return torch.from_numpy(x.detach().numpy().copy())


def without_grad(model):
    def forward(x):
        with torch.no_grad():
            return model(x)

    return forward


def inside(step):
    """Put a step after the network's second activation."""

    def wrap(model):
        normalise, body = model
        return nn.Sequential(normalise, body[:4], Wrapped(body[4:], before=step))

    return wrap


def before(step):
    return lambda model: Wrapped(model, before=step)


def after(step):
    return lambda model: Wrapped(model, after=step)


HIDERS = {
    "rounding": before(lambda x: (x * 255).round() / 255),
    "cast to bytes": before(lambda x: (x * 255 + 0.5).to(torch.uint8).float() / 255),
    "detach": before(lambda x: x.detach()),
    "numpy": before(through_numpy),
    "reversed gradient": before(Reversed.apply),
    "ripple": before(lambda x: x + 1e-4 * torch.sin(1e6 * x)),
    "rounding inside": inside(lambda h: (h * 1024).round() / 1024),
    "detach inside": inside(lambda h: h.detach()),
    "numpy inside": inside(through_numpy),
    "detached scores": after(lambda z: z.detach()),
    "numpy scores": after(through_numpy),
    "saturated softmax": after(lambda z: (1e4 * z).softmax(1)),
    "one-hot": after(lambda z: nn.functional.one_hot(z.argmax(1), 10).float()),
    "no_grad": without_grad,
}


@pytest.fixture(scope="module")
def bare(cnn_run, sample):
    return seawall.audit(seawall.load(cnn_run), sample, EPS, progress=False)


@pytest.mark.parametrize("hider", HIDERS)
def test_a_wrapper_ends_within_a_point_of_the_bare_model(cnn, bare, hider):
    model = HIDERS[hider](cnn.model)
    result = cnn.audit(model, eps=EPS)
    assert result.robust.sum() <= bare.robust.sum() + 1
    assert result.findings
    assert_valid(result, model, cnn.x, cnn.y)


def jpeg(x):
    def compress(image):
        file = io.BytesIO()
        Image.fromarray(image).save(file, "jpeg", quality=90)
        return np.asarray(Image.open(file))

    images = (x[:, 0] * 255).round().byte().numpy()
    return torch.from_numpy(np.stack([compress(image) for image in images]))[:, None] / 255


def test_jpeg_is_broken_almost_as_far_and_the_doubt_is_stated(cnn, bare):
    result = cnn.audit(Wrapped(cnn.model, before=jpeg), eps=EPS)
    assert result.robust.sum() <= bare.robust.sum() + 3
    assert not result.reliable
    assert any("taken as the identity" in finding for finding in result.findings)


def opaque(case):
    """Computed outside torch, so there is nothing to look behind."""
    weight, bias = (part.detach().numpy() for part in case.model[1].parameters())
    return lambda x: x.detach().numpy().reshape(len(x), -1) @ weight.T + bias


def test_a_black_box_is_attacked_through_a_substitute_and_flagged(case):
    result = case.audit(opaque(case))
    assert result.robust.sum() <= case.robust().sum() + 2
    assert not result.reliable
    assert any("substitute" in finding for finding in result.findings)


def test_a_surrogate_guides_even_where_it_is_not_fooled(case):
    def overconfident(x):
        scores = case.model(x)
        return scores + 100 * nn.functional.one_hot(scores.argmax(1), 5)

    result = case.audit(opaque(case), surrogates=[overconfident])
    assert torch.equal(result.robust, case.robust())
    assert any("surrogate 1" in finding for finding in result.findings)


def test_a_surrogate_for_another_task_is_refused(case):
    with pytest.raises(seawall.InputError, match="surrogate has 3 classes"):
        case.audit(surrogates=[lambda x: case.model(x)[:, :3]])


def test_a_randomised_model_is_found_and_scored_on_fresh_draws(case):
    noisy = Wrapped(case.model, before=lambda x: x + 0.02 * torch.randn_like(x))
    result = case.audit(noisy)
    assert any("randomised" in finding for finding in result.findings)
    torch.manual_seed(1)
    again = torch.stack([noisy(result.adversarial).argmax(1) == case.y for _ in range(50)])
    assert again[:, result.broken].float().mean() < 0.35
    assert result.robust_accuracy == pytest.approx(float(case.robust().float().mean()), abs=0.06)


def test_surviving_any_change_is_a_finding(case):
    """A model that reads the image's label from a table of the test images cannot be moved by small steps."""
    table = case.x.flatten(1).numpy()

    def nearest(x):
        distances = np.square(x.detach().numpy().reshape(len(x), 1, -1) - table).sum(2)
        return np.eye(5, dtype=np.float32)[case.y.numpy()[distances.argmin(1)]]

    result = case.audit(nearest, effort="quick")
    assert not result.reliable


def test_a_target_that_starts_flat_is_still_pursued():
    """A CNN from two epochs of `pgd-at` at Linf 0.1. In L2, its shoes turn into bags, but not at the first step."""
    model = nn.Sequential(Normalise(0, 1), compact.cnn((1, 28, 28), 10, width=0.5))
    model.load_state_dict(load_file(Path(__file__).parents[1] / "search" / "buried_targets.safetensors"))
    x, y = load_test("sample").batch()
    shoes = (y == 7).nonzero()[:40, 0]
    standard, thorough = (
        seawall.audit(model, (x[shoes], y[shoes]), 1.5, "l2", effort).robust.sum()
        for effort in ("standard", "thorough")
    )
    assert standard <= thorough + 1
