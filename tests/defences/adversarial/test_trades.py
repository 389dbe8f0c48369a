import pytest
import torch
from torch import nn
from torch.distributions import Categorical, kl_divergence
from torch.nn import functional

from seawall.pieces import Adversary, Batch, Trades, make_threat


@pytest.mark.parametrize("label_attack", [True, False])
def test_only_the_label_attack_finds_a_linear_models_worst_case_in_one_step(label_attack):
    torch.manual_seed(0)
    model, eps = nn.Sequential(nn.Flatten(), nn.Linear(16, 2)), 0.1
    pixels, labels = 0.2 + 0.6 * torch.rand(40, 1, 4, 4), torch.arange(40) % 2
    weight = model[1].weight.detach()
    worst = pixels + eps * (weight[1 - labels] - weight[labels]).sign().view_as(pixels)
    divergence = kl_divergence(Categorical(logits=model(pixels)), Categorical(logits=model(worst))).mean()
    expected = functional.cross_entropy(model(pixels), labels) + 4 * divergence

    objective = Trades(Adversary(make_threat("linf", eps), steps=1, step_size=2), beta=4, label_attack=label_attack)
    (loss,) = objective.losses(model, Batch(pixels, labels))
    assert torch.allclose(loss, expected, rtol=0, atol=1e-6) == label_attack
