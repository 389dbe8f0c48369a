"""Each operator's bounds against sampling."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as f

from seawall.proofs import activations
from seawall.proofs.affine import Affine, Interval
from seawall.proofs.crown import Reducer
from seawall.proofs.intervals import interval_margins, propagate
from seawall.proofs.lowering import lower
from seawall.proofs.search import TIGHTENING
from seawall.proofs.tracing import record
from seawall.threats.l2 import L2
from seawall.threats.linf import Linf

ACTIVATIONS = "ReLU", "Sigmoid", "Tanh", "SiLU", "GELU", "TanhGELU", "Hardswish", "Exp", "Reciprocal", "Sine"


@pytest.mark.parametrize("name", ACTIVATIONS)
@given(seed=st.integers(0, 2**31), power=st.integers(-6, 1))
def test_an_activation_stays_within_its_interval_and_its_lines(name, seed, power):
    activation, generator = getattr(activations, name)(), torch.Generator().manual_seed(seed)
    centre, radius = 3 * torch.randn(2, 40, generator=generator)
    radius = radius.abs() * 10.0**power / 2
    radius[0] = 0
    ends = centre - radius, centre + radius
    x = torch.lerp(*ends, torch.linspace(0, 1, 200)[:, None]).clamp(*ends)
    deployed, x, bounds = activation(x).double(), x.double(), Interval(*(end.double() for end in ends))
    (least, most), lines = activation.interval(bounds), activation.lines(bounds)
    assert ((least <= deployed) & (deployed <= most)).all()
    assert (lines.lower_slope * x + lines.lower_offset <= deployed).all()
    assert (lines.upper_slope * x + lines.upper_offset >= deployed).all()

    # They are tight too: the interval is the range, and on a narrow one the lines close in faster than it does.
    scale = 1 + deployed.abs().amax(0)
    assert (most - least <= deployed.amax(0) - deployed.amin(0) + 0.2 * radius + 1e-4 * scale).all()
    if name != "ReLU" and power == -3:
        gap = (lines.upper_slope - lines.lower_slope) * centre + lines.upper_offset - lines.lower_offset
        assert (gap / scale).median() < 2e-5


def batch_norm():
    norm = nn.BatchNorm2d(4)
    for tensor in norm.weight, norm.bias, norm.running_mean:
        tensor.data.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm.eval()


def prelu():
    layer = nn.PReLU(4)
    layer.weight.data = torch.tensor([-1.5, 0.0, 0.3, 2.0])
    return layer


torch.manual_seed(0)
CONSTANT, MATRIX = torch.randn(4, 1, 5), torch.randn(5, 3)
# Each takes (batch, 4, 5, 5) values of both signs.
LAYERS = {
    "convolution": nn.Conv2d(4, 3, (3, 2), stride=(2, 1), padding=(1, 0)),
    "strided convolution that leaves an edge unread": nn.Conv2d(4, 3, 2, stride=2, bias=False),
    "dilation and groups": nn.Conv2d(4, 6, 2, dilation=2, groups=2, padding=1),
    "same padding": nn.Conv2d(4, 2, 3, padding="same"),
    "reflected padding": nn.Conv2d(4, 2, 3, padding=2, padding_mode="reflect"),
    "replicated padding": nn.Conv2d(4, 2, 3, padding=1, padding_mode="replicate"),
    "constant padding": lambda x: f.pad(x, (1, -1, 0, 2), value=3.0),
    "linear on the last dimension": nn.Linear(5, 3),
    "matmul": lambda x: x @ MATRIX,
    "addmm": lambda x: torch.addmm(MATRIX[0], x[:, 0, 0], MATRIX, beta=-2, alpha=-3),
    "BatchNorm": batch_norm(),
    "normalisation": lambda x: (x - CONSTANT) / CONSTANT.flip(0),
    "arithmetic": lambda x: 2 - torch.sub(-x, x.flip(1), alpha=3) * CONSTANT,
    "a residual sum": lambda x: x + x.relu().roll(1, 2),
    "a sum that broadcasts": lambda x: x + x.mean((2, 3), keepdim=True),
    "sum": lambda x: x.sum(-2),
    "average pool": nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    "average pool with ceil_mode and a divisor": nn.AvgPool2d(2, ceil_mode=True, divisor_override=3),
    "adaptive average pool": nn.AdaptiveAvgPool2d((2, 3)),
    "max-pool": nn.MaxPool2d(2),
    "overlapping max-pool": nn.MaxPool2d(3, 2, 1),
    "max-pool with dilation and ceil_mode": nn.MaxPool2d((2, 3), 2, (0, 1), (2, 1), ceil_mode=True),
    "adaptive max-pool": nn.AdaptiveMaxPool2d(1),
    "amax": lambda x: x.amax((1, 3)),
    "max": lambda x: x.max(1).values,
    "maximum": lambda x: torch.maximum(x, x[:, :1]).maximum(CONSTANT),
    "concatenation": lambda x: torch.cat([x.relu(), torch.ones_like(x), x[:, 1:3]], 1),
    "stack and split": lambda x: torch.stack(x.chunk(2, 1)[::-1]).transpose(0, 1),
    "indexing": lambda x: x[:, [2, 0, 2]].permute(0, 3, 1, 2)[:, ::2],
    "upsampling": nn.Upsample(scale_factor=2),
    "leaky ReLU": nn.LeakyReLU(0.1),
    "leaky ReLU above 1": nn.LeakyReLU(2.5, inplace=True),
    "PReLU": prelu(),
    "abs": torch.abs,
    "ReLU6": lambda x: f.relu6(8 * x),
    "clamp": lambda x: x.clamp(-0.3, 0.4) + x.clamp(max=0.1) + x.clamp_min(0.2),
    "hardsigmoid": lambda x: f.hardsigmoid(4 * x),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "SiLU": nn.SiLU(),
    "GELU": nn.GELU(),
    "GELU by tanh": nn.GELU("tanh"),
    "Hardswish": nn.Hardswish(),
    "sin": lambda x: (5 * x).sin(),
    "softmax": lambda x: x.softmax(1),
    "softmax on the last dimension": lambda x: x.softmax(-1),
}


def around(layer):
    """The layer between a random convolution and a random readout of four classes."""
    first = nn.Conv2d(2, 4, 3, padding=1)
    first.weight.data.normal_(0, 0.5)
    last = nn.Linear(layer(torch.zeros(1, 4, 5, 5)).numel(), 4)
    return lambda x: last(layer(first(x - 0.5)).flatten(1))


def points_in(threat, image, model):
    """Random ones, and for each rival those that a few steps of descent reach."""
    origin = image.expand(60, -1, -1, -1)
    points = [threat.sample(origin)]
    with torch.enable_grad():
        for share in 1, 0.5, 0.25, 0.1:
            point = points[-1].clone().requires_grad_()
            scores = model(point)
            (gradient,) = torch.autograd.grad((scores[range(60), [1, 2, 3] * 20] - scores[:, 0]).sum(), point)
            points.append(
                threat.project(origin, points[-1] + share * threat.eps * threat.direction(gradient, points[-1]))
            )
    return torch.cat(points)


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
@torch.no_grad()
def test_no_sampled_margin_is_below_its_bound(layer):
    torch.manual_seed(1)
    model = around(layer)
    graph = lower(record(model, torch.rand(1, 2, 5, 5)))
    for threat in Linf(1e-5), Linf(0.03), Linf(0.4), L2(0.3):
        image = (1.2 * torch.rand(1, 2, 5, 5) - 0.1).clamp(0, 1)
        points = points_in(threat, image, model)
        scores = model(points)
        torch.testing.assert_close(graph(points.double()), scores.double(), atol=1e-4, rtol=1e-4)
        lowest = (scores[:, :1] - scores[:, 1:]).amin(0)
        found = [interval_margins(graph, image.double(), torch.tensor([0]), threat)[0, 1:]]
        for schedule in None, TIGHTENING:
            reducer = Reducer(graph, image.double(), threat, schedule)
            list(reducer.run(0, torch.tensor([1, 2, 3])))
            found.append(reducer.result.least)
        for bound in found:
            assert (bound <= lowest).all()
            assert threat.eps > 1e-5 or (bound > lowest - 0.05).all()

    intervals = propagate(graph, image.double(), threat).intervals
    assert ((intervals[graph.output].lower <= scores) & (scores <= intervals[graph.output].upper)).all()
    for node in (node for node in graph.nodes.values() if isinstance(node.operator, Affine)):
        inputs = [torch.randn_like(intervals[source].lower) for source in node.inputs]
        row = torch.randn(1, node.size).double()
        backwards = sum((part * x).sum() for part, x in zip(node.operator.transpose(row), inputs, strict=True))
        torch.testing.assert_close(backwards, (row * node.operator.linear(*inputs)).sum())


def test_interval_margins_have_a_gradient_that_training_can_follow():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(12, 2)
    )
    images, labels = 0.3 * torch.rand(8, 1, 6, 6), torch.arange(8) % 2
    images += 0.6 * labels.view(-1, 1, 1, 1)
    optimiser = torch.optim.SGD(model.eval().parameters(), 0.3)
    proved = []
    for _ in range(40):
        margins = interval_margins(lower(record(model, images[:1]), torch.float32), images, labels, Linf(0.1))
        proved.append(int((margins > 0).sum()))
        optimiser.zero_grad()
        f.cross_entropy(-margins, labels).backward()
        optimiser.step()
    assert all(weight.grad.any() for weight in model.parameters())
    assert proved[0] < proved[-1] == 8
