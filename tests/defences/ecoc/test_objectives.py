from dataclasses import replace

import pytest
import torch
from torch import nn

import seawall
from seawall.pieces import ECOC, Adversary, Batch, IndAdvT, RegAdvT, make_threat
from seawall.runtime.seeds import seeded, stream


def linear_ecoc(heads):
    with seeded(0):
        networks = [nn.Sequential(nn.Flatten(), nn.Linear(9, heads)) for _ in range(4 // heads)]
        batch = Batch(0.2 + 0.6 * torch.rand(8, 1, 3, 3), torch.arange(8) % 4, stream(0))
    return ECOC(networks, seawall.design_code(4, 4)), batch


@pytest.mark.parametrize("heads", [1, 2])
def test_indadvt_trains_each_bit_on_its_own_worst_case(heads):
    model, batch = linear_ecoc(heads)
    objective = IndAdvT(Adversary(make_threat("linf", 0.1), steps=1, step_size=2))
    for member in objective.learners(model):
        worst = member(batch.pixels) * member.columns[batch.labels] - 0.1 * member.network[1].weight.abs().sum(1)
        torch.testing.assert_close(sum(objective.losses(member, batch)), (1 - worst).relu().sum(1).mean())


@pytest.mark.parametrize("linear_attack", [True, False])
def test_screening_changes_neither_indadvts_loss_nor_its_gradient(linear_attack):
    model, _ = linear_ecoc(1)
    member, x = model.members[0], torch.rand(64, 1, 3, 3, generator=stream(0))
    member.network[1].weight.detach().mul_(20)
    objective, found = IndAdvT(Adversary(make_threat("linf", 0.1), 2, 0.5), linear_attack), []
    for last_loss in 0, 1:
        loss = sum(objective.losses(member, Batch(x, torch.arange(64) % 4, stream(1), last_loss=last_loss)))
        found.append((loss, torch.autograd.grad(loss, list(member.parameters()))))
    torch.testing.assert_close(*found)


def test_stop_at_error_spares_the_points_that_a_bit_gets_wrong():
    model, batch = linear_ecoc(1)
    member, adversary = model.members[0], Adversary(make_threat("linf", 0.1), steps=1, step_size=2)
    truth, start = member.columns[batch.labels], adversary.start(replace(batch, generator=stream(0)))
    worst = member(batch.pixels) * truth - 0.1 * member.network[1].weight.abs().sum()
    at_start = member(start) * truth
    assert 0 < (at_start > 0).sum() < len(truth)
    expected = (1 - torch.where(at_start > 0, worst, at_start)).relu().mean()
    torch.testing.assert_close(sum(IndAdvT(adversary, stop_at_error=True).losses(member, batch)), expected)


@pytest.mark.parametrize("answer", [-1.0, 1.0])
def test_a_balanced_bit_gains_nothing_from_one_answer(answer):
    model, batch = linear_ecoc(1)
    objective = IndAdvT(Adversary(make_threat("linf", 0.1), steps=1, step_size=2), balanced=True)
    assert model.code.sum(0).any()
    for member in model.members:
        member.network[1].weight.detach().zero_()
        member.network[1].bias.detach().fill_(answer)
        assert sum(objective.losses(member, batch)).item() == pytest.approx(1)


def test_regadvt_trains_all_members_on_one_perturbation_against_the_decoder():
    model, batch = linear_ecoc(1)
    seen = {}
    for member in model.members:
        member.register_forward_hook(lambda module, inputs, _: seen.update({module: inputs[0]}))
    list(RegAdvT(Adversary(make_threat("linf", 0.1), steps=3, step_size=1)).losses(model, batch))
    first, *others = seen.values()
    assert all(torch.equal(first, other) for other in others)
    before, after = (
        nn.functional.cross_entropy(model(x), batch.labels, reduction="none") for x in (batch.pixels, first)
    )
    assert (after > before).all()


def test_a_bit_counts_as_collapsed_only_where_its_labels_vary():
    model, batch = linear_ecoc(1)
    for member in model.members:
        member.network[1].weight.detach().zero_()
    assert "4 of the code's bits collapsed" in model.training_warnings([(batch.pixels, batch.labels)])[0]
    assert model.training_warnings([(batch.pixels, torch.zeros_like(batch.labels))]) == []
