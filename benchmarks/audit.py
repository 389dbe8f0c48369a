"""The audit against AutoAttack's standard version, on the same images: survivors, passes and processor time."""

import json
import math
import statistics
from pathlib import Path

from audit_autoattack import autoattack, cached_autoattack
from audit_costs import EFFORTS, Cost, audit_costs
from audit_models import Case, case_groups, model_options
from measuring import machine

from seawall.report.tables import Table

Costs = dict[str, dict[str, Cost]]  # by the case's key, and then by effort


def each_case(cases: list[Case], costs: Costs, peers: dict[str, Cost], baseline: Costs | None) -> Table:
    """Each cell has the survivors, and the passes for an image."""
    rows = []
    for case in cases:
        shown = [peers[case.key], *costs[case.key].values()]
        if baseline:
            shown.append(baseline[case.key]["standard"])
        cells = [f"{cost.robust}; {cost.passes / len(case.y):,.0f}" for cost in shown]
        rows.append([case.name, f"{case.norm} {case.eps:.3g}", str(len(case.y)), *cells])
    headings = "model", "threat", "images", "AutoAttack", *EFFORTS
    return Table((*headings, "baseline, standard") if baseline else headings, rows)


def summary(cases: list[Case], costs: Costs, others: Costs) -> Table:
    rows = []
    for effort in EFFORTS:
        pairs = [(others[case.key][effort], costs[case.key][effort]) for case in cases]
        extra = [ours.robust - theirs.robust for theirs, ours in pairs]
        cells = [effort, f"{sum(extra):+} of {sum(len(case.y) for case in cases):,}", f"{max(extra):+}"]
        cells.append(_savings([theirs.passes / ours.passes for theirs, ours in pairs]))
        cells.append(_savings([theirs.seconds / ours.seconds for theirs, ours in pairs]))
        rows.append(cells)
    return Table(("effort", "survivors, pooled", "worst case", "fewer passes (least)", "less time (least)"), rows)


def _savings(ratios: list[float]) -> str:
    known = [ratio for ratio in ratios if not math.isnan(ratio)]
    if not known:
        return "not timed"
    words = f"{statistics.geometric_mean(known):.3g}x ({min(known):.3g}x)"
    return words if len(known) == len(ratios) else f"{words}, on {len(known)} cases"


def read_costs(path: Path) -> Costs:
    stored = json.loads(path.read_text())
    return {key: {effort: Cost(*cost) for effort, cost in costs.items()} for key, costs in stored.items()}


def main():
    parser = model_options(__doc__)
    parser.add_argument("--baseline", type=Path, help="what audit_costs.py printed for another version of seawall")
    parser.add_argument("--device", default="cpu", help="for the runs of AutoAttack that are not kept yet")
    parser.add_argument("--autoattack-only", action="store_true", help="keep AutoAttack's results, and run no audit")
    parser.add_argument(
        "--timed", nargs="+", default=[], help="time AutoAttack on the CPU, on the cases whose name has one of these"
    )
    options = parser.parse_args()
    baseline = read_costs(options.baseline) if options.baseline else None

    def peer(case: Case) -> Cost:
        if any(part in case.name for part in options.timed):
            return autoattack(case, "cpu")
        return cached_autoattack(case, options.work, options.device)

    print(machine())
    for title, cases in case_groups(options).items():
        peers = {case.key: peer(case) for case in cases}
        if options.autoattack_only:
            continue
        costs, for_each_effort = audit_costs(cases), {key: dict.fromkeys(EFFORTS, peers[key]) for key in peers}
        tables = {
            "each case": each_case(cases, costs, peers, baseline),
            "against AutoAttack": summary(cases, costs, for_each_effort),
        }
        if baseline:
            tables["against the baseline"] = summary(cases, costs, baseline)
        for heading, table in tables.items():
            print(f"{title}, {heading}:", table.markdown(), sep="\n", flush=True)


if __name__ == "__main__":
    main()
