"""Random graphs on so few pixels that a dense search finds their worst case. Moved just past it, none may be proved.

CI runs a sample. `SEAWALL_RANDOM_NETWORKS=0:2000 pytest tests/proofs/test_random_networks.py` runs that range of seeds.
"""

import itertools
import os
import random

import pytest
import torch
from torch import nn

from seawall.proofs import branching
from seawall.proofs.lowering import lower
from seawall.proofs.search import ImageSearch
from seawall.proofs.tracing import record
from seawall.threats.l2 import L2
from seawall.threats.linf import Linf

SEEDS = range(*map(int, os.environ.get("SEAWALL_RANDOM_NETWORKS", "0:12").split(":")))
CHANNELS = 3


def convolution(channels=CHANNELS):
    layer = nn.Conv2d(channels, CHANNELS, 3, padding=1, padding_mode=random.choice(["zeros", "reflect"]))
    layer.weight.data *= 3
    return layer


def batch_norm():
    norm = nn.BatchNorm2d(CHANNELS).eval()
    for tensor in norm.weight, norm.bias, norm.running_mean:
        tensor.data.normal_()
    return norm


# Each makes a layer that keeps the shape of its input.
PIECEWISE = [
    *[nn.ReLU] * 4,
    lambda: nn.LeakyReLU(random.uniform(-2, 2)),
    lambda: nn.Hardtanh(-random.random(), random.random()),
    lambda: nn.MaxPool2d(3, 1, 1),
    lambda: lambda x: torch.maximum(x, x.flip(1)),
]
SMOOTH = [nn.Tanh, nn.Sigmoid, nn.SiLU, nn.GELU, nn.Hardswish, lambda: torch.sin, lambda: nn.Softmax(1)]
AFFINE = [convolution, convolution, batch_norm, lambda: nn.AvgPool2d(3, 1, 1), lambda: nn.Linear(2, 2), nn.Identity]


def random_margin():
    """Each layer reads the one before it, and may add any earlier one."""
    first, last, layers = convolution(1), nn.Linear(4 * CHANNELS, 1), []
    for depth in range(random.randint(1, 4)):
        activation = random.choice(SMOOTH if random.random() < 0.25 else PIECEWISE)()
        skipped, weight = random.randint(0, depth), random.choice([0, 0, 1, -0.5])
        layers.append((activation, random.choice(AFFINE)(), skipped, weight))

    def margin(x):
        values = [first(2 * x - 1)]
        for activation, affine, skipped, weight in layers:
            values.append(affine(activation(values[-1])).add(values[skipped], alpha=weight))
        return last(values[-1].flatten(1))

    return margin


def lowest_point(margin, image, threat):
    best, origin = image, image.expand(1000, -1, -1, -1)
    for step in range(20):
        points = threat.project(origin, best + 2 * threat.eps * 0.6**step * torch.randn_like(origin))
        points[0] = best
        best = points[margin(points).argmin()][None]
    return best


def is_proved(model, image, threat):
    """With the attack's verdicts off, so that only the bounds decide."""
    search = ImageSearch(lower(record(model, image)), image, 0, threat, lambda points: torch.zeros(len(points)).long())
    list(itertools.islice(search.rounds(torch.tensor([1]), keep_order=False), 45))
    return bool(search.proved[1])


@pytest.mark.parametrize("seed", SEEDS)
@torch.no_grad()
def test_a_random_network_is_proved_only_short_of_its_worst_case(seed, monkeypatch):
    random.seed(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(branching, "PLAIN_BATCHES", seed % 3)
    monkeypatch.setattr(branching, "LEAST_GAIN", -torch.inf)
    margin, image = random_margin(), (1.4 * torch.rand(1, 1, 2, 2) - 0.2).clamp(0, 1)
    threat = random.choice([Linf, Linf, L2])(random.choice([0.03, 0.1, 0.3]))
    worst = lowest_point(margin, image, threat)
    lowest = margin(worst)

    def with_margin(left):
        return lambda x: torch.cat([margin(x), 0 * x[:, 0, 0, :1] + (lowest - left)], 1)

    assert threat.contains(image, worst)
    assert with_margin(-1e-5)(worst).argmax() == 1
    assert not is_proved(with_margin(-1e-5), image, threat)
    assert is_proved(with_margin(0.02), worst, threat.scaled(1e-3))
