"""A randomised model's figure is its expected accuracy under attack."""

import random

import numpy as np
import pytest
import torch
from oracle import Case, Wrapped, linear_case
from torch import nn
from torch.special import ndtr

from seawall.auditing.statistics import expected_accuracy
from seawall.runtime.seeds import stream

NOISES = {
    "torch": torch.randn_like,
    "numpy": lambda z: torch.from_numpy(np.random.standard_normal(z.shape)).float(),
    "its own generator": lambda z, own=stream(5): torch.randn(z.shape, generator=own),  # noqa: B008
}


def expected(case, spread, norm="linf", eps=None):
    return float(ndtr(case.worst_lead(norm, eps) / spread).mean())


@pytest.mark.parametrize(
    ("source", "norm", "eps"), [("torch", "linf", 1e-5), ("numpy", "l2", 0.2), ("its own generator", "linf", 0.02)]
)
def test_noisy_scores_get_their_expected_accuracy(source, norm, eps):
    case = linear_case(2)
    result = case.audit(Wrapped(case.model, after=lambda z: z + 3 * NOISES[source](z)), norm, eps)
    assert result.robust_accuracy == pytest.approx(expected(case, 3 * 2**0.5, norm, eps), abs=0.012)
    assert result.clean_accuracy == pytest.approx(expected(case, 3 * 2**0.5, norm, 0), abs=0.012)
    assert (result.reliable, result.draws) == (True, 200)
    assert any("expected accuracy" in finding for finding in result.findings)


@pytest.mark.parametrize("seed", range(2))
def test_one_draw_for_a_whole_call_does_not_decide_the_figure(case, seed):
    result = case.audit(lambda x: case.model(x.flip(3) if random.random() < 0.25 else x), seed=seed, effort="quick")

    def truth(x):
        return sum(
            share * float((case.model(z).argmax(1) == case.y).float().mean())
            for share, z in ((0.75, x), (0.25, x.flip(3)))
        )

    assert result.clean_accuracy == pytest.approx(truth(case.x), abs=0.03)
    assert result.robust_accuracy == pytest.approx(truth(result.adversarial), abs=0.03)
    mirrored = Case(case.model, case.x.flip(3), case.y)
    least = 0.75 * case.robust().float().mean() + 0.25 * mirrored.robust().float().mean()
    assert least - 0.03 <= result.robust_accuracy <= least + 0.05


def test_a_rare_draw_is_found(case):
    assert case.audit(lambda x: case.model(x.flip(3) if torch.rand(()) < 0.02 else x), eps=0).draws


def test_a_random_resize_and_pad_is_found_and_attacked(cnn):
    def shrunk(x):
        side = random.randint(24, 28)
        top, left = (random.randint(0, 28 - side) for _ in range(2))
        return nn.functional.pad(nn.functional.interpolate(x, side), (left, 28 - side - left, top, 28 - side - top))

    model = Wrapped(cnn.model, before=shrunk)
    result = Case(model, cnn.x[:8], cnn.y[:8]).audit(eps=0.1, effort="quick")
    again = torch.stack([model(result.adversarial).argmax(1) == cnn.y[:8] for _ in range(300)]).float().mean()
    assert result.robust_accuracy == pytest.approx(float(again), abs=0.04)
    assert result.robust_accuracy < result.clean_accuracy - 0.1


VOTES = {
    "copies first": lambda vote, x: vote(x.repeat(9, 1, 1, 1)).view(9, len(x), 2).mean(0),
    "images first": lambda vote, x: vote(x.repeat_interleave(9, 0)).view(len(x), 9, 2).sum(1),
    "a loop": lambda vote, x: sum(vote(x) for _ in range(9)),
}


@pytest.mark.parametrize("form", VOTES)
def test_noisy_copies_that_vote_get_the_truth(form):
    case = linear_case(2, count=24)

    def vote(x):
        return nn.functional.one_hot(case.model(x + 0.05 * torch.randn_like(x)).argmax(1), 2).float()

    result = case.audit(lambda x: VOTES[form](vote, x), eps=0.02, effort="quick")
    one = ndtr(case.worst_lead(eps=0.02) / (0.05 * case.model[1].weight.diff(dim=0).norm().detach()))
    truth = torch.distributions.Binomial(9, one[:, None]).log_prob(torch.arange(5.0, 10)).exp().sum(1).mean()
    assert result.robust_accuracy == pytest.approx(float(truth), abs=0.02)


def test_a_curve_never_rises():
    case, radii = linear_case(2, count=30), [0, 1e-6, 2e-6, 0.03]
    result = case.audit(
        Wrapped(case.model, after=lambda z: z + NOISES["its own generator"](z)), eps=radii, effort="quick"
    )
    accuracies = [result.clean_accuracy, *(point.robust_accuracy for point in result.curve)]
    assert accuracies == sorted(accuracies, reverse=True)
    assert accuracies[-1] == pytest.approx(expected(case, 2**0.5, eps=0.03), abs=0.03)


@pytest.mark.parametrize("images", [20, 300])
@pytest.mark.parametrize(("spread", "shared"), [(0.1, False), (5, False), (5, True), (50, True)])
def test_the_interval_covers_the_truth_at_its_stated_rate(images, spread, shared):
    """Each trial draws new images from the oracle's population, and new noise for each image or for each call."""
    leads, generator, covered = linear_case(2, count=4000).worst_lead().float(), stream(0), []
    truth = float(ndtr(leads / spread).mean())
    for _ in range(400):
        sample = leads[torch.randint(len(leads), (images, 1), generator=generator)]
        noise = spread * torch.randn(1 if shared else images, 200, generator=generator)
        low, high = expected_accuracy(sample + noise > 0)[1]
        covered.append(low <= truth <= high)
    assert np.mean(covered) >= 0.93
    assert high - low < 2.5 / images**0.5
