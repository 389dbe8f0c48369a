"""Cuts lie above their ReLUs wherever they are moved, and close what the upper lines leave open."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_networks import tiny_network
from torch import nn

from seawall.proofs import branching
from seawall.proofs.branching import BranchStore, Tree
from seawall.proofs.crown import Reducer
from seawall.proofs.cuts import Cutter
from seawall.proofs.lowering import lower
from seawall.proofs.tracing import record
from seawall.threats.linf import Linf


def reduce(model, image, threat):
    reducer = Reducer(lower(record(model, image)), image.double(), threat)
    list(reducer.run(0, torch.tensor([1])))
    return reducer.result


@given(seed=st.integers(0, 2**31))
@torch.no_grad()
def test_a_cut_is_above_its_relu_at_every_corner_and_touches_it_at_the_one_that_it_followed(seed):
    (model, image), threat = tiny_network(seed), Linf(0.35)
    network = reduce(model, image, threat).network
    signs = torch.tensor(list(itertools.product((-1, 1), repeat=6))).view(-1, 1, 2, 3)
    variables = (image + threat.eps * signs).clamp(0, 1).flatten(1).T.double().contiguous()
    for layer in network.layers:
        variables = torch.cat([variables, network.inputs_of(layer, variables).relu()])
    cutter, corner = Cutter(network), seed % 64
    for target in torch.randn(len(variables)), *[variables[:, corner]] * 40:
        cutter.follow(target, rate=0.5)
        gaps = [
            cut.weights @ variables[: 6 + layer.units.start] + cut.bias[:, None] - variables[6:][layer.units]
            for layer, cut in zip(network.layers, cutter.cuts, strict=True)
        ]
        assert torch.cat(gaps).min() >= 0
    assert gaps[0][:, corner].max() < 1e-3


@pytest.mark.parametrize(("least_gain", "proved"), [(branching.LEAST_GAIN, True), (torch.inf, False)])
@torch.no_grad()
def test_cuts_prove_what_branching_alone_cannot_reach(monkeypatch, least_gain, proved):
    # Each of 32 pairs of pixels costs 0.5 at worst. The upper lines allow 1, and a split mends only one pair.
    def model(x):
        first, second = (x.flatten(1) - 0.5).chunk(2, 1)
        cost = (nn.functional.relu(first + second) - second).sum(1, keepdim=True)
        return torch.cat([0 * cost + 17, cost], 1)

    monkeypatch.setattr(branching, "LEAST_GAIN", least_gain)
    reduction = reduce(model, torch.full((1, 1, 8, 8), 0.5), Linf(0.5))
    tree = Tree(reduction.network, reduction.margins, BranchStore(reduction.network))
    for _ in range(30):
        if tree.is_open:
            tree.step()
    assert tree.is_proved == proved
