"""Fit the weights that the search's forecast starts from, on attempts recorded during audits of validation images."""

from unittest.mock import patch

import torch
from audit_models import Case, model_options, outside_cases, tuning_cases
from torch import Tensor

from seawall import audit
from seawall.auditing.search.allocator import Allocator
from seawall.auditing.search.effort import EFFORTS, Effort
from seawall.auditing.search.forecast import SLOPES, Weights
from seawall.auditing.search.moves import MOVES

RECORDING = Effort(targets=9, least_passes=150, most_passes=300, passes_per_break=10_000)
VALIDATION_IMAGES, ITERATIONS = 500, 8
# How far the moves' log odds may be expected to lie from their mean. Without it, a move that happened to break nothing
# would get odds of minus infinity.
ODDS_SPREAD = 0.7

Trace = tuple[Tensor, Tensor]  # the features of each attempt, and whether it broke its pair


def record(case: Case, seed: int) -> Trace | None:
    """Audit with noise on the choice of move and guide, so that those which the forecast dislikes are seen too."""
    rounds, given, likeliest = [], Weights.given, Allocator._likeliest

    def recorded(weights, features, broke):
        rounds.append((features, broke))
        return given(weights, features, broke)

    def noisy(allocator, rates):
        return likeliest(allocator, rates * torch.randn(rates.shape[1:], generator=allocator.context.generator).exp())

    with (
        patch.object(Weights, "given", recorded),
        patch.object(Allocator, "_likeliest", noisy),
        patch.dict(EFFORTS, standard=RECORDING),
    ):
        audit(case.model, (case.x, case.y), case.eps, case.norm, seed=seed, proofs=False, progress=False)
    if not rounds:
        return None
    features, broke = zip(*rounds, strict=True)
    return torch.cat(features), torch.cat(broke)


def fit(traces: list[Trace]) -> Tensor:
    """Empirical Bayes: the slopes and the moves' odds under which the traces are likeliest, by Newton's method.

    Each audit has weights of its own around these, so a few rough models do not set the odds for all.
    """
    start = Weights.prior(guides=0).mean
    fitted = torch.arange(len(start))
    fitted = fitted[fitted != len(SLOPES)]  # the model's odds would only shift every move's
    values = start[fitted]
    shrinkage = torch.block_diag(torch.zeros(len(SLOPES), len(SLOPES)), torch.eye(len(MOVES)) - 1 / len(MOVES))
    shrinkage = shrinkage.double() / ODDS_SPREAD**2
    for _ in range(ITERATIONS):
        gradient, curvature = -shrinkage @ values, shrinkage.clone()
        for features, broke in traces:
            prior = Weights.prior(guides=features.shape[1] - len(start))
            prior.mean[fitted] = values
            posterior = prior.given(features, broke)
            gradient += (prior.precision @ (posterior.mean - prior.mean))[fitted]
            information = prior.precision - prior.precision @ torch.linalg.solve(posterior.precision, prior.precision)
            curvature += information[fitted][:, fitted]
        values = values + torch.linalg.solve(curvature, gradient)
    return values


def main():
    parser = model_options(__doc__)
    parser.add_argument("--seeds", type=int, default=1, help="audits to record for each case")
    options = parser.parse_args()

    cases = tuning_cases(options, VALIDATION_IMAGES) + outside_cases(options)
    traces = [trace for case in cases for seed in range(options.seeds) if (trace := record(case, seed))]
    attempts, breaks = sum(len(broke) for _, broke in traces), sum(int(broke.sum()) for _, broke in traces)
    print(f"{attempts:,} attempts in {len(traces)} audits, of which {breaks:,} broke their pair")
    slopes, odds = fit(traces).split([len(SLOPES), len(MOVES)])
    print("SLOPES =", {name: round(slope, 2) for name, slope in zip(SLOPES, slopes.tolist(), strict=True)})
    print("MOVE_ODDS =", ", ".join(f"{value:.1f}" for value in odds))


if __name__ == "__main__":
    main()
