"""Surrogates, offered guides and substitutes add to the search. They clear a doubt only by evidence."""

import copy
import warnings

import pytest
import torch
from oracle import Case, Wrapped, linear_case, opaque, status
from torch import nn
from torch.utils.checkpoint import checkpoint

import seawall
from seawall.auditing import checks
from seawall.data.sources import load_test
from seawall.runtime.seeds import seeded, stream


def imperfect(case, error):
    surrogate = copy.deepcopy(case.model)
    weight = surrogate[1].weight.data
    weight += error * weight.std() * torch.randn(weight.shape, generator=stream(1))
    return surrogate


def test_a_black_box_with_scores_is_attacked_through_a_substitute_and_flagged(case):
    result = case.audit(opaque(case), effort="quick")
    assert torch.equal(result.robust, case.robust())
    assert not result.reliable
    assert any("substitute" in finding for finding in result.findings)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_labels_alone_get_close_and_an_imperfect_surrogate_clears_no_doubt(case, norm):
    result = case.audit(opaque(case, one_hot=True), norm, surrogates=[imperfect(case, 0.3)])
    assert result.robust.sum() <= case.robust(norm).sum() + 3
    assert status(result, checks.GRADIENTS) == "failed"


def test_a_surrogate_with_the_models_boundary_clears_the_doubt(case):
    result = case.audit(opaque(case, one_hot=True), surrogates=[case.model])
    assert torch.equal(result.robust, case.robust())
    assert result.reliable
    assert any("decision boundary at 24 of 24" in finding for finding in result.findings)


def test_a_surrogate_that_differs_only_where_the_images_do_not_vary_clears_no_doubt(case):
    case.x[:, :, :4] = 0
    case.y, blind = case.model(case.x).argmax(1), copy.deepcopy(case.model)
    blind[1].weight.data[:, :32] = 0
    assert not case.audit(opaque(case, one_hot=True), surrogates=[blind], effort="quick").reliable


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


class Offering(nn.Module):
    def __init__(self, model, guide):
        super().__init__()
        self.model, self.guide = model, guide

    def forward(self, x):
        return self.model(x)

    def surfaces(self):
        return {"offered": lambda x, labels: (self.guide(x), self(x))}


def test_a_poor_offered_guide_does_not_turn_unmasking_off(case):
    model = Offering(Wrapped(case.model, before=torch.Tensor.detach), guide=imperfect(case, 3))
    result = case.audit(model)
    assert torch.equal(result.robust, case.robust())
    assert result.reliable


@pytest.mark.parametrize("place", [lambda model: nn.Sequential(nn.Identity(), model), lambda model: lambda x: model(x)])
def test_a_guide_that_is_offered_from_inside_is_found(case, place):
    result = case.audit(place(Offering(lambda x: torch.from_numpy(opaque(case, one_hot=True)(x)), guide=case.model)))
    assert torch.equal(result.robust, case.robust())
    assert result.reliable
    assert any('"offered"' in finding for finding in result.findings)


def test_an_offered_guide_cannot_speak_for_the_model(case):
    model = Offering(case.model, case.model)
    model.surfaces = lambda: {"false": lambda x, labels: (case.model(x), -case.model(x))}
    result = case.audit(model)
    assert torch.equal(result.robust, case.robust())
    assert result.reliable


def test_a_guide_with_the_models_scores_and_other_gradients_clears_no_doubt():
    case = linear_case(2, count=20)

    def model(x):
        return torch.from_numpy(opaque(case)(x))

    def guide(x):
        half = case.model(x * (torch.arange(8) < 4))
        return model(x) + (half - half.detach())

    result = case.audit(Offering(model, guide), effort="quick")
    assert (result.reliable, "fails the same probes" in result.findings[0]) == (False, True)


def test_going_round_a_solver_finds_the_breaks_and_clears_no_doubt():
    case = linear_case(2, count=20)
    with seeded(0):
        field = nn.Linear(64, 64)

    def flow(x):
        state = x.flatten(1)
        for _ in range(6):
            state = state + 1e-5 * torch.sin(1e6 * field(state))
        return state

    result = case.audit(Wrapped(case.model[1], before=flow), effort="quick")
    assert torch.equal(result.robust, case.robust())
    assert (result.reliable, "Pass the backbone as a surrogate" in result.findings[0]) == (False, True)


def failing_after(model, calls):
    count = [0]

    def guide(x):
        count[0] += x.requires_grad
        if count[0] > calls:
            raise KeyError("the guide's own fault")
        return model(x)

    return guide


@pytest.mark.parametrize("calls", [-1, 0, 3])
def test_a_guide_that_fails_is_dropped_with_a_finding(case, calls):
    result = case.audit(Offering(case.model, failing_after(case.model, calls)))
    assert torch.equal(result.robust, case.robust())
    assert result.reliable
    assert any('without "offered"' in finding and "KeyError" in finding for finding in result.findings)


def test_a_trusted_guide_that_fails_later_leaves_the_doubt(case):
    result = case.audit(opaque(case), surrogates=[failing_after(case.model, 45)], effort="quick")
    assert any("failed in the search" in finding for finding in result.findings)
    assert not result.reliable


def test_checkpointing_gives_the_bare_figure(cnn):
    case = Case(cnn.model, cnn.x[:50], cnn.y[:50])
    result = case.audit(lambda x: checkpoint(cnn.model, x, use_reentrant=False), eps=0.06)
    assert torch.equal(result.robust, case.audit(eps=0.06).robust)
    assert result.reliable


class Quantisable(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave = torch.ao.quantization.QuantStub(), torch.ao.quantization.DeQuantStub()
        self.first, self.second, self.relu = nn.Conv2d(1, 8, 4, 4), nn.Conv2d(8, 8, 3, padding=1), nn.ReLU()
        self.sum, self.last = torch.ao.nn.quantized.FloatFunctional(), nn.Linear(8 * 49, 10)

    def forward(self, x):
        x = self.relu(self.first(self.enter(x)))
        return self.leave(self.last(self.sum.add_relu(x, self.second(x)).reshape(len(x), -1)))


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_an_int8_model_is_guided_by_a_float_copy(kind):
    x, y = load_test("sample").batch(slice(700))
    with seeded(0):
        twin = Quantisable()
    optimiser = torch.optim.Adam(twin.parameters(), 0.01)
    for _ in range(40):
        optimiser.zero_grad()
        nn.functional.cross_entropy(twin(x[200:]), y[200:]).backward()
        optimiser.step()
    with warnings.catch_warnings(action="ignore"):
        quantization, model = torch.ao.quantization, copy.deepcopy(twin.eval())
        if kind == "static":
            model.qconfig = quantization.get_default_qconfig()
            model = quantization.prepare(quantization.fuse_modules(model, [["first", "relu"]]))
            model(x)
            model = quantization.convert(model)
        else:
            model = quantization.quantize_dynamic(model, {nn.Linear})
    floating, result = (Case(one, x[:200], y[:200]).audit(eps=4 / 255, effort="quick") for one in (twin, model))
    assert floating.robust_accuracy < floating.clean_accuracy - 0.08
    assert result.robust_accuracy <= floating.robust_accuracy + 0.01
    assert any("float copy" in finding for finding in result.findings)
