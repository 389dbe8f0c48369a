"""Random stacks of what users put round a model. The figure is right, or it is not called reliable.

CI runs a sample. `SEAWALL_ORACLE_CASES=0:2000 pytest tests/auditing/test_wrapped_oracles.py` runs that range of seeds.
"""

import copy
import os
import random
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from oracle import linear_case
from torch import nn
from torch.utils.checkpoint import checkpoint

SEEDS = range(*map(int, os.environ.get("SEAWALL_ORACLE_CASES", "0:40").split(":")))
SHAPES = (1, 8, 8), (3, 5, 5), (1, 3, 17), (2, 7, 1), (3, 9, 11), (1, 1, 30), (4, 4, 4)
NOISE = 0.15


@dataclass(frozen=True)
class Wrapper:
    wrap: Callable
    innocent: bool = True  # it must leave the audit reliable
    blur: float = 0.0  # how far it may move a lead, in the oracle's own units


def before(step, **options):
    return Wrapper(lambda model: lambda x: model(step(x)), **options)


def after(step, **options):
    return Wrapper(lambda model: lambda x: step(model(x)), **options)


def through_numpy(values):
    return torch.from_numpy(values.detach().numpy().copy())


def half_detached(x):
    hidden = torch.arange(x[0].numel()).view_as(x[0]) % 2 == 0
    return torch.where(hidden, x.detach(), x)


def without_grad(model):
    return torch.no_grad()(model)


def one_at_a_time(model):
    return lambda x: torch.cat([model(part) for part in x.split(16)])


INPUTS = {
    "normalised and back": before(lambda x: ((x - 0.4) / 0.2) * 0.2 + 0.4),
    "in place": before(lambda x: x.clone().mul_(255).div_(255)),
    "channels last": before(lambda x: x.contiguous(memory_format=torch.channels_last)),
    "permuted and back": before(lambda x: x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)),
    "viewed": before(lambda x: x.contiguous().view(len(x), -1).view(x.shape)),
    "clamped": before(lambda x: x.clamp(-0.1, 1.1)),
    "through float64": before(lambda x: x.double().float()),
    "checkpointed": Wrapper(lambda model: lambda x: checkpoint(model, x, use_reentrant=False)),
    "in pieces": Wrapper(one_at_a_time),
    "reentrant checkpoint": Wrapper(lambda model: lambda x: checkpoint(model, x, use_reentrant=True), innocent=False),
    "rounded pixels": before(lambda x: (x * 255).round() / 255, innocent=False, blur=0.01),
    "bytes": before(lambda x: (x * 255 + 0.5).to(torch.uint8) / 255, innocent=False, blur=0.01),
    "detached pixels": before(torch.Tensor.detach, innocent=False),
    "half of the pixels detached": before(half_detached, innocent=False),
    "numpy pixels": before(through_numpy, innocent=False),
    "no_grad": Wrapper(without_grad, innocent=False),
}
# These keep scores as logits, and so can follow each other.
LOGITS = {
    "times 1000": after(lambda z: 1000 * z),
    "times 0.001": after(lambda z: 0.001 * z),
    "float64 scores": after(torch.Tensor.double),
    "detached scores": after(torch.Tensor.detach, innocent=False),
    "numpy scores": after(through_numpy, innocent=False),
}
SHIFTS = {
    "plus 50": after(lambda z: z + 50, blur=0.02),
    "minus 30": after(lambda z: z - 30, blur=0.02),
    "centred": after(lambda z: z - z.mean(1, keepdim=True)),
}
LAST = {
    "softmax": after(lambda z: z.softmax(1), blur=1e-3),
    "log-softmax": after(lambda z: z.log_softmax(1), blur=1e-3),
    "percentages": after(lambda z: 100 * z.softmax(1), blur=1e-3),
    "one-hot": after(lambda z: nn.functional.one_hot(z.argmax(1), z.shape[1]).float(), innocent=False),
    "numpy softmax": after(lambda z: through_numpy(z.softmax(1)), innocent=False, blur=1e-3),
    "a dict": after(lambda z: {"logits": z, "mean": z.mean()}),
    "an array": after(lambda z: z.detach().numpy(), innocent=False),
}


