"""`out=` again resumes an audit from any moment, and never gives another model's result."""

import gc

import numpy as np
import pytest
import torch
from oracle import Case, Wrapped, linear_case, opaque
from torch import nn

import seawall
from seawall.auditing import journal, provenance


class Killable(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.passes, self.limit = model, 0, torch.inf

    def forward(self, x):
        self.passes += len(x) * (1 + x.requires_grad)
        if self.passes > self.limit:
            raise KeyboardInterrupt
        return self.model(x)


def noisy(model):
    return Wrapped(model, after=lambda z: z + 0.2 * torch.randn_like(z))


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (nn.Sequential, {"eps": [0.05, 0.1]}),
        (noisy, {"eps": 0.1}),
        (nn.Sequential, {"eps": 0.1, "protocol": "sodef-paper"}),
    ],
)
def test_a_kill_within_one_block_loses_almost_nothing(cnn, wrap, options, tmp_path, monkeypatch):
    case, model = Case(cnn.model, cnn.x[:20], cnn.y[:20]), Killable(wrap(cnn.model))
    unbroken = case.audit(model, effort="quick", **options)
    monkeypatch.setattr(journal, "SAVE_SECONDS", 0 if wrap is nn.Sequential else 0.05)
    model.limit, model.passes = 0.85 * model.passes, 0
    with pytest.raises(KeyboardInterrupt):
        case.audit(model, effort="quick", out=tmp_path / "audit", **options)
    model.limit, model.passes = torch.inf, 0
    resumed = case.audit(model, effort="quick", out=tmp_path / "audit", **options)
    assert torch.equal(resumed.adversarial, unbroken.adversarial)
    assert (resumed.curve, resumed.checks, resumed.passes) == (unbroken.curve, unbroken.checks, unbroken.passes)
    assert model.passes < 0.25 * unbroken.passes + 600
    assert not list((tmp_path / "audit").glob("steps-*"))


class Offering(nn.Sequential):
    def surfaces(self):
        return {"offered": lambda x, labels: (self.guide(self(x)), self(x))}


def offering(model, guide):
    model = Offering(model)
    model.guide = guide
    return {"model": model}


def threshold(level):
    return lambda x: torch.where(x > level, x / 2, x)


# Each gives two sets of options round the same weights. Most agree on every clean image.
EDITS = {
    "rounding is added": lambda model, edited: {
        "model": Wrapped(model, (lambda x: (x * 255).round() / 255) if edited else None)
    },
    "detach is added": lambda model, edited: {
        "model": Wrapped(model, torch.Tensor.detach if edited else torch.Tensor.clone)
    },
    "a constant that no probe reaches": lambda model, edited: {"model": Wrapped(model, threshold(1.5 + edited))},
    "a NumPy step": lambda model, edited: {
        "model": Wrapped(
            model,
            (lambda x: x.detach().new(x.detach().numpy().clip(0, 3)))
            if edited
            else lambda x: x.detach().new(x.detach().numpy().clip(0, 2)),
        )
    },
    "an offered guide": lambda model, edited: offering(model, torch.tanh if edited else torch.sigmoid),
    "a surrogate": lambda model, edited: {"model": model, "surrogates": [lambda x: model(x) * (1 + edited)]},
    "an attack": lambda model, edited: {"model": model, "attacks": [lambda _, x, y, eps: x + edited * eps]},
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_round_the_same_weights_never_gets_the_old_result(edit, tmp_path):
    case = linear_case(count=10)

    def audit(edited):
        return case.audit(**EDITS[edit](case.model, edited), effort="quick", out=tmp_path / "audit")

    assert audit(False).seconds == audit(False).seconds
    with pytest.raises(seawall.InputError, match="holds another audit"):
        audit(True)


def test_a_garbage_collection_during_a_call_is_not_taken_for_an_edit(tmp_path):
    case = linear_case(count=10)
    # So many new lists set off a collection.
    model = Wrapped(case.model, after=lambda z: [[z] for _ in range(3000)][-1][0])
    first = case.audit(model, effort="quick", out=tmp_path / "audit")
    gc.callbacks.append(lambda phase, info: None)
    try:
        assert case.audit(model, effort="quick", out=tmp_path / "audit").seconds == first.seconds
    finally:
        gc.callbacks.pop()


def test_another_version_of_the_audit_never_gets_the_old_result(tmp_path, monkeypatch):
    case = linear_case(count=10)
    case.audit(effort="quick", out=tmp_path / "audit")
    monkeypatch.setattr(provenance, "audit_version", lambda: "newer")
    with pytest.raises(seawall.InputError, match="version of seawall's audit"):
        case.audit(effort="quick", out=tmp_path / "audit")


def test_other_weights_outside_torch_never_get_the_old_result_of_a_model_with_its_own_generator(tmp_path):
    def audit(seed):
        scores, generator = opaque(linear_case(seed=seed)), np.random.default_rng()
        return linear_case(count=10).audit(
            lambda x: scores(x) + generator.normal(size=(len(x), 5)), eps=0, out=tmp_path / "audit"
        )

    assert audit(seed=0).seconds == audit(seed=0).seconds
    with pytest.raises(seawall.InputError, match="holds another audit"):
        audit(seed=1)
