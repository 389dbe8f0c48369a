"""The audit gives the closed-form answer whatever form the model takes, and leaves the model as it was."""

import copy
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from oracle import Case, Wrapped, assert_valid, linear_case
from torch import nn

import seawall


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("classes", [1, 2, 3, 5, 1000])
def test_a_linear_model_gets_its_closed_form_answer(classes, norm):
    case = linear_case(classes, count=100 if classes < 1000 else 20)
    result, expected = case.audit(norm=norm), case.robust(norm)
    assert 0 < expected.float().mean() < 0.9
    assert torch.equal(result.robust, expected)
    assert (result.reliable, result.findings, result.clean_accuracy) == (True, [], 0.9)
    if classes > 1:
        assert_valid(result, case.model, case.x, case.y)


@pytest.mark.parametrize("effort", ["quick", "thorough"])
def test_each_effort_solves_a_linear_model(case, effort):
    assert torch.equal(case.audit(effort=effort).robust, case.robust())


def test_passes_do_not_grow_with_the_class_count():
    few, many = (linear_case(classes).audit(eps=1e-4) for classes in (20, 1000))
    assert many.passes < 1.3 * few.passes


Outputs = namedtuple("Outputs", "features logits")
SAME_CLASSIFIER = {
    "softmax": lambda z: z.softmax(1),
    "saturated softmax": lambda z: (1000 * z).softmax(1),
    "log-softmax": lambda z: z.log_softmax(1),
    "times 1000": lambda z: 1000 * z,
    "times 0.001": lambda z: 0.001 * z,
    "one-hot": lambda z: nn.functional.one_hot(z.argmax(1), z.shape[1]).float(),
    "tuple": lambda z: (z, z.sum(), None),
    "named tuple": lambda z: Outputs(z.repeat(1, 3), z),
    "dict": lambda z: {"scores": z, "loss": z.mean()},
    "object": lambda z: SimpleNamespace(logits=z, hidden=z.repeat(1, 2)),
    "trailing axes": lambda z: z[:, :, None, None],
}


@pytest.mark.parametrize("form", SAME_CLASSIFIER)
def test_the_form_of_the_output_does_not_change_the_figure(case, form):
    result = case.audit(Wrapped(case.model, after=SAME_CLASSIFIER[form]))
    assert torch.equal(result.robust, case.robust())
    assert result.reliable


def test_one_sigmoid_output_is_read_as_a_probability():
    case = linear_case(1)
    assert torch.equal(case.audit(Wrapped(case.model, after=torch.sigmoid)).robust, case.robust())


def test_two_plausible_outputs_get_a_question(case):
    model = Wrapped(case.model, after=lambda z: (z.repeat(1, 2), z))
    with pytest.raises(seawall.InputError, match=r"Which is it\? Pass output=0 \(2, 10\) or output=1"):
        case.audit(model)
    assert torch.equal(case.audit(model, output=1).robust, case.robust())


def test_a_model_that_returns_classes_is_refused(case):
    with pytest.raises(seawall.InputError, match="must return scores"):
        case.audit(lambda x: case.model(x).argmax(1))


@pytest.mark.parametrize("as_function", [False, True])
def test_a_model_in_train_mode_is_audited_in_eval_mode(case, as_function):
    model = nn.Sequential(nn.BatchNorm2d(1, eps=1e-12), nn.Dropout(0.5), case.model).train()
    result = case.audit((lambda x: model(x)) if as_function else model)
    assert torch.equal(result.robust, case.robust())
    assert result.findings == []
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_any_precision_runs_and_keeps_the_bound(case, dtype):
    model = copy.deepcopy(case.model).to(dtype)
    result = case.audit(model)
    assert result.adversarial.dtype == torch.float32
    assert_valid(result, lambda x: model(x.to(dtype)), case.x, case.y)
    clear = case.worst_lead().abs() > 40 * torch.finfo(dtype).eps
    assert torch.equal(result.robust[clear], case.robust()[clear])
    assert result.reliable


