"""The search against exact answers."""

import itertools

import pytest
import torch
from oracle import EPS, linear_case
from tiny_networks import with_margin
from torch import nn

from seawall.proofs import branching, capture, crown
from seawall.proofs.cheap import CROWN_OVERHEAD, Allowance
from seawall.proofs.crown import Reducer
from seawall.proofs.intervals import interval_margins
from seawall.proofs.lowering import lower
from seawall.proofs.prover import Prover, Rounds, Seconds
from seawall.proofs.search import ImageSearch
from seawall.proofs.tracing import record
from seawall.threats.catalogue import make_threat
from seawall.threats.linf import Linf

EVERYTHING = Allowance(per_image=float("inf"))


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_the_cheap_bounds_are_exact_on_a_linear_model(norm):
    case = linear_case()
    proved = Prover(case.model, case.x, batch_size=16).bound(case.x, case.y, make_threat(norm, EPS[norm]))
    certified, leads = proved.sum(1) == proved.shape[1] - 1, case.worst_lead(norm)
    clear = leads.abs() > 1e-3
    assert 0 < certified.sum() < len(certified)
    assert torch.equal(certified[clear], leads[clear] > 0)
    assert not certified[leads <= 0].any()


@pytest.mark.parametrize("threshold", [0.0, 0.5])
def test_a_single_output_is_compared_with_its_threshold(threshold):
    def model(x):
        logit = 4 * x.flatten(1).mean(1, keepdim=True) - 2
        return logit.sigmoid() if threshold else logit

    images = torch.tensor([0.1, 0.39, 0.41, 0.59, 0.61, 0.9, 0.9]).view(-1, 1, 1, 1).expand(-1, 1, 2, 2)
    labels = torch.tensor([0, 0, 0, 1, 1, 1, 0])
    proved = Prover(model, images, batch_size=4, threshold=threshold).bound(images, labels, Linf(0.1))
    assert proved.any(1).tolist() == [True, True, False, False, True, True, False]


@torch.no_grad()
def searched(model, image, threat, attack=True):
    def predict(points):
        return model(points).argmax(1) if attack else torch.zeros(len(points), dtype=torch.long)

    search = ImageSearch(lower(record(model, image)), image, 0, threat, predict)
    list(itertools.islice(search.rounds(torch.tensor([1]), keep_order=False), 60))
    return search


def test_branch_and_bound_agrees_with_an_exact_solver():
    branches = []
    for seed in range(8):
        model, image, threat = with_margin(seed, 0.01)
        search = searched(model, image, threat)
        assert search.proved[1]
        branches.append(search.branches)

        model[-1].bias.data[0] -= 0.0101
        assert not searched(model, image, threat, attack=False).proved.any()

        model[-1].bias.data[0] -= 0.03
        found = searched(model, image, threat).counterexample[None]
        assert model(found).argmax() == 1
        assert threat.contains(image, found)
    assert sum(count > 1 for count in branches) >= 4


@pytest.fixture(scope="module")
def needs_branches():
    model, image, threat = with_margin(1, 0.01)
    return Prover(model, image, batch_size=4), image, threat


def test_a_count_of_rounds_repeats_what_a_clock_allowed(needs_branches):
    prover, image, threat = needs_branches
    assert not prover.bound(image, torch.tensor([0]), threat, allowance=EVERYTHING).any()
    whole = prover.search(image[0], 0, threat, Seconds(60))
    assert whole.proved.tolist() == [False, True]
    assert prover.search(image[0], 0, threat, whole.rounds).proved[1]

    ticks = itertools.count()
    cut = prover.search(image[0], 0, threat, Seconds(whole.rounds.count, clock=ticks.__next__))
    again = prover.search(image[0], 0, threat, cut.rounds)
    assert 0 < cut.branches == again.branches < whole.branches
    assert not (cut.proved | again.proved).any()
    assert torch.equal(cut.starts, again.starts)
    assert threat.contains(image, cut.starts).all()
    assert cut.start_rivals.unique().tolist() == [1]
    assert not prover.search(image[0], 0, threat, Rounds(0)).proved.any()


@pytest.mark.parametrize(("module", "limit", "value"), [(branching, "MOST_BYTES", 500), (crown, "MOST_ENTRIES", 10)])
def test_a_search_that_runs_out_of_memory_ends_without_a_proof(needs_branches, monkeypatch, module, limit, value):
    prover, image, threat = needs_branches
    monkeypatch.setattr(module, limit, value)
    result = prover.search(image[0], 0, threat, Rounds(1000))
    assert not result.proved.any()
    assert result.rounds.count < 30


def test_a_bound_that_float64_does_not_confirm_closes_no_branch(needs_branches, monkeypatch):
    prover, image, threat = needs_branches
    monkeypatch.setattr(branching, "confirm", lambda network, margins, *_: margins.bias * torch.nan)
    assert not prover.search(image[0], 0, threat, Rounds(30)).proved.any()


def test_only_the_open_pairs_are_worked_on(case):
    prover, threat = Prover(case.model, case.x, batch_size=16), Linf(EPS["linf"])
    every = prover.bound(case.x, case.y, threat)
    some = torch.rand(every.shape, generator=torch.Generator().manual_seed(0)) < 0.5
    assert torch.equal(prover.bound(case.x, case.y, threat, some), every & some)
    row = int(every.sum(1).argmax())
    rivals = every[row].nonzero()[:2, 0].tolist()
    result = prover.search(case.x[row], int(case.y[row]), threat, Rounds(5), rivals)
    assert result.proved.nonzero()[:, 0].tolist() == rivals


def test_hopeless_bounds_stop_early_and_never_export(monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Flatten(), nn.LazyLinear(10)
    )
    images = torch.rand(200, 3, 20, 20)
    labels, bounded, reduced = model(images).argmax(1), [], []
    monkeypatch.setattr(capture.Capture, "_export", lambda _: pytest.fail("exported"))
    monkeypatch.setattr("seawall.proofs.cheap.interval_margins", counted(bounded))
    monkeypatch.setattr(Reducer, "run", lambda *_: reduced.append(1) or ())
    assert not Prover(model, images, batch_size=16).bound(images, labels, Linf(0.3)).any()
    assert 0 < sum(bounded) < 20
    assert not reduced


def test_crown_goes_on_while_it_proves_and_stops_soon_after(monkeypatch):
    # Intervals lose that the two ReLUs cancel. CROWN proves the dark images, and nothing can prove the bright ones.
    def model(x):
        total = x.flatten(1).sum(1, keepdim=True)
        return torch.cat([9 * (total.relu() - total.relu()) + 2, total], 1)

    images, runs, run = torch.tensor([0.3] * 30 + [0.49] * 30).view(-1, 1, 1, 1).expand(-1, 1, 2, 2), [], Reducer.run
    monkeypatch.setattr(Reducer, "run", lambda *given: runs.append(1) or run(*given))
    allowance = Allowance(per_image=1, free_multiplications=CROWN_OVERHEAD)
    proved = Prover(model, images, batch_size=4).bound(images, torch.zeros(60).long(), Linf(0.1), allowance=allowance)
    assert proved[:, 1].tolist() == [True] * 30 + [False] * 30
    assert len(runs) < 40


def counted(sizes):
    return lambda graph, images, *rest: sizes.append(len(images)) or interval_margins(graph, images, *rest)
