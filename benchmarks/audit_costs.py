"""What each effort leaves and costs on the benchmark's cases, as JSON. It also runs with an earlier seawall."""

import json
import sys
import time
from typing import NamedTuple

from audit_models import Case, case_groups, model_options

from seawall import audit

EFFORTS = "quick", "standard", "thorough"


class Cost(NamedTuple):
    robust: int
    passes: int
    seconds: float  # of processor time


def audit_cost(case: Case, effort: str) -> Cost:
    started = time.process_time()
    result = audit(case.model, (case.x, case.y), case.eps, case.norm, effort, progress=False)
    cost = Cost(int(result.robust.sum()), result.passes, time.process_time() - started)
    print(f"{case.key}, {effort}: {cost}, reliable: {result.reliable}", *result.findings, file=sys.stderr, flush=True)
    return cost


def audit_costs(cases: list[Case]) -> dict[str, dict[str, Cost]]:
    """By the case's key, and then by effort."""
    audit_cost(cases[0], "quick")  # the first audit pays for imports
    return {case.key: {effort: audit_cost(case, effort) for effort in EFFORTS} for case in cases}


if __name__ == "__main__":
    groups = case_groups(model_options(__doc__).parse_args())
    print(json.dumps(audit_costs([case for cases in groups.values() for case in cases])))
