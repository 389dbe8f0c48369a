"""The ledger keeps two bounds on each image's distance from an error, and drops no break."""

import pytest
import torch
from oracle import Case, linear_case
from torch import nn

from seawall.auditing.ledger import Ledger
from seawall.threats.catalogue import make_threat


@pytest.fixture
def ledger():
    """Two images of one pixel at 0.4. The model errs past 0.5."""
    origin = torch.full((2, 1, 1, 1), 0.4)

    def judge(x):
        return torch.cat([0.5 - x.flatten(1), x.flatten(1) - 0.5], 1)

    return Ledger(origin, torch.tensor([0, 0]), judge(origin), judge, logits=lambda scores: scores, depth=1e-6)


def submit(ledger, eps, *values):
    return ledger.submit(make_threat("linf", eps), torch.arange(2), torch.tensor(values).view(2, 1, 1, 1)).tolist()


def test_the_upper_bound_is_the_nearest_counterexample(ledger):
    assert submit(ledger, 0.4, 0.8, 0.45) == [True, False]
    assert submit(ledger, 0.4, 0.6, 0.9) == [True, False]
    submit(ledger, 0.4, 0.7, torch.nan)
    assert ledger.upper.tolist() == pytest.approx([0.2, torch.inf])


def test_a_proved_image_is_decided_and_bounds_that_cross_raise(ledger):
    ledger.prove(torch.tensor([0]), 0.2)
    assert ledger.undecided(make_threat("linf", 0.2)).tolist() == [False, True]
    with pytest.raises(AssertionError, match="within their proved radius"):
        submit(ledger, 0.2, 0.55, 0.4)


def test_a_point_that_rounding_left_outside_is_projected_again(ledger):
    assert submit(ledger, 0.1003, 0.4 + 0.1003 + 5e-6, 0.4 + 0.1003 + 1e-3) == [True, False]
    assert ledger.upper[0] <= 0.1003 + 1e-6


@pytest.mark.parametrize("shape", [(3, 224, 224), (3, 384, 384)])
def test_no_break_is_dropped_at_full_size_with_weights_of_equal_size(shape):
    case = linear_case(2, count=6, shape=shape)
    layer, case.x = case.model[1], 0.1 + 0.8 * case.x
    layer.weight.data = torch.stack([layer.weight[0].sign(), -layer.weight[0].sign()]).detach() / 100
    scores = nn.functional.linear(case.x.flatten(1), layer.weight).detach()
    layer.bias.data = -scores.mean(0)
    case.y = case.model(case.x).argmax(1)
    result = Case(case.model, case.x, case.y).audit(norm="l2", eps=3, effort="quick")
    assert result.robust_accuracy == 0
    assert (result.adversarial.double() - case.x).flatten(1).norm(dim=1).max() <= 3 + 1e-6


def test_each_eps_has_its_own_counts_and_its_own_eight_bit_counterexamples(case):
    radii = [0.6 / 255, 2 / 255, 2.9 / 255, 6 / 255]
    result = case.audit(eps=radii)
    for point, threat in zip(result.curve, result.evidence.threats, strict=True):
        on_grid = int(point.eps * 255 + 1e-6) / 255
        assert point.float_only_breaks == (case.robust(eps=on_grid) & ~case.robust(eps=point.eps)).sum()
        shown = result.attacked_images(torch.arange(100), threat)
        assert threat.contains(case.x, shown).all()
        assert torch.equal(case.model(shown).argmax(1) == case.y, case.robust(eps=point.eps))
    assert result.float_only_breaks == 0 < result.curve[0].float_only_breaks