def core(linear, choose):
    """The oracle itself, in one of several forms."""
    weight, bias = (part.detach().numpy() for part in linear[1].parameters())
    in_numpy = lambda x: torch.from_numpy(x.detach().numpy().reshape(len(x), -1) @ weight.T + bias)  # noqa: E731
    double, half = copy.deepcopy(linear).double(), copy.deepcopy(linear).bfloat16()
    forms = {
        "plain": (50, Wrapper(linear)),
        "float64": (6, Wrapper(lambda x: double(x.double()).float())),
        "bfloat16": (6, Wrapper(lambda x: half(x.bfloat16()).float(), blur=0.35)),
        "noisy": (8, Wrapper(lambda x: (z := linear(x)) + NOISE * torch.randn_like(z))),
        "rounded scores": (4, Wrapper(lambda x: (linear(x) * 20).round() / 20, innocent=False, blur=0.06)),
        "partly numpy": (
            1,
            Wrapper(
                lambda x: linear(x[:, :, :, :1].expand_as(x)) + in_numpy(x - x[:, :, :, :1]) - linear[1].bias,
                innocent=False,
            ),
        ),
        "all numpy": (1, Wrapper(in_numpy, innocent=False)),
    }
    (name,) = choose.choices(list(forms), [share for share, _ in forms.values()])
    return name, forms[name][1]


def draw_case(seed):
    choose = random.Random(seed)
    classes, shape = choose.choice((1, 2, 3, 5, 10)), choose.choice(SHAPES)
    case = linear_case(classes, count=choose.choice((7, 40, 40, 60)), shape=shape, seed=seed)
    name, form = core(case.model, choose)
    wrappers = {}
    for table, most in (INPUTS, 2), (LOGITS, 2), *([(SHIFTS, 1), (LAST, 1)] if classes > 1 else []):
        wrappers |= {key: table[key] for key in choose.sample(list(table), choose.randint(0, most))}
    model = form.wrap
    for wrapper in wrappers.values():
        model = wrapper.wrap(model)
    norm = choose.choice(("linf", "l2"))
    options = {
        "norm": norm,
        "eps": choose.choice((1, 3, 6)) / 255 if norm == "linf" else choose.choice((0.02, 0.08, 0.2)),
        "effort": choose.choices(("quick", "standard", "thorough"), (4, 4, 1))[0],
        "batch_size": choose.choice((None, None, None, 5, 33)),
        "seed": seed,
        "proofs": choose.random() < 0.3,
    }
    return case, model, {name: form} | wrappers, options


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("seed", SEEDS)
def test_the_figure_is_right_or_is_not_called_reliable(seed):
    case, model, wrappers, options = draw_case(seed)
    result = case.audit(model, **options)
    lead = case.worst_lead(options["norm"], options["eps"])
    blur = 1e-4 + sum(wrapper.blur for wrapper in wrappers.values())
    story = f"{list(wrappers)}, {tuple(case.model[1].weight.shape)}, {options}: {result.findings}"
    # Rounding to bfloat16 moves an image as far as the smallest eps does. Behind saturated scores, a doubt is fair.
    hides_rounding = {"bfloat16", "times 1000"} <= wrappers.keys() and wrappers.keys() & {"softmax", "percentages"}
    if all(wrapper.innocent for wrapper in wrappers.values()) and not hides_rounding:
        assert result.reliable, story
    if "noisy" in wrappers:
        # The nearest rival alone gives an upper bound, which is exact for two classes.
        spread = NOISE * min(2, len(case.model[1].weight)) ** 0.5
        bound = float(torch.special.ndtr(lead / spread).mean())
        assert result.draws > 0, story
        assert result.robust_accuracy <= bound + 0.04 or not result.reliable, story
        assert result.interval[1] >= bound or len(case.model[1].weight) > 2, story
        return
    # An attack can gain up to half a level on each pixel that the model rounds.
    weight = nn.functional.pad(case.model[1].weight.detach(), (0, 0, 0, int(len(case.model[1].weight) == 1)))
    gain = float(torch.pdist(weight, 1).max()) / 510 if wrappers.keys() & {"rounded pixels", "bytes"} else 0
    assert result.robust[lead > blur + gain].all(), story
    assert result.certified is None or not result.certified[lead < 0].any(), story
    missed = result.robust & (lead < -blur)
    assert not (result.reliable and missed.any()), f"{int(missed.sum())} missed: {story}"


def test_a_grader_that_fails_on_a_whole_batch_is_dropped_with_a_finding():
    """Its logits are found on a few images, which this model does not cut into pieces."""
    case, model, _, options = draw_case(1499)
    result = case.audit(model, **options | {"effort": "quick"})
    assert any("went on without" in finding for finding in result.findings)
    assert not result.reliable
