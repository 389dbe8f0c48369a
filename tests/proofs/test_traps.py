"""Models that a careless prover proves wrongly."""

import itertools
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from needles import BATCH_SIZE, IMAGE, LABEL, NARROW, TIP, WIDE, is_proved, needle, prover_of, safe, scores
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

from seawall.proofs import affine, tracing
from seawall.proofs.errors import UnprovableError
from seawall.proofs.prover import Prover, Rounds
from seawall.threats.l2 import L2
from seawall.threats.linf import Linf


def with_hook():
    model = safe()
    model.register_forward_hook(lambda _, inputs, output: output + scores(needle(inputs[0])))
    return model


def with_pre_hook():
    model = nn.Linear(2, 2)
    model.weight.data, model.bias.data = torch.eye(2), torch.zeros(2)
    model.register_forward_pre_hook(lambda _, inputs: scores(needle(inputs[0])))
    return model


def with_patched_forward():
    model = safe()
    model.forward = lambda x: scores(needle(x))
    return model


def with_stale_pruned_weight():
    layer = nn.Linear(1, 1, bias=False)
    layer.weight.data.zero_()
    prune.identity(layer, "weight")
    layer.weight_orig.data.fill_(1)
    return lambda x: scores(layer(needle(x)))


def with_weight_norm():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(1, 1, bias=False))
    layer.parametrizations.weight.original0.data.fill_(1)
    layer.parametrizations.weight.original1.data.fill_(1e-3)
    return lambda x: scores(layer(needle(x)))


def with_update_through_a_view():
    def model(x):
        output = scores(0 * x.flatten(1)[:, :1])
        output[:, 1:].add_(needle(x))
        return output

    return model


def with_negative_batch_norm_scale():
    norm = nn.BatchNorm1d(1).eval()
    norm.weight.data.fill_(-1)
    return lambda x: scores(norm(-needle(x)))


def with_a_module_used_twice():
    relu = nn.ReLU(inplace=True)
    return lambda x: scores(relu(relu(needle(x) - 1) - 1))


def in_the_corner(x):
    """A map of zeros, with the needle in its last cell."""
    return functional.pad(needle(x).view(-1, 1, 1, 1), (2, 0, 2, 0))


def with_assignment_to_slices():
    def model(x):
        output = torch.empty(len(x), 2)
        output[:, :1], output[:, 1:] = 1, needle(x)
        return output

    return model


def upsampled(size):
    return lambda x: scores(functional.interpolate(needle(x).view(-1, 1, 1, 1).expand(-1, 1, 8, 8), size)[:, :, 0, 0])


SOUND = {
    "upsampling": lambda: upsampled(24),
    "an assignment to slices": with_assignment_to_slices,
    "torch.compile": lambda: torch.compile(lambda x: scores(needle(x)), backend="eager"),
    "statistics beside the scores": lambda: lambda x: (x.exp().std(), x.argmax(), scores(needle(x)))[-1],
    "a residual sum": lambda: lambda x: scores((hidden := needle(x) / 15) + hidden.relu()),
    "overlapping max-pools": lambda: lambda x: scores(functional.max_pool2d(in_the_corner(x), 3, 1, 1)[:, :, 1, 1]),
    "a pool's divisor": lambda: (
        lambda x: scores(functional.avg_pool2d(in_the_corner(x), 3, divisor_override=8)[:, 0, 0])
    ),
    "dilation": lambda: (
        lambda x: scores(functional.conv2d(in_the_corner(x), torch.ones(1, 1, 2, 2), dilation=2)[:, 0, 0])
    ),
    "a leaky slope above 1": lambda: lambda x: scores(-functional.leaky_relu(-needle(x) / 20, 3.0)),
    "a forward hook": with_hook,
    "a pre-hook": with_pre_hook,
    "a patched forward": with_patched_forward,
    "pruning": with_stale_pruned_weight,
    "weight norm": with_weight_norm,
    "an update through a view": with_update_through_a_view,
    "a negative BatchNorm scale": with_negative_batch_norm_scale,
    "a module used twice": with_a_module_used_twice,
    "reflected padding": lambda: lambda x: scores(functional.pad(in_the_corner(x), [2] * 4, "reflect")[:, :, 0, 0]),
    "ceil_mode": lambda: lambda x: scores(functional.max_pool2d(in_the_corner(x), 2, ceil_mode=True)[:, :, -1, -1]),
    "add with alpha": lambda: lambda x: scores(torch.add(needle(x), needle(x), alpha=-0.5)),
    "a negative leaky slope": lambda: lambda x: scores(functional.leaky_relu(-needle(x), -0.5)),
    "SiLU's dip": lambda: lambda x: scores(-5 * functional.silu(needle(x) / 2 - 6.3)),
    "a last softmax": lambda: lambda x: scores(needle(x)).softmax(1),
}


