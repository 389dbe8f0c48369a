"""The forecast's learning, and the script that fits the weights that it starts from."""

import importlib
from pathlib import Path

import pytest
import torch
from oracle import EPS

from seawall.auditing.search.forecast import SLOPES, Forecast, Weights
from seawall.auditing.search.moves import MOVES


@pytest.fixture
def fitting(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    return importlib.import_module("audit_fit")


def simulated(weights, attempts, generator):
    """Attempts with one guide, which break their pairs as often as these weights say."""
    measured = torch.randn(attempts, len(SLOPES), generator=generator) * 2
    moves = torch.eye(len(MOVES))[torch.randint(len(MOVES), (attempts,), generator=generator)]
    features = torch.column_stack([measured, torch.ones(attempts), moves, torch.ones(attempts)]).double()
    return features, torch.rand(attempts, generator=generator) < (features @ weights).sigmoid()


def test_learning_round_by_round_finds_a_models_own_odds():
    generator, weights = torch.Generator().manual_seed(0), Weights.prior(guides=1)
    truth = weights.mean + torch.randn(len(weights.mean), generator=generator) * weights.precision.diag() ** -0.5
    features = simulated(truth, 1000, generator)[0]

    def error():
        return (features @ (weights.mean - truth)).abs().mean()

    before = error()
    for _ in range(100):
        weights = weights.given(*simulated(truth, 200, generator))
    assert error() < 0.2 * before


def test_the_chances_that_choose_a_round_are_those_that_it_learns_from(case, monkeypatch):
    learn, errors = Forecast.features, []

    def features(forecast, choice):
        found = learn(forecast, choice)
        chances = forecast.chances()[choice.rows, choice.move, choice.guide]
        errors.append(((found @ forecast.weights.mean).sigmoid() / chances - 1).abs().max())
        return found

    monkeypatch.setattr(Forecast, "features", features)
    case.audit()
    assert len(errors) > 3
    assert max(errors) < 1e-6


def test_the_fit_recovers_the_weights_behind_its_traces(fitting):
    generator, prior = torch.Generator().manual_seed(0), Weights.prior(guides=1)
    spread = prior.precision.diag() ** -0.5
    shared = prior.mean.clone()
    shared[: len(SLOPES)] *= -0.5
    shared[len(SLOPES) + 1 : -1] = torch.linspace(-3, 0, len(MOVES))
    audits = (shared + spread * torch.randn(len(spread), generator=generator) for _ in range(100))
    slopes, odds = fitting.fit([simulated(own, 1000, generator) for own in audits]).split([len(SLOPES), len(MOVES)])
    assert torch.allclose(slopes, shared[: len(SLOPES)], atol=0.1)
    assert torch.allclose(odds, shared[len(SLOPES) + 1 : -1], atol=0.5)


def test_a_recorded_trace_has_several_moves_and_both_outcomes(fitting, cnn):
    features, broke = fitting.record(fitting.Case("cnn", cnn.model, cnn.x, cnn.y, "l2", 20 * EPS["l2"]), seed=0)
    assert features[:, len(SLOPES) + 1 :][:, : len(MOVES)].any(0).sum() > len(MOVES) / 2
    assert 0 < broke.sum() < len(broke) == len(features)
