"""The attacks reach a linear model's optimum, and are as strong as their peers on a trained network."""

from functools import partial

import foolbox
import pytest
import torch
from cleverhans.torch.attacks.carlini_wagner_l2 import carlini_wagner_l2
from cleverhans.torch.attacks.fast_gradient_method import fast_gradient_method
from cleverhans.torch.attacks.projected_gradient_descent import projected_gradient_descent
from oracle import EPS, Case, linear_case
from pyautoattack import AutoAttack

from seawall import InputError, attacks
from seawall.attacks import losses
from seawall.attacks.engine import Attack, Engine, Keep, Rows
from seawall.attacks.steps import Cosine
from seawall.models.scores import lead
from seawall.models.surfaces import own_surface
from seawall.runtime.seeds import seeded
from seawall.threats.catalogue import make_threat

NETWORK_EPS = {"linf": 0.1, "l2": 1.5}
WHITE_BOX = {
    "pgd": attacks.pgd,
    "pgd, margin": partial(attacks.pgd, loss="margin"),
    "apgd": attacks.apgd,
    "targeted apgd": partial(attacks.apgd, loss="dlr", targets=9),
}


def survivors(case, adversarial, norm, eps):
    assert make_threat(norm, eps).scaled(1.0001).contains(case.x, adversarial.detach()).all()
    return (case.model(adversarial).argmax(1) == case.y) & (case.model(case.x).argmax(1) == case.y)


@pytest.mark.parametrize("norm", EPS)
@pytest.mark.parametrize("name", WHITE_BOX)
def test_each_attack_solves_a_two_class_linear_model(name, norm):
    case = linear_case(2)
    adversarial = WHITE_BOX[name](case.model, case.x, case.y, EPS[norm], norm)
    assert torch.equal(survivors(case, adversarial, norm, EPS[norm]), case.robust(norm))


@pytest.mark.parametrize("norm", EPS)
def test_the_engine_reaches_the_closed_form_lead(norm):
    case = linear_case(2)
    attack = Attack(losses.margin, Cosine(1.0), 20, Keep.LAST)
    point = Engine(make_threat(norm, EPS[norm])).run(attack, own_surface(case.model), Rows(case.x, case.y)).point
    torch.testing.assert_close(lead(case.model(point), case.y).double(), case.worst_lead(norm), rtol=0, atol=1e-3)


def test_fgsm_and_square_solve_it_under_linf():
    case = linear_case(2, shape=(1, 4, 4))
    for attack in attacks.fgsm, partial(attacks.square, queries=400):
        assert torch.equal(
            survivors(case, attack(case.model, case.x, case.y, 0.03), "linf", 0.03), case.robust("linf", 0.03)
        )


def test_carlini_wagner_finds_the_nearest_error():
    case = linear_case(2, count=30)
    case.x = 0.25 + case.x / 2
    case.y = case.model(case.x).argmax(1)
    weight = case.model[1].weight
    nearest = lead(case.model(case.x), case.y) / (weight[0] - weight[1]).norm()
    adversarial = attacks.carlini_wagner(case.model, case.x, case.y, steps=150, searches=6)
    assert (case.model(adversarial).argmax(1) != case.y).all()
    torch.testing.assert_close((adversarial - case.x).flatten(1).norm(dim=1), nearest, rtol=0.05, atol=0.01)


def test_rows_leave_the_batch_once_they_succeed(case):
    sizes = []

    def surface(pixels, labels):
        sizes.append(len(pixels))
        return own_surface(case.model)(pixels, labels)

    Engine(make_threat("linf", EPS["linf"])).run(Attack(losses.margin, Cosine(1.0), 5), surface, Rows(case.x, case.y))
    assert sizes[:2] == [100, 90]
    assert case.robust().sum() <= sizes[-1] < 90


def test_fgsm_equals_cleverhans(cnn):
    theirs = fast_gradient_method(cnn.model, cnn.x, 0.06, torch.inf, 0, 1, cnn.y)
    assert ((attacks.fgsm(cnn.model, cnn.x, cnn.y, 0.06) - theirs).abs() > 1e-6).float().mean() < 1e-3


def cleverhans_pgd(case, norm, eps):
    order = torch.inf if norm == "linf" else 2
    return projected_gradient_descent(case.model, case.x, eps, eps / 4, 20, order, 0, 1, case.y, sanity_checks=False)


def foolbox_pgd(case, norm, eps):
    attack = (foolbox.attacks.LinfPGD if norm == "linf" else foolbox.attacks.L2PGD)(rel_stepsize=0.25, steps=20)
    return attack(foolbox.PyTorchModel(case.model, (0, 1), device="cpu"), case.x, case.y, epsilons=eps)[1]