@pytest.mark.parametrize("make", SOUND.values(), ids=SOUND)
def test_a_model_is_proved_only_where_its_needle_is_out_of_reach(make):
    model = make()
    prover = prover_of(model)
    assert not is_proved(prover, WIDE)
    assert is_proved(prover, NARROW)
    assert model(TIP).argmax() == 1


def branch_on_data(x):
    return scores(needle(x)) if needle(x).max() > 1 else scores(0 * needle(x))


def swallowed(read):
    def model(x):
        try:
            hit = read(needle(x))
        except Exception:
            hit = False
        return scores(needle(x) * (1.0 if hit else 0.0))

    return model


def needle_if(condition):
    return lambda x: scores(needle(x) * (1.0 if condition(x) else 0.0))


def counting():
    calls = itertools.count()
    return needle_if(lambda _: next(calls) > 1)


def in_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return scores(needle(x) @ torch.ones(1, 1))


def failing(check):
    def model(x):
        try:
            check(needle(x).detach())
        except Exception:
            return scores(needle(x))
        return scores(0 * needle(x))

    return model


def with_swapped_data(x):
    hidden, shown = needle(x), 0 * needle(x)
    shown.data = hidden
    return scores(shown)


def with_a_write_from_a_thread(x):
    shown = 0 * needle(x)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(shown.add_, needle(x)).result()
    return scores(shown)


def with_a_weight_that_is_put_back(restore):
    def model(x):
        weight = torch.ones(1)
        rival = needle(x) * weight
        restore(weight)
        return scores(rival)

    return model


@torch.library.custom_op("traps::relu", mutates_args=())
def own_relu(self: torch.Tensor) -> torch.Tensor:
    return self.abs()


def with_a_bare_squeeze(x):
    """The needle is in the first column's mean, which a batch of one takes for the first row's."""
    means = functional.pad(needle(x).view(-1, 1, 1, 1), (0, 1, 1, 0)).squeeze().mean(1)
    return scores(means.view(len(x), 2)[:, :1])


