"""The audit against AutoAttack's standard version, on the same images: survivors, passes and wall time."""

import argparse
import importlib
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
from audit_models import OPPONENTS, Case, trained_cases
from measuring import Counted, machine
from pyautoattack import AutoAttack

from seawall import audit
from seawall.report.tables import Table

EFFORTS = "quick", "standard", "thorough"


@dataclass(frozen=True)
class Cost:
    robust: int
    passes: int
    seconds: float


def autoattack(case: Case) -> Cost:
    # Frozen weights spare it their gradients, which the audit spares itself.
    counted = Counted(case.model).eval().requires_grad_(False)
    started = time.perf_counter()
    attack = AutoAttack(counted, eps=case.eps, norm=case.norm.capitalize(), seed=0, device="cpu")
    predicted = attack.run_standard_evaluation(case.x, case.y, batch_size=250)[1]
    return Cost(int((predicted == case.y).sum()), counted.passes, time.perf_counter() - started)


def ours(case: Case, effort: str) -> Cost:
    started = time.perf_counter()
    result = audit(case.model, (case.x, case.y), case.eps, case.norm, effort, progress=False)
    for finding in result.findings:
        print(f"{case.name}, {case.norm}, {effort}: {finding}")
    return Cost(int(result.robust.sum()), result.passes, time.perf_counter() - started)


def measure(case: Case, threads: int) -> dict[str, Cost]:
    torch.set_num_threads(threads)
    costs = {"AutoAttack": autoattack(case)} | {effort: ours(case, effort) for effort in EFFORTS}
    print(" | ".join(row(case, costs)), flush=True)
    return costs


def row(case: Case, costs: dict[str, Cost]) -> list[str]:
    peer = costs["AutoAttack"]
    cells = [
        f"{cost.robust}; {peer.passes / cost.passes:.0f}x; {peer.seconds / cost.seconds:.0f}x"
        for cost in map(costs.get, EFFORTS)
    ]
    first = f"{peer.robust}; {peer.passes // len(case.y):,}; {peer.seconds:.0f} s"
    return [case.name, f"{case.norm} {case.eps:.3g}", str(len(case.y)), first, *cells]


def summary(cases: list[Case], measured: list[dict[str, Cost]]) -> Table:
    rows = []
    for effort in EFFORTS:
        pairs = [(costs["AutoAttack"], costs[effort]) for costs in measured]
        extra = [cost.robust - peer.robust for peer, cost in pairs]
        cells = [effort, f"{sum(extra):+} of {sum(len(case.y) for case in cases):,}", f"{max(extra):+}"]
        for unit in "passes", "seconds":
            ratios = [getattr(peer, unit) / getattr(cost, unit) for peer, cost in pairs]
            cells.append(f"{statistics.geometric_mean(ratios):.1f}x ({min(ratios):.1f}x)")
        rows.append(cells)
    return Table(("effort", "survivors, pooled", "worst case", "passes (least)", "time (least)"), rows)


def all_cases(options: argparse.Namespace) -> list[Case]:
    names = [name for name in OPPONENTS if options.only in name]
    cases = [case for name in names for case in trained_cases(name, options.work, options.data)]
    if options.cases:
        sys.path.insert(0, str(options.cases))
        cases += [case for case in importlib.import_module("cases").cases() if options.only in case.name]
    return cases


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/audit-benchmark"), help="where the models are kept")
    parser.add_argument("--data", type=Path, help="a folder of NAME.npz files to use in place of downloads")
    parser.add_argument("--cases", type=Path, help="a folder whose cases.py has cases(), yielding objects like Case")
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--jobs", type=int, default=1, help="cases to run at once, each on its share of the cores")
    options = parser.parse_args()

    cases, threads = all_cases(options), max(1, torch.get_num_threads() // options.jobs)
    print(f"{machine()}; cases at a time: {options.jobs}", flush=True)
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        measured = list(pool.map(partial(measure, threads=threads), cases))
    header = "model", "threat", "images", "AutoAttack", *EFFORTS
    print(Table(header, list(map(row, cases, measured))).markdown(), summary(cases, measured).markdown(), sep="\n")


if __name__ == "__main__":
    main()
