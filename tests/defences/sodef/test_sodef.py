import copy
import re
from pathlib import Path

import pytest
import torch
import torchdiffeq
from oracle import Case, assert_valid
from torch import nn

import seawall
from seawall.defences.sodef import stability
from seawall.defences.sodef.fields import FIELDS, Sine, StableLinear
from seawall.defences.sodef.flow import SOLVERS, Flow
from seawall.defences.sodef.model import ODEHead, max_distance
from seawall.runtime.seeds import seeded, stream


@pytest.fixture(scope="module")
def sodef_run(cnn_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "sodef"
    seawall.train("sodef", "sample", folder, epochs=8, backbone=cnn_run, progress=False)
    return folder


def random_sine(dimension=12):
    field = Sine(dimension)
    for weight in field.parameters():
        weight.detach().normal_(0, 0.3, generator=stream(0))
    return field, torch.randn(7, dimension, generator=stream(1))


@pytest.mark.parametrize(("dimension", "classes"), [(2, 2), (64, 10), (100, 100)])
def test_v_has_unit_columns_at_the_largest_equal_angle(dimension, classes):
    v = max_distance(dimension, classes)
    gram = torch.full((classes, classes), -1 / (classes - 1)).fill_diagonal_(1)
    torch.testing.assert_close(v.T @ v, gram, atol=1e-5, rtol=0)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_linear_field_follows_the_matrix_exponential(solver):
    with seeded(0):
        field, states = StableLinear(6), torch.randn(5, 6)
        field.factor.detach().add_(0.1 * torch.randn(6, 6))
    flow = Flow(field, 2.0, solver)
    flow.fit(states)
    exact = states @ torch.matrix_exp(-2.0 * field.factor @ field.factor.T)
    torch.testing.assert_close(flow(states), exact, atol=5e-3, rtol=0)


@pytest.mark.parametrize("by_rows", [True, False])
def test_the_closed_form_equals_autograd_in_values_and_gradients(by_rows):
    field, states = random_sine()
    jacobian = torch.stack(
        [torch.autograd.functional.jacobian(lambda z: field(0, z[None])[0], z, create_graph=True) for z in states]
    )
    forms = stability.terms(field, states, by_rows), stability.terms_of(field(0, states), jacobian, by_rows)
    torch.testing.assert_close(*forms)
    penalties = (stability.released_penalty(terms, (0.2, 10, 10)) for terms in forms)
    torch.testing.assert_close(*(torch.autograd.grad(penalty, list(field.parameters())) for penalty in penalties))


@pytest.mark.parametrize("name", sorted(FIELDS.keys() - {"none", "attractor"}))
def test_equation_7_is_finite_for_every_field_however_large_its_weights(name):
    with seeded(0):
        field, states = FIELDS[name](64), torch.randn(3, 64)
        for weight in field.parameters():
            weight.detach().normal_()
    stability.equation7(field, states).backward()
    assert all(weight.grad.isfinite().all() for weight in field.parameters())
    assert any(weight.grad.any() for weight in field.parameters())


def test_the_step_count_follows_the_field_and_meets_the_tolerance():
    field, states = random_sine()
    gentle, stiff = Flow(field), Flow(copy.deepcopy(field))
    stiff.field.layer.weight.detach().copy_(6 * torch.eye(12))
    gentle.field.layer.weight.detach().copy_(0.2 * torch.eye(12))
    for flow in gentle, stiff:
        flow.fit(states)
        times = torch.tensor([0.0, 5.0]).double()
        exact = torchdiffeq.odeint(copy.deepcopy(flow.field).double(), states.double(), times, rtol=1e-9, atol=1e-9)
        torch.testing.assert_close(flow(states), exact[-1].float(), atol=5e-3, rtol=0)
    assert stiff.steps > 4 * gentle.steps


@pytest.mark.parametrize("solver", ["fitted", "dopri5"])
def test_a_diverging_ode_ends_in_a_clear_error(solver):
    flow, states = Flow(FIELDS["linear"](4), 5.0, solver), torch.ones(2, 4)
    flow.field.layer.weight.detach().copy_(300 * torch.eye(4))

    def solve():
        flow.fit(states)
        flow(states)

    with pytest.raises(seawall.TrainingError, match="too stiff, or diverges"):
        solve()


def test_the_default_flow_contracts_and_keeps_the_backbones_decisions(sodef_run, cnn):
    model = seawall.load(sodef_run)
    result = cnn.audit(model, eps=0.06, effort="quick")
    found = result.details["sodef"]
    assert found["shares"]["stable"] >= 0.99
    assert found["change_left"] < 0.05
    assert result.clean_accuracy == result.details["backbone"]["clean_accuracy"]
    assert torch.equal(model(result.adversarial).argmax(1), cnn.model(result.adversarial).argmax(1))
    assert result.robust_accuracy <= result.details["backbone"]["robust_accuracy"]
    assert next(stage.broke for stage in result.stages if stage.name == "transfer from the backbone") > 0
    torch.testing.assert_close(model(cnn.x[:1]), model(cnn.x)[:1], atol=1e-4, rtol=0)
    torch.testing.assert_close(model.undefended()(cnn.x), cnn.model(cnn.x))


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_the_default_head_suits_a_backbone_of_any_scale_and_with_no_last_layer(scale, cnn, sample):
    class Scaled(nn.Sequential):
        def forward(self, x):
            return scale * super().forward(x)

    model = seawall.train("sodef", sample, epochs=2, backbone=Scaled(cnn.model), progress=False)
    assert torch.equal(model(cnn.x).argmax(1), cnn.model(cnn.x).argmax(1))


def test_a_flow_that_shrinks_everything_alike_contracts_nothing():
    field, states = FIELDS["linear"](4), torch.randn(30, 4, generator=stream(0))
    field.layer.weight.detach().copy_(-torch.eye(4))
    field.layer.bias.detach().zero_()
    found = stability.describe(Flow(field, time=3), states, states, torch.arange(30) % 3)
    assert found["change_left"] == pytest.approx(1, abs=1e-3)


def test_a_field_that_learns_with_its_map_contracts(cnn, sample):
    settings = {"field": "bistable-sine", "regulariser": "gathering", "penalties": [0.001, 1, 1], "field_share": 1}
    model = seawall.train("sodef", sample, epochs=20, backbone=cnn.model, settings=settings, progress=False)
    assert model.describe_defence(cnn.x, cnn.x, cnn.y)["sodef"]["change_left"] < 0.5
    assert (model(cnn.x).argmax(1) == cnn.y).float().mean() > 0.6


def test_the_manuals_calls_take_the_model_apart(sodef_run, cnn):
    names = {"model": seawall.load(sodef_run), "images": cnn.x}
    manual = (Path(__file__).parents[3] / "docs/sodef.md").read_text()
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], names)
    assert names["start"].shape == names["end"].shape == (len(cnn.x), 64)
    torch.testing.assert_close(names["scores"], names["model"](cnn.x), atol=1e-4, rtol=0)
    torch.testing.assert_close(names["bare_scores"], cnn.model(cnn.x))