HALF = safe().half()
REFUSED = {
    "a bare squeeze": (with_a_bare_squeeze, "size of the batch"),
    "a copy for each image": (lambda x: scores(needle(x).repeat(1, len(x)).sum(1, keepdim=True)), "size of the batch"),
    "upsampling that rounds at a border": (upsampled(82), "rounding decides"),
    "a branch on the data": (branch_on_data, "branch on the data"),
    "a branch inside try": (swallowed(lambda values: bool(values.max() > 1)), "branch on the data"),
    "a read that only the export sees": (
        swallowed(lambda values: torch.tensor([*values.detach()[0]]) > 1),
        "catches",
    ),
    "a mask's length": (swallowed(lambda values: len(values[values > 1])), "branch on the data"),
    "text": (swallowed(lambda values: "9." in repr(values)), "out of PyTorch"),
    "a pickle": (swallowed(lambda values: pickle.loads(pickle.dumps(values)).max() > 1), "out of PyTorch"),
    "an index that fails": (failing(lambda values: torch.ones(2)[values.long()]), "branch on the data"),
    "a loss that fails": (failing(lambda p: functional.binary_cross_entropy(p, 0 * p)), "may fail on some images"),
    "an assignment to .data": (with_swapped_data, "out of sight"),
    "a write from another thread": (with_a_write_from_a_thread, "out of sight"),
    "a weight that is overwritten": (with_a_weight_that_is_put_back(torch.Tensor.zero_), "changes a weight"),
    "a weight whose data is swapped": (
        with_a_weight_that_is_put_back(lambda weight: setattr(weight, "data", torch.zeros(1))),
        "out of sight",
    ),
    "a weight that NumPy overwrites": (with_a_weight_that_is_put_back(lambda weight: weight.numpy().fill(0)), "NumPy"),
    "another library's operator with a known name": (lambda x: scores(own_relu(-needle(x))), "`traps::relu`"),
    "memory that was never written": (lambda x: scores(needle(x) + torch.empty(1)), "one call to the next|NaN|differ"),
    "one batch size": (needle_if(lambda x: len(x) == 5), "size of the batch"),
    "a far image of the batch": (lambda x: scores(needle(x).roll(6, 0) - needle(x)), "other images"),
    "item": (lambda x: scores(needle(x) * needle(x).max().item()), "item"),
    "NumPy inside try": (swallowed(lambda values: values.numpy().max() > 1), "out of PyTorch"),
    "a large batch": (needle_if(lambda x: len(x) >= BATCH_SIZE), "size of the batch"),
    "a batch of one": (needle_if(lambda x: len(x) == 1), "size of the batch"),
    "the gradient mode": (needle_if(lambda _: torch.is_grad_enabled()), "gradients are on"),
    "a branch on being traced": (needle_if(lambda _: not torch.compiler.is_exporting()), "torch.export"),
    "a call counter": (counting(), "one call to the next"),
    "other images of the batch": (lambda x: scores(needle(x).sum(0, keepdim=True) - needle(x)), "other images"),
    "BatchNorm's batch statistics": (
        nn.Sequential(nn.BatchNorm2d(1, track_running_stats=False), safe()).eval(),
        "statistics of its input",
    ),
    "dropout at its default": (lambda x: scores(functional.dropout(needle(x))), "random"),
    "Python's random numbers": (needle_if(lambda _: random.random() < 1e-9), "random"),
    "autocast": (in_autocast, "bfloat16"),
    "half weights": (lambda x: HALF(x.half()), "float16"),
    "an unknown operator": (lambda x: scores(needle(x).round()), "`round`"),
    "an unknown argument": (lambda x: scores(needle(x).div(0.3, rounding_mode="floor")), "form of the operator `div`"),
    "circular padding": (
        lambda x: scores(functional.pad(in_the_corner(x), [1] * 4, "circular")[:, :, 0, 0]),
        "circular",
    ),
    "whole numbers": (lambda x: scores(needle(x).long().float()), "whole numbers"),
    "a product of two unknowns": (lambda x: scores(needle(x) * needle(x)), "multiplies"),
    "a path through .data": (lambda x: scores(needle(x).data.round()), "`round`|cannot be followed"),
}


