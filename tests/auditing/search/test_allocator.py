"""Where the allocator spends its passes, and when it stops."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from oracle import linear_case
from safetensors.torch import load_file
from torch import nn

import seawall
from seawall.attacks.engine import Outcome
from seawall.auditing.search.allocator import EXPLORATION, Allocator
from seawall.auditing.search.effort import Effort
from seawall.auditing.search.forecast import Weights
from seawall.auditing.search.moves import FIRST_STEP, MOVES, Move
from seawall.auditing.unmasking.diagnosis import own_guide
from seawall.data.sources import load_test
from seawall.nets import compact
from seawall.nets.normalise import Normalise

EFFORT = Effort(targets=4, least_passes=60, most_passes=240, passes_per_break=5_000)


@dataclass
class AllocatorAlone:
    """A protocol with no first attack, probes or checks, so that every pass and break is the allocator's."""

    effort: Effort = EFFORT
    name = "allocator"

    def __call__(self, context, effort):
        self.prepare(context)
        self.images = len(context.open_images())
        self.allocator = Allocator(context, {own_guide(context): 1.0}, self.effort)
        self.allocator.run()
        return []

    def prepare(self, context):
        pass

    @property
    def passes_for_an_image(self):
        return self.allocator.spent / self.images


def allocated(case, eps=None, **effort):
    protocol = AllocatorAlone(replace(EFFORT, **effort))
    return protocol, case.audit(eps=eps, protocol=protocol)


def test_a_few_large_images_do_not_pay_for_a_batch_of_twelve():
    def spent(side):
        torch.manual_seed(0)
        model = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, 10))
        x, protocol = torch.rand(3, 3, side, side), AllocatorAlone()
        result = seawall.audit(model, (x, model(x).argmax(1)), 1e-6, protocol=protocol, proofs=False, progress=False)
        assert result.robust.all()
        return protocol.passes_for_an_image

    assert EFFORT.least_passes <= spent(224) < spent(32) / 2


def only_these_break(monkeypatch, names, chance):
    """The named moves are real for this share of their rows. Every other attempt stays at the clean image."""
    real = Move.run

    def run(move, context, guide, images, targets, best):
        outcome = Outcome(context.origin[images], context.leads(images, context.origin[images]))
        if move.name in names:
            lucky = torch.rand(len(images), generator=context.generator) < chance
            found = real(move, context, guide, images[lucky], targets[lucky], best[lucky])
            outcome.point[lucky], outcome.gap[lucky] = found
        return outcome

    monkeypatch.setattr(Move, "run", run)


@pytest.fixture(scope="module")
def buried():
    """A CNN from two epochs of `pgd-at` at Linf 0.1. In L2, its shoes turn into bags, but not at the first step."""
    model = nn.Sequential(Normalise(0, 1), compact.cnn((1, 28, 28), 10, width=0.5))
    model.load_state_dict(load_file(Path(__file__).with_name("buried_targets.safetensors")))
    x, y = load_test("sample").batch()
    shoes = (y == 7).nonzero()[:40, 0]

    def audit(**options):
        return seawall.audit(model, (x[shoes], y[shoes]), 1.5, "l2", proofs=False, progress=False, **options)

    return audit


def test_the_seed_alone_decides_the_search(buried):
    first = buried(seed=3)
    torch.rand(1)
    again, other = buried(seed=3), buried(seed=4)
    assert torch.equal(first.adversarial, again.adversarial)
    assert [(stage.name, stage.passes) for stage in first.stages] == [(s.name, s.passes) for s in again.stages]
    assert not torch.equal(first.adversarial, other.adversarial)


def test_a_target_that_starts_flat_is_still_pursued(buried):
    assert buried(effort="standard").robust.sum() <= buried(effort="thorough").robust.sum() + 1


def test_pairs_that_look_hopeless_get_a_share_of_the_passes():
    protocol, result = allocated(linear_case(count=300), least_passes=240)
    pairs = protocol.allocator.pairs
    gap, passes = pairs.gap[pairs.is_open], pairs.passes[pairs.is_open]
    farthest = gap > gap.quantile(0.75)
    assert (passes[farthest] > FIRST_STEP.passes).float().mean() > 0.2
    assert sum(stage.passes for stage in result.stages if stage.name == EXPLORATION) > 0.08 * result.passes


def test_near_misses_get_more_passes_than_far_ones():
    pairs = allocated(linear_case(count=300))[0].allocator.pairs
    passes = pairs.passes[pairs.is_open][pairs.gap[pairs.is_open].argsort()]
    assert passes[:30].mean() > 5 * passes[len(passes) // 2 :].mean()


def test_a_move_that_pays_on_this_model_is_given_more_of_the_passes(monkeypatch):
    only_these_break(monkeypatch, ["more steps"], chance=0.5)

    def survivors():
        return int(allocated(linear_case(count=400), eps=0.05, most_passes=60)[1].robust.sum())

    learning = survivors()
    monkeypatch.setattr(Weights, "given", lambda weights, features, broke: weights)
    assert learning < 0.8 * survivors()


@pytest.mark.parametrize(("passes_per_break", "expected"), [(0, EFFORT.least_passes), (math.inf, EFFORT.most_passes)])
def test_the_passes_stay_within_the_efforts_budget(passes_per_break, expected):
    protocol, _ = allocated(linear_case(count=300), passes_per_break=passes_per_break)
    assert expected <= protocol.passes_for_an_image <= 1.25 * expected


def test_the_search_goes_on_while_breaks_are_cheap_and_stops_where_none_is_left(monkeypatch):
    easy, result = allocated(linear_case(count=300))
    assert torch.equal(result.robust, linear_case(count=300).robust())
    assert easy.passes_for_an_image < 1.5 * EFFORT.least_passes

    only_these_break(monkeypatch, [move.name for move in MOVES], chance=0.05)
    assert allocated(linear_case(count=300), eps=0.05)[0].passes_for_an_image > 2 * EFFORT.least_passes


def test_the_nearest_misses_are_restarted_before_the_search_stops():
    _, result = allocated(linear_case(count=300), least_passes=0, passes_per_break=0)
    assert {"restarts with small steps", "from outside the threat"} <= {s.name for s in result.stages if s.passes}


def test_only_a_thorough_search_ends_with_one_that_needs_no_gradient(buried):
    for effort in "standard", "thorough":
        assert any(stage.name == "black-box search" for stage in buried(effort=effort).stages) == (effort == "thorough")


def test_a_target_that_a_proof_excludes_is_not_attacked(case):
    class WithProofs(AllocatorAlone):
        def prepare(self, context):
            images = context.open_images()
            proved = torch.zeros(len(images), 5, dtype=torch.bool)
            proved[:, 2] = case.robust()[images]
            context.ledger.prove_pairs(images, proved, context.threat.eps)

    case.audit(protocol=(protocol := WithProofs()))
    pairs = protocol.allocator.pairs
    robust = case.robust()[pairs.images]
    assert set(pairs.targets[robust].tolist()) == {0, 1, 3, 4}
    assert 2 in pairs.targets[~robust]