def test_the_report_shows_stability_and_the_backbone(cli, sodef_run, tmp_path):
    printed = cli("audit", sodef_run, "--data", "sample", "--eps", 0.06, "--n", 20, "--out", tmp_path)[1]
    assert "the backbone alone" in printed
    page = (tmp_path / "report.html").read_text()
    assert all(
        part in page for part in ("Stability of the ODE", "of a small change", "the backbone alone", "Eigenvalues")
    )


@pytest.mark.parametrize("finetune", [False, True])
def test_a_users_backbone_is_frozen_or_tuned_but_never_changed(finetune, sample, tmp_path):
    with seeded(0):
        backbone = nn.Sequential(nn.Conv2d(1, 4, 7, 7), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 10))
    before = copy.deepcopy(backbone.state_dict())
    options = {"backbone": backbone, "settings": {"finetune": finetune}, "progress": False}
    model = seawall.train("sodef", sample, tmp_path / "run", epochs=5, **options)
    torch.testing.assert_close(backbone.state_dict(), before, rtol=0, atol=0)
    assert backbone.training
    assert torch.equal(model.backbone.model[1].running_mean, before["1.running_mean"]) != finetune
    with pytest.raises(seawall.InputError, match="your own code"):
        seawall.load(tmp_path / "run")
    assert torch.equal(seawall.load(tmp_path / "run", backbone=backbone)(sample[0]), model(sample[0]))


class Snapping(nn.Module):
    """A flow that pulls a backbone's scores onto the winner's corner. It keeps the class, and hides the gradient."""

    def __init__(self):
        super().__init__()
        self.sharpness = nn.Parameter(torch.tensor(50.0))

    def forward(self, time, state):
        return 4 * ((self.sharpness * state).softmax(1) - state)


class Foreign(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.backbone, self.field, self.last = backbone, Snapping(), nn.Linear(10, 10, bias=False)
        self.last.weight.detach().copy_(5 * torch.eye(10))

    def forward(self, x):
        times = torch.tensor([0.0, 2.0])
        return self.last(torchdiffeq.odeint_adjoint(self.field, self.backbone(x), times, rtol=1e-3, atol=1e-3)[-1])


def test_a_flow_that_masks_gradients_gets_no_inflated_figure(sodef_run, cnn):
    case = Case(cnn.model, cnn.x[:60], cnn.y[:60])
    model = seawall.load(sodef_run)
    model.head = ODEHead(10, 10, 10, Snapping(), time=4)
    model.backbone, model.readout, model.centres = cnn.model, nn.Identity(), 10 * torch.eye(10)
    for layer in model.head.project, model.head.output:
        layer.weight.detach().copy_(torch.eye(10))
        layer.bias.detach().zero_()
    bare, masked = case.audit(eps=0.1), case.audit(model, eps=0.1)
    naive = model(seawall.attacks.pgd(model, case.x, case.y, 0.1, steps=10)).argmax(1) == case.y
    assert naive.sum() > bare.robust.sum() + 3
    assert masked.robust.sum() <= bare.robust.sum()
    assert_valid(masked, model, case.x, case.y)


def test_an_adjoint_ode_built_elsewhere_is_unmasked(cnn):
    case = Case(cnn.model, cnn.x[:12], cnn.y[:12])
    bare, masked = case.audit(eps=0.1), case.audit(Foreign(cnn.model), eps=0.1, effort="quick")
    assert masked.robust.sum() <= bare.robust.sum()
    assert masked.findings