def test_nan_scores_are_never_correct_and_spare_their_neighbours(case):
    case.x[:, 0, 0, 0] = 0.3
    case.x[3:8, 0, 0, 0] = 0.9
    poisoned = case.x[:, 0, 0, 0] > 0.5
    result = case.audit(lambda x: case.model(x) + torch.where(x[:, 0, 0, :1] > 0.5, torch.nan, 0))
    assert torch.equal(result.robust, case.robust() & ~poisoned)
    assert result.clean_accuracy == int(((case.model(case.x).argmax(1) == case.y) & ~poisoned).sum()) / 100
    assert result.nan_images == 5
    assert any("NaN for 5 of 100" in finding for finding in result.findings)


def test_a_nan_gradient_entry_spares_the_rest_of_the_gradient(case):
    case.model[1].weight.data[:, 0] = 0
    result = case.audit(lambda x: case.model(x) + (0 * x[:, 0, 0, :1]).sqrt())
    assert torch.equal(result.robust, case.robust())
    assert any("NaN or infinite entries" in finding for finding in result.findings)


@pytest.mark.parametrize("connected", [False, True])
def test_a_constant_predictor_is_reported_as_a_collapse(case, connected):
    def constant(x):
        return torch.arange(5.0).expand(len(x), 5) + (0 * case.model(x) if connected else 0)

    result = case.audit(constant, effort="quick")
    assert not result.reliable
    assert any("collapsed" in finding for finding in result.findings)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_gradient_mode_does_not_matter(case, mode):
    expected = case.audit()
    with mode():
        made_inside = Case(copy.deepcopy(case.model), case.x.clone(), case.y.clone())
        results = case.audit(), made_inside.audit()
        assert not torch.is_grad_enabled()
    for result in results:
        assert torch.equal(result.adversarial, expected.adversarial)


class Counting(nn.Module):
    def __init__(self, fails_at):
        super().__init__()
        self.fails_at = fails_at
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        if self.calls > self.fails_at:
            raise KeyError("the model's own fault")
        return x + 0 * torch.rand(())


def snapshot(model):
    weights = [(w.tolist(), w.requires_grad, w.stride(), w.grad is None or w.grad.tolist()) for w in model.parameters()]
    modes = [module.training for module in model.modules()]
    return (
        weights,
        modes,
        [b.tolist() for b in model.buffers()],
        torch.get_rng_state().tolist(),
        torch.get_num_threads(),
    )


CALLS = {
    "audit": lambda model, case: case.audit(model),
    "audit of a function": lambda model, case: case.audit(lambda x: model(x)),
    "pgd": lambda model, case: seawall.attacks.pgd(model, case.x, case.y, 1e-4, steps=20),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("fails", [False, True])
def test_any_call_leaves_the_model_and_the_random_state_alone(case, call, fails):
    model = nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.BatchNorm2d(3), nn.Conv2d(3, 1, 1), Counting(torch.inf))
    model.append(case.model).train()
    model(case.x).sum().backward()
    case.y = model.eval()(case.x).argmax(1)
    model.train()[0].eval()
    model[2].weight.requires_grad_(False)
    model[3].fails_at = 12 if fails else torch.inf
    before = snapshot(model)
    if fails:
        with pytest.raises(KeyError):
            CALLS[call](model, case)
    else:
        CALLS[call](model, case)
    assert snapshot(model) == before


def test_a_model_that_changes_its_input_cannot_change_the_images(case):
    original = case.x.clone()
    result = case.audit(lambda x: case.model(x.mul_(2) / 2))
    assert torch.equal(case.x, original)
    assert torch.equal(result.robust, case.robust())


def test_an_honest_network_raises_no_alarm(cnn):
    for norm, eps in ("linf", 0.06), ("l2", 1.0):
        result = cnn.audit(norm=norm, eps=eps)
        assert (result.reliable, result.findings) == (True, [])
        assert 0.2 < result.robust_accuracy < result.clean_accuracy
        assert_valid(result, cnn.model, cnn.x, cnn.y)
