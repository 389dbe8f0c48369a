import copy

import pytest
import torch
from torch import nn

import seawall
from seawall.nets.compact import Residual, resnet
from seawall.nets.normalise import Normalise
from seawall.nets.sparse import SparseCNN
from seawall.runtime.seeds import seeded
from seawall.threats.catalogue import make_threat
from seawall.training.intervals import last_layer_inputs
from seawall.training.objectives import Batch

SHAPE, THREAT = (3, 9, 11), make_threat("linf", 0.05)


def mixed(shape, outputs):
    twice = nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect", groups=2)
    layers = Normalise(0.4, 0.2), nn.Conv2d(3, 4, 3), nn.ELU(), twice, nn.Tanh(), twice, nn.MaxPool2d(2)
    return nn.Sequential(*layers, Residual(nn.Sigmoid()), nn.Dropout(), nn.Flatten(), nn.Linear(48, outputs))


@pytest.mark.parametrize("build", [SparseCNN, resnet, mixed])
def test_the_box_holds_every_sampled_point_and_is_the_image_at_no_eps(build):
    with seeded(0):
        network, x = build(SHAPE, 3).double().eval(), torch.rand(6, *SHAPE).double()
        for layer in network.modules():
            if isinstance(layer, nn.BatchNorm2d):
                nn.init.normal_(layer.weight)
        body, points = nn.Sequential(*list(network)[:-1]), [THREAT.sample(x) for _ in range(20)]
    box, last = last_layer_inputs(network, Batch(x, torch.zeros(6)), THREAT)
    assert all(((body(point) - box.centre).abs() <= box.radius + 1e-9).all() for point in points)
    box, last = last_layer_inputs(network, Batch(x, torch.zeros(6), strength=0), THREAT)
    torch.testing.assert_close(last(box.centre), network(x))
    assert not box.radius.any()


def test_the_gradients_are_right_while_batchnorm_follows_the_batch():
    with seeded(0):
        layers = nn.Conv2d(3, 2, 3, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(18, 3), nn.BatchNorm1d(3)
        network, x = nn.Sequential(*layers, nn.ReLU(), nn.Linear(3, 2)).double(), torch.rand(5, *SHAPE).double()
    plain = copy.deepcopy(network)
    plain(x)
    last_layer_inputs(network, Batch(x, torch.zeros(5), strength=0), THREAT)
    torch.testing.assert_close(network[5].running_var, plain[5].running_var)
    weights = tuple(network[:-1].parameters())
    assert torch.autograd.gradcheck(lambda *_: last_layer_inputs(network, Batch(x, torch.zeros(5)), THREAT)[0], weights)


@pytest.mark.parametrize(("layers", "named"), [([nn.SiLU(), nn.Linear(3, 3)], "SiLU"), ([nn.Softmax(1)], "Softmax")])
def test_a_layer_that_cannot_be_bounded_is_named(layers, named):
    with pytest.raises(seawall.InputError, match=named):
        last_layer_inputs(nn.Sequential(*layers), Batch(torch.rand(2, 3), torch.zeros(2)), THREAT)