def autoattack(name, case, norm, eps):
    peer = AutoAttack(case.model, eps=eps, norm=norm.capitalize(), seed=0)
    peer.attacks_to_run, peer.square.n_queries, peer.apgd_targeted.n_target_classes = [name], 300, 3
    peer.apgd.n_iter = peer.apgd_targeted.n_iter = 20
    return peer.run_standard_evaluation(case.x, case.y)[0]


# Ours, the peer's, and how many more of the 100 images ours may leave by chance.
PEERS = {
    "pgd, CleverHans": (partial(attacks.pgd, steps=20), cleverhans_pgd, 1),
    "pgd, Foolbox": (partial(attacks.pgd, steps=20), foolbox_pgd, 1),
    "apgd": (partial(attacks.apgd, steps=20), partial(autoattack, "apgd-ce"), 1),
    "targeted apgd": (partial(attacks.apgd, steps=20, loss="dlr", targets=3), partial(autoattack, "apgd-t"), 1),
    "square": (partial(attacks.square, queries=300), partial(autoattack, "square"), 3),
}


@pytest.mark.parametrize("norm", NETWORK_EPS)
@pytest.mark.parametrize("name", PEERS)
def test_each_attack_is_as_strong_as_a_peers(cnn, name, norm):
    (ours, theirs, luck), eps = PEERS[name], NETWORK_EPS[norm]
    with seeded(0):
        left_by_peer = survivors(cnn, theirs(cnn, norm, eps), norm, eps).sum()
    assert left_by_peer < survivors(cnn, cnn.x, norm, eps).sum() - 3
    assert survivors(cnn, ours(cnn.model, cnn.x, cnn.y, eps, norm), norm, eps).sum() <= left_by_peer + luck


def test_carlini_wagner_is_as_near_as_cleverhans(cnn):
    rows = (cnn.model(cnn.x).argmax(1) == cnn.y).nonzero()[:3, 0]
    case = Case(cnn.model, cnn.x[rows], cnn.y[rows])
    ours = attacks.carlini_wagner(case.model, case.x, case.y, steps=80, searches=4, lr=0.03)
    # CleverHans shares one constant across a batch, so it gets one image at a time.
    options = {"lr": 0.03, "max_iterations": 80, "binary_search_steps": 4}
    theirs = torch.cat(
        [carlini_wagner_l2(case.model, x[None], 10, y[None], **options) for x, y in zip(case.x, case.y, strict=True)]
    )
    assert (case.model(torch.cat([ours, theirs])).argmax(1) != case.y.repeat(2)).all()
    assert ((ours - case.x).flatten(1).norm(dim=1) <= 1.05 * (theirs - case.x).flatten(1).norm(dim=1)).all()


def test_a_bounded_carlini_wagner_returns_nothing_past_its_bound(case):
    adversarial = attacks.carlini_wagner(case.model, case.x, case.y, EPS["l2"], steps=100, searches=4, lr=0.02)
    left = survivors(case, adversarial, "l2", EPS["l2"])
    assert left[case.robust("l2")].all()
    assert left.sum() <= case.robust("l2").sum() + 8


@pytest.mark.parametrize("attack", [attacks.fgsm, attacks.pgd, attacks.apgd, attacks.carlini_wagner])
@pytest.mark.parametrize("hide", [torch.Tensor.detach, torch.Tensor.round, lambda x: torch.from_numpy(x.numpy())])
def test_a_gradient_attack_on_a_model_with_no_gradient_says_so(case, attack, hide):
    with pytest.raises(InputError, match=r"follows the model's gradient.*attacks\.square"):
        attack(lambda x: case.model(hide(x)), case.x, case.y, 0.01)


def test_apgd_says_what_its_targets_are(case):
    with pytest.raises(InputError, match="how many of the nearest classes"):
        attacks.apgd(case.model, case.x, case.y, 0.01, targets=case.y.roll(1))


def test_a_loss_of_ones_own_steers_the_attack(case):
    def towards_class_two(scores, labels, targets):
        return -torch.nn.functional.cross_entropy(scores, torch.full_like(labels, 2), reduction="none")

    own, usual = (attacks.pgd(case.model, case.x, case.y, 0.05, loss=loss) for loss in (towards_class_two, "margin"))
    assert case.model(own).log_softmax(1)[:, 2].mean() > case.model(usual).log_softmax(1)[:, 2].mean() + 0.5
