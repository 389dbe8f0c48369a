"""Proofs through the public audit, on one thread: what they prove and break, and what they cost by default.

A case's `autoattack_robust` is used only to check that no broken image is proved.
"""

import argparse
import importlib
import statistics
import sys
from pathlib import Path
from unittest import mock

import torch
from measuring import machine, timed

import seawall
from seawall.auditing.proving import BRANCHING, FROM_BRANCHES
from seawall.proofs.prover import Prover, Seconds
from seawall.proofs.search import ImageSearch
from seawall.report.tables import Table
from seawall.threats.catalogue import make_threat

# The images on which alpha-beta-CROWN was run.
COUNTS = {"cifar_cnn_a_adv": 100, "mnist_cnn_a_adv": 40}


def proved_table(cases, options) -> Table:
    rows = []
    for name in options.only or COUNTS:
        case, some = cases[name], slice(options.images or COUNTS.get(name))
        for seconds in options.prove:
            data = case.x[some], case.y[some]
            result = seawall.audit(case.model, data, case.eps, case.norm, prove=seconds, progress=False)
            assert not (result.certified & ~case.autoattack_robust[some]).any(), "a false proof"
            point = result.curve[-1]
            rows.append(
                [name, *(f"{x:.0f}" for x in (result.images, seconds, point.proved, point.open, result.seconds))]
            )
            print(*rows[-1], flush=True)
    return Table(("model", "images", "prove", "proved", "open", "seconds"), rows)


def hard_table(case, data, options) -> Table:
    rows = []
    for seconds in options.prove:
        result = seawall.audit(case.model, data, case.eps, effort="thorough", prove=seconds, progress=False)
        assert not result.certified.any(), "a false proof"
        by_branches = sum(stage.broke for stage in result.stages if stage.name in (BRANCHING, FROM_BRANCHES))
        rows.append([f"{x:.0f}" for x in (seconds, result.broken.sum(), by_branches, result.seconds)])
    return Table(("prove", f"broken of {len(data[1])}", "of those, from branches", "seconds"), rows)


def check_soundness(case, data, seconds: float) -> None:
    """With its own attack off, the prover has all its time to close a branch that holds a counterexample."""
    prover, threat = Prover(case.model, case.x, batch_size=64), make_threat(case.norm, case.eps)
    with mock.patch.object(ImageSearch, "_attack"):
        found = [prover.search(x, int(y), threat, Seconds(seconds)) for x, y in zip(*data, strict=True)]
    assert all(each.proved.sum() < prover.classes - 1 for each in found), "a false proof"
    print(f"None of {len(found)} breakable images was proved, in {sum(each.branches for each in found):,} branches.")


def cost_table(options) -> Table:
    """The audits take turns. The first, which alone pays for importing `torch.export`, is also shown apart."""
    model, rows = seawall.load(options.model, weights=options.weights), []

    def audit(proofs: bool):
        return timed(
            lambda: seawall.audit(model, options.data, options.eps, n=options.images, proofs=proofs, progress=False)
        )

    seawall.audit(model, options.data, options.eps, n=2, proofs=False, progress=False)
    turns = [(audit(True), audit(False)) for _ in range(options.rounds)]
    for name, runs in zip(("with proofs", "without"), zip(*turns, strict=True), strict=True):
        result, seconds = runs[0][0], [each for _, each in runs]
        counts = result.images, result.curve[-1].proved, int(result.robust.sum()), result.passes
        rows.append([name, *map(str, counts), f"{seconds[0]:.2f}", f"{statistics.median(seconds):.2f}"])
    return Table(("audit", "images", "proved", "not broken", "passes", "first seconds", "median seconds"), rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["proved", "hard", "sound", "cost"])
    parser.add_argument("--images", type=int, help="how many to audit")
    outside = parser.add_argument_group("for proved, hard and sound")
    outside.add_argument("--cases", type=Path, help="a folder whose cases.py has cases() and hard_images()")
    outside.add_argument("--only", nargs="*", help="the names of the cases to prove")
    outside.add_argument("--prove", type=float, nargs="*", default=[0, 4, 20], help="the limits of the search")
    own = parser.add_argument_group("for cost")
    for name in "--model", "--weights", "--data", "--eps":
        own.add_argument(name, help="as for seawall audit")
    own.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    torch.set_num_threads(1)
    print(machine(), flush=True)
    if options.table == "cost":
        table = cost_table(options)
    else:
        sys.path.insert(0, str(options.cases))
        module = importlib.import_module("cases")
        cases = {case.name: case for case in module.cases()}
        if options.table == "sound":
            check_soundness(cases["mnist_cnn_a_adv"], module.hard_images(), max(options.prove))
            return
        if options.table == "hard":
            table = hard_table(cases["mnist_cnn_a_adv"], module.hard_images(), options)
        else:
            table = proved_table(cases, options)
    print(table.markdown())


if __name__ == "__main__":
    main()