@pytest.mark.parametrize(("model", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_model_that_cannot_be_trusted_is_refused_with_the_cause(model, cause):
    with pytest.raises(UnprovableError, match=cause):
        is_proved(prover_of(model), NARROW)


def test_a_model_that_changes_later_is_refused_then():
    model = safe()
    prover = prover_of(model)
    assert is_proved(prover, WIDE)
    model[1].bias.data[1] = 2
    with pytest.raises(UnprovableError, match="one call to the next"):
        prover.bound(IMAGE, LABEL, WIDE)


def test_an_overflow_proves_nothing_even_behind_a_zero():
    def model(x):
        return scores(0 * (needle(x) * 1e30 * 1e30))

    assert model(TIP).isnan().any()
    assert not is_proved(prover_of(model), WIDE)


def test_a_weight_that_underflows_is_not_taken_at_its_word():
    def model(x):
        return scores(needle(x) * 1e25 * 1e-45 * 8e18)

    assert model(TIP).argmax() == 1
    assert model(TIP.double()).argmax() == 0
    assert not is_proved(prover_of(model), WIDE)


def test_an_exception_inside_the_prover_is_a_refusal(monkeypatch):
    prover = prover_of(safe())
    monkeypatch.setattr(affine.Dense, "transpose", lambda *_: 1 / 0)
    with pytest.raises(UnprovableError, match="ZeroDivisionError"):
        prover.bound(IMAGE, LABEL, WIDE)


def test_large_terms_that_cancel_are_not_proved():
    def model(x):
        large = needle(x) * 1e8
        return torch.cat([(large + 1) - large, 0 * large + 0.5], 1)

    assert model(TIP).argmax() == 1
    assert model(TIP.double()).argmax() == 0
    assert not is_proved(prover_of(model), WIDE)


def test_a_linear_model_is_not_proved_by_less_than_its_rounding():
    def model(x):
        pixel = x.flatten(1)[:, :1]
        return torch.cat([(pixel + 2**16) - 2**16, pixel - 2**-9], 1)

    wrong = IMAGE + 0.003
    assert model(wrong).argmax() == 1
    assert model(wrong.double()).argmax() == 0
    assert not is_proved(prover_of(model), WIDE)


@pytest.mark.parametrize("last", [torch.sigmoid, torch.tanh])
def test_scores_that_saturate_into_a_tie_are_not_proved(last):
    def model(x):
        return last(torch.cat([3 * needle(x), 3 * needle(x) + 1], 1))

    assert model(IMAGE).argmax() == 1
    assert model(TIP).argmax() == 0
    prover = prover_of(model)
    assert not is_proved(prover, WIDE, label=1)
    assert is_proved(prover, NARROW, label=1)


def test_a_softmax_that_rounds_two_logits_together_is_not_proved():
    def model(x):
        return torch.cat([0 * needle(x), 0 * needle(x) + 1e-9], 1).softmax(1)

    assert model(IMAGE).argmax() == 0
    assert not is_proved(prover_of(model), NARROW, label=1)


def test_an_l2_ball_that_meets_the_pixel_box_is_bounded_by_its_true_maximum():
    # The first pixel cannot rise, so the whole budget goes to the second: the rival reaches 10.8, and not 10.53.
    image, weights = torch.tensor([[[[1.0, 0.5]]]]), torch.tensor([[10.0], [1.0]])
    prover = Prover(lambda x: scores(x.flatten(1) @ weights - 9.7), image, batch_size=1)
    assert not prover.bound(image, LABEL, L2(0.3)).any()
    assert prover.bound(image, LABEL, L2(0.19))[0, 1]


def test_the_whole_box_is_never_proved_and_one_call_leaves_no_trace_in_the_next():
    prover = prover_of(lambda x: scores(2 * x.flatten(1).mean(1, keepdim=True).relu() - 0.9999))
    for threat in Linf(1.0), L2(4.0):
        assert not is_proved(prover, threat)
    assert prover.bound(IMAGE, LABEL, WIDE)[0, 1]
    assert not prover.bound(IMAGE + 0.45, LABEL, WIDE).any()
    assert not prover.search(IMAGE[0] + 0.45, 0, WIDE, Rounds(30)).proved.any()


def test_a_proof_covers_all_that_the_threat_accepts():
    prover, edge = (
        prover_of(lambda x: x.flatten(1)[:, :1] * torch.tensor([0.0, 1.0]) + torch.tensor([5e-7, 0])),
        0 * IMAGE,
    )
    assert Linf(0.0).contains(edge, edge + 9e-7)
    assert not prover.bound(edge, LABEL, Linf(0.0)).any()


@pytest.mark.parametrize("limit", ["MOST_WEIGHTS", "MOST_VALUES", "MOST_CALLS"])
def test_a_large_model_is_refused_within_its_first_call(monkeypatch, limit):
    monkeypatch.setattr(tracing, limit, 1)
    with pytest.raises(UnprovableError, match="too large"):
        prover_of(safe())
