"""The fast models equal the paper's plain form, in outputs and in gradients."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import seawall
from seawall.attacks.blur import Blur
from seawall.defences.baselines.voting import VotingEnsemble
from seawall.defences.ecoc.architecture import OutputCode
from seawall.defences.ecoc.objectives import Hinge
from seawall.models.guard import ModelGuard
from seawall.nets.frozen import frozen
from seawall.nets.spectral import spectral_conv2d
from seawall.nets.table5 import Table5
from seawall.runtime.seeds import seeded
from seawall.training.architecture import SingleNetwork
from seawall.training.networks import Inputs, Networks
from seawall.training.objectives import Batch

TRUNK = [(1, 2), (1, 2), (2, 1), (1, 1), (1, 1), (2, 1), (1, 1), (1, 1), (2, 1)]


def plain_table5(network, x):
    """Table 5, from the weights alone."""
    weights = [weight.contiguous() for weight in network.parameters()]
    pairs = iter(zip(weights[::2], weights[1::2], strict=True))
    for stride, padding in TRUNK:
        x = functional.conv2d(x, *next(pairs), stride, padding).relu()
    outputs = []
    for first, second, linear in zip(pairs, pairs, pairs, strict=True):
        head = functional.conv2d(functional.conv2d(x, *first, padding=1).relu(), *second).relu()
        outputs.append(functional.linear(head.flatten(1), *linear))
    return torch.cat(outputs, dim=1)


def made(architecture):
    with seeded(0):
        networks = Networks(Inputs((1, 12, 12), tuple("abcd"), (0.0,), (1.0,)), "table5")
        return architecture.resolved(4, seed=0).build(networks), torch.rand(16, 1, 12, 12), torch.arange(16) % 4


def assert_same_gradients(first, second, inputs):
    for ours, plain in zip(torch.autograd.grad(first, inputs), torch.autograd.grad(second, inputs), strict=True):
        torch.testing.assert_close(ours, plain, rtol=1e-3, atol=1e-4 * float(plain.abs().max()))


@pytest.mark.parametrize("heads", [1, 2, 4])
def test_ecoc_equals_a_plain_loop(heads):
    code = seawall.design_code(4, 4)
    model, x, y = made(OutputCode(4, heads))
    x.requires_grad_()
    plain = torch.cat([plain_table5(member.network, x) for member in model.members], dim=1).tanh() @ code.T
    assert len(model.members) == 4 // heads
    torch.testing.assert_close(model(x), plain, rtol=1e-4, atol=1e-5)
    losses = (functional.cross_entropy(scores, y) for scores in (model(x), plain))
    assert_same_gradients(*losses, [x, *model.parameters()])


def test_soft_voting_equals_a_plain_loop():
    model, x, _ = made(VotingEnsemble(3))
    torch.testing.assert_close(model(x), sum(plain_table5(member, x).softmax(1) for member in model.members))


@pytest.mark.parametrize("last_loss", [0.0, 1e9])
def test_training_follows_equation_one_with_or_without_the_screen(last_loss):
    model, x, y = made(OutputCode(4))
    member = model.members[0]
    with torch.no_grad():
        last = member.network[1].heads[0][-1]
        last.weight *= 3 / member(x).std()
        last.bias -= member(x).mean()
    shortfall = (1 - plain_table5(member.network, x) * member.columns[y]).relu()
    assert 0 < shortfall.count_nonzero() <= 12
    loss = sum(Hinge().losses(member, Batch(x, y, last_loss=last_loss)))
    torch.testing.assert_close(loss, shortfall.mean(), rtol=1e-3, atol=0)
    assert_same_gradients(loss, shortfall.mean(), list(member.parameters()))


@pytest.mark.parametrize(("height", "width", "kernel"), [(28, 28, 5), (7, 12, 5), (9, 4, 3), (1, 6, 5)])
def test_the_spectral_convolution_is_a_convolution(height, width, kernel):
    with seeded(0):
        inputs = [torch.randn(size).requires_grad_() for size in ((3, 4, height, width), (5, 4, kernel, kernel), (5,))]
    ours, plain = spectral_conv2d(*inputs), functional.conv2d(*inputs, padding=kernel // 2)
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-4)
    assert_same_gradients(ours.sin().sum(), plain.sin().sum(), inputs)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "options",
    [
        {"in_channels": 1, "kernel_size": 5, "stride": 2, "padding": 2},
        {"in_channels": 3, "kernel_size": (3, 2), "stride": (1, 3), "padding": (0, 1), "dilation": 2, "bias": False},
        {"in_channels": 2, "kernel_size": 4, "stride": 4},
        {"in_channels": 3, "kernel_size": 7, "stride": 2, "padding": 3},
        {"in_channels": 3, "kernel_size": (4, 5), "stride": 2, "padding": (0, 1)},
        {"in_channels": 3, "kernel_size": (5, 4), "stride": 2, "padding": (4, 0)},
        {"in_channels": 3, "kernel_size": 4, "stride": 2, "dilation": 2},
        {"in_channels": 1, "kernel_size": 3, "padding": 1, "padding_mode": "reflect"},
        {"in_channels": 1, "kernel_size": 3, "padding": "same"},
        {"in_channels": 2, "kernel_size": 3, "groups": 2},
    ],
)
def test_a_frozen_first_layer_gives_the_same_derivatives(options, layout):
    with seeded(0):
        model = nn.Sequential(nn.Conv2d(out_channels=16, **options), nn.SiLU(inplace=True)).to(memory_format=layout)
        x = torch.rand(3, options["in_channels"], 10, 13).to(memory_format=layout).requires_grad_()

    def derivatives():
        output = model(x)
        (first,) = torch.autograd.grad(output.sin().sum(), x, create_graph=True)
        return output, first, *torch.autograd.grad(first.square().sum(), x)

    expected = derivatives()
    with frozen(model.modules()):
        torch.testing.assert_close(derivatives(), expected, rtol=1e-4, atol=1e-5)
    assert "forward" not in vars(model[0])
    assert model[0].weight.requires_grad


@pytest.mark.parametrize("heads", [1, 2])
def test_a_borrowed_ecoc_gives_the_same_gradients_even_once_its_weights_change(heads):
    model, x, y = made(OutputCode(4, heads))
    plain = copy.deepcopy(model.eval())
    x.requires_grad_()
    with ModelGuard() as guard:
        guard.take(model)
        for _ in range(2):
            with torch.no_grad():
                torch.testing.assert_close(model(x), plain(x), rtol=1e-4, atol=1e-5)
            assert_same_gradients(*(functional.cross_entropy(one(x), y) for one in (model, plain)), [x])
            for weight in (*model.parameters(), *plain.parameters()):
                weight.data.mul_(1.1)


@pytest.mark.parametrize(
    ("shape", "filters", "features"), [((1, 28, 28), (32, 32, 32, 4), 64), ((3, 32, 32), (32, 64, 128, 16), 256)]
)
def test_the_default_widths_are_the_papers(shape, filters, features):
    layers = [layer for layer in Table5(shape, 1).modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    assert [len(layer.weight) for layer in layers[:-1]] == [count for count in filters for _ in range(3)][:11]
    assert layers[-1].in_features == features


@pytest.mark.parametrize("network", ["table5", "cnn", "resnet"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 33, 9), (2, 8, 200)])
def test_any_width_image_size_and_class_count(network, shape):
    inputs = Inputs(shape, tuple("abcdefg"), (0.5,), (0.2,))
    model = Networks(inputs, network, width=0.3).make()[0].eval()
    assert model(torch.rand(2, *shape)).shape == (2, 7)


def test_heads_must_divide_the_bits():
    with pytest.raises(seawall.InputError, match="must divide"):
        made(OutputCode(4, heads=3))


def test_blur_changes_gradients_and_never_scores():
    model, x, _ = made(SingleNetwork())
    x.requires_grad_()
    with Blur(1.0):
        blurred = model(x)
    assert torch.equal(blurred, model(x))
    assert not torch.allclose(*(torch.autograd.grad(scores[:, 0].sum(), x)[0] for scores in (blurred, model(x))))
