"""The networks that our recipes make can all be bounded, as an audit calls them."""

import pytest
import torch
from torch import nn

from seawall.defences.baselines.voting import SoftVoting
from seawall.defences.ecoc.model import ECOC
from seawall.defences.sodef.fields import FIELDS
from seawall.defences.sodef.model import SODEF, ODEHead
from seawall.nets.catalogue import initialise, make_network
from seawall.nets.frozen import frozen
from seawall.nets.normalise import Normalise
from seawall.nets.spectral import SpectralConv2d
from seawall.nets.threaded import member_threads
from seawall.proofs.cheap import Allowance
from seawall.proofs.crown import Reducer
from seawall.proofs.errors import UnprovableError
from seawall.proofs.intervals import interval_margins
from seawall.proofs.lowering import lower
from seawall.proofs.prover import Prover
from seawall.proofs.tracing import record
from seawall.threats.linf import Linf

SHAPE = 1, 9, 9
CODE = torch.tensor([[1.0, 1, 1], [1, -1, -1], [-1, 1, -1]])


def network(name, outputs=3, width=0.125):
    body = make_network(name, SHAPE, outputs, width)
    initialise(body)
    return nn.Sequential(Normalise(0.3, 0.4), body.to(memory_format=torch.channels_last))


def sodef(field="sine", solver="fitted"):
    head = ODEHead(6, 3, dimension=4, field=field, time=1.0, solver=solver)
    head.flow.steps = 2
    return SODEF(network("cnn", 6), nn.Linear(6, 3), head)


MODELS = {
    "resnet": lambda: network("resnet"),
    "table5, wide enough for its spectral convolution": lambda: network("table5", width=0.5),
    "ecoc": lambda: ECOC([network("cnn", 1) for _ in range(3)], CODE, alike=True),
    "voting": lambda: SoftVoting([network("cnn") for _ in range(2)], alike=True),
    "sodef": sodef,
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_a_recipes_model_is_proved_at_a_small_eps(make):
    torch.manual_seed(0)
    model, images = make().eval(), torch.rand(3, *SHAPE)
    with frozen(model.modules()), member_threads(2):
        prover, labels = Prover(model, images, batch_size=16), model(images).argmax(1)
        # The last two labels are wrong.
        proved = prover.bound(images, (labels + torch.arange(3)) % 3, Linf(1e-5), allowance=Allowance(1e9))
    assert proved[0].sum() == 2
    assert not proved[range(3), labels].any()


@pytest.mark.parametrize("field", [field for field in FIELDS if field != "attractor"])
@torch.no_grad()
def test_each_of_sodefs_trained_fields_has_a_graph(field):
    model, images = sodef(field).eval(), torch.rand(3, *SHAPE)
    torch.testing.assert_close(lower(record(model, images[:1]))(images.double()).float(), model(images))


def test_the_attractor_is_refused_and_its_backbone_is_not():
    model, images = sodef("attractor").eval(), torch.rand(2, *SHAPE)
    with pytest.raises(UnprovableError):
        Prover(model, images, batch_size=2)
    backbone = model.undefended().eval()
    with torch.no_grad():
        torch.testing.assert_close(lower(record(backbone, images[:1]))(images.double()).float(), backbone(images))


def test_an_adaptive_solver_is_refused():
    with pytest.raises(UnprovableError, match="branch on the data"):
        Prover(sodef(solver="dopri5").eval(), torch.rand(2, *SHAPE), batch_size=2)


@torch.no_grad()
def test_ecocs_members_must_all_be_fooled_by_one_image():
    # Either bit can be flipped, but the pixel that flips one makes the other surer.
    members = [nn.Sequential(nn.Flatten(), nn.Linear(1, 1)) for _ in range(2)]
    for member, sign in zip(members, (1, -1), strict=True):
        member[1].weight.fill_(sign)
        member[1].bias.fill_(0.2 - sign * 0.5)
    model, image = ECOC(members, torch.tensor([[1.0, 1], [-1, -1]])).eval(), torch.full((1, 1, 1, 1), 0.5)
    graph = lower(record(model, image))
    reducer = Reducer(graph, image.double(), Linf(0.3))
    list(reducer.run(0, torch.tensor([1])))
    assert interval_margins(graph, image.double(), torch.tensor([0]), Linf(0.3))[0, 1] < 0 < reducer.result.least


def test_a_spectral_convolution_is_deployed_as_the_direct_one_that_is_proved():
    layer, images = SpectralConv2d(32, 32, 5), torch.rand(16, 32, 8, 8)
    direct = nn.Conv2d.forward(layer, images)
    assert not torch.equal(layer(images), direct)
    assert torch.equal(layer.eval()(images), direct)
    with frozen([layer]):
        assert torch.equal(layer(images), direct)
        assert not torch.equal(layer(images.requires_grad_()), direct)
