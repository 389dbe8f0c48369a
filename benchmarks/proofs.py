"""The prover alone, on one core: what the cheap bounds cost and prove, and what the search proves or breaks in time.

Times are the process's CPU time. A case's `autoattack_robust` is used only to check that no broken image is proved.
"""

import argparse
import importlib
import sys
import time
from pathlib import Path

import torch
from measuring import machine

from seawall.proofs.prover import Prover, Seconds
from seawall.report.tables import Table
from seawall.threats.catalogue import make_threat

# The images on which alpha-beta-CROWN was run.
COUNTS = {"cifar_cnn_a_adv": 100, "mnist_cnn_a_adv": 40}
BATCH_SIZE = 64


def cpu_timed(job, *arguments, **options):
    started = time.process_time()
    return job(*arguments, **options), time.process_time() - started


def cheap_row(case) -> list[str]:
    """The default call on all of a case's images, as an audit makes it. Its time includes any export."""
    case.model(case.x[:BATCH_SIZE])
    scores, one_pass = cpu_timed(lambda: torch.cat([case.model(batch) for batch in case.x.split(BATCH_SIZE)]))
    prover, first = cpu_timed(Prover, case.model, case.x, batch_size=BATCH_SIZE)
    wanted = (scores.argmax(1) == case.y)[:, None].expand_as(scores)
    pairs, seconds = cpu_timed(prover.bound, case.x, case.y, make_threat(case.norm, case.eps), wanted)
    proved = pairs.sum(1) == prover.classes - 1
    assert not (proved & ~case.autoattack_robust).any(), "a false proof"
    cost = first + seconds
    return [case.name, str(len(case.y)), str(int(proved.sum())), f"{cost:.2f}", f"{cost / one_pass:.0f}"]


def search_row(name, case, images, labels, robust, limits: list[float]) -> list[str]:
    """The clock only ever stops a search, so one run at the longest limit tells what the shorter ones give."""
    prover, threat = Prover(case.model, images, batch_size=BATCH_SIZE), make_threat(case.norm, case.eps)
    prover.search(images[0], int(labels[0]), threat, Seconds(1e-9))  # the export is no part of an image's time
    proofs, breaks, total = [], [], 0.0
    correct = (case.model(images).argmax(1) == labels).nonzero()[:, 0].tolist()
    for row in correct:
        limit = Seconds(max(limits), clock=time.process_time)
        result, seconds = cpu_timed(prover.search, images[row], int(labels[row]), threat, limit)
        outcome = "open"
        if result.proved.sum() == prover.classes - 1:
            assert robust[row], "a false proof"
            outcome, proofs = "proved", [*proofs, seconds]
        elif result.counterexample is not None:
            outcome, breaks = "broken", [*breaks, seconds]
        total += seconds
        print(f"{name} {row}: {outcome}, {seconds:.1f} s, {result.branches} branches", flush=True)
    cells = [f"{sum(s <= limit for s in proofs)}; {sum(s <= limit for s in breaks)}" for limit in limits]
    return [name, str(len(labels)), str(len(correct)), *cells, f"{total:.0f}"]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cases", type=Path, required=True, help="a folder whose cases.py has cases(), as for audit.py"
    )
    parser.add_argument("--only", nargs="*", help="the names of the cases to run; 'hard' is cases.hard_images()")
    parser.add_argument("--images", type=int, default=20, help="how many to search on, where the peer was not run")
    parser.add_argument("--seconds", type=float, nargs="*", default=[1, 4, 20], help="the search's limits, if any")
    options = parser.parse_args()

    torch.set_num_threads(1)
    sys.path.insert(0, str(options.cases))
    outside = importlib.import_module("cases")
    cases = {case.name: case for case in outside.cases()}
    names = options.only or [*cases, "hard"]
    print(machine(), flush=True)
    rows = [cheap_row(cases[name]) for name in names if name in cases]
    print(Table(("model", "images", "proved", "seconds", "as passes for an image"), rows).markdown(), flush=True)

    rows = []
    for name in names if options.seconds else ():
        if name == "hard":
            case, (images, labels) = cases["mnist_cnn_a_adv"], outside.hard_images()
            robust = torch.zeros(len(labels), dtype=torch.bool)
        else:
            case, count = cases[name], COUNTS.get(name, options.images)
            images, labels, robust = case.x[:count], case.y[:count], case.autoattack_robust[:count]
        rows.append(search_row(name, case, images, labels, robust, options.seconds))
    limits = (f"proved; broken in {limit:g} s" for limit in options.seconds)
    print(Table(("model", "images", "correct", *limits, "seconds in all"), rows).markdown())


if __name__ == "__main__":
    main()
