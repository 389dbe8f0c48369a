"""Hiding the gradients does not raise the figure."""

import io

import numpy as np
import pytest
import torch
from oracle import Wrapped, assert_valid, linear_case, status
from PIL import Image
from torch import nn

import seawall
from seawall.auditing import checks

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
    result = cnn.audit(Wrapped(cnn.model, before=jpeg), eps=EPS, effort="quick")
    assert result.robust.sum() <= bare.robust.sum() + 3
    assert not result.reliable
    assert any("taken as the identity" in finding for finding in result.findings)


@pytest.mark.parametrize("step", ["round", "floor"])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_rounding_of_the_pixels_is_turned_against_the_model(step, norm):
    """Each pixel's share of this budget is under a level, so a plain attack would be rounded away."""
    case = linear_case(2, shape=(1, 16, 16))
    eps = 0.6 / 255 if norm == "linf" else 0.6 / 255 * 16
    model = Wrapped(case.model, before=lambda x: getattr(torch, step)(x * 255 + 1e-4) / 255)
    result = case.audit(model, norm, eps)
    slope = case.model[1].weight.detach()[case.y] - case.model[1].weight.detach()[1 - case.y]
    # Rounding down lets a pixel fall by a level for next to nothing, and makes a rise cost a whole one.
    levels = slope.sign().view_as(case.x).clamp(min=0 if step == "floor" else -1)
    assert not (result.robust & (case.model((case.x - levels / 255).clamp(0, 1)).argmax(1) != case.y)).any()
    assert_valid(result, model, case.x, case.y)


def test_rounding_that_swallows_the_attacks_steps_is_not_reliable(case):
    result = case.audit(Wrapped(case.model, before=lambda x: (x * 200).round() / 200), "l2", 0.01, effort="quick")
    assert status(result, checks.GRADIENTS) == "failed"


def test_true_gradients_that_vary_over_a_tiny_distance_are_not_called_wrong(case):
    """As in a network that was trained for proofs, on an image whose blank pixels sit at many ReLUs' corners."""
    result = case.audit(Wrapped(case.model, lambda x: x + torch.sin(6000 * x) / 8000), proofs=False)
    assert (result.robust.tolist(), result.reliable) == (case.robust().tolist(), True)
    assert not any("wrong" in finding for finding in result.findings)
