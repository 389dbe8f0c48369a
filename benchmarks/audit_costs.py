"""What each effort leaves and costs on the benchmark's cases, as JSON. It also runs with an earlier seawall."""

import json
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

from audit_models import Case, case_groups, model_options

from seawall import audit

EFFORTS = "quick", "standard", "thorough"


class Cost(NamedTuple):
    robust: int
    passes: int
    seconds: float  # of processor time


def audit_cost(case: Case, effort: str, seed: int) -> Cost:
    started = time.process_time()
    result = audit(case.model, (case.x, case.y), case.eps, case.norm, effort, seed=seed, progress=False)
    cost = Cost(int(result.robust.sum()), result.passes, time.process_time() - started)
    print(f"{case.key}, {effort}: {cost}, reliable: {result.reliable}", *result.findings, file=sys.stderr, flush=True)
    return cost


def audit_costs(cases: list[Case], efforts: Sequence[str] = EFFORTS, seed: int = 0) -> dict[str, dict[str, Cost]]:
    """By the case's key, and then by effort."""
    audit_cost(cases[0], "quick", seed)  # the first audit pays for imports
    return {case.key: {effort: audit_cost(case, effort, seed) for effort in efforts} for case in cases}


if __name__ == "__main__":
    parser = model_options(__doc__)
    parser.add_argument("--efforts", nargs="+", choices=EFFORTS, default=EFFORTS)
    parser.add_argument("--seed", type=int, default=0, help="of the audits")
    options = parser.parse_args()
    cases = [case for group in case_groups(options).values() for case in group]
    print(json.dumps(audit_costs(cases, options.efforts, options.seed)))
