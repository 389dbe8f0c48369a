"""The audit with no eps against Foolbox's minimal attacks, and L1 at one eps against AutoAttack, on one run's clock."""

import argparse
import importlib
import json
import sys
import time
from dataclasses import replace
from functools import partial

import foolbox
import torch
from audit_autoattack import autoattack
from audit_models import Case, case_groups, model_options
from measuring import machine

import seawall
from seawall.report.tables import Table
from seawall.threats.catalogue import make_threat


class L0FMN(foolbox.attacks.L0FMNAttack):
    def project(self, x, x0, epsilon):
        """Foolbox indexes past the end once an image's radius covers all its values."""
        return super().project(x, x0, epsilon.clip(0, x[0].raw.numel() - 1))


FMN = {
    "linf": foolbox.attacks.LInfFMNAttack,
    "l2": foolbox.attacks.L2FMNAttack,
    "l1": foolbox.attacks.L1FMNAttack,
    "l0": L0FMN,
}
PEER_STEPS = 1000


def audit(case: Case, norm: str, eps: float | None = None) -> tuple[seawall.AuditResult, float]:
    started = time.process_time()
    result = seawall.audit(case.model, (case.x, case.y), eps, norm, proofs=False, progress=False)
    return result, time.process_time() - started


def peer(case: Case, norm: str, attack: foolbox.Attack) -> tuple[torch.Tensor, float]:
    model, started = foolbox.PyTorchModel(case.model.requires_grad_(False).eval(), (0, 1)), time.process_time()
    points, _, fooled = attack(model, case.x, case.y, epsilons=None)
    return torch.where(fooled, make_threat(norm, 0).distance(case.x, points), torch.inf), time.process_time() - started


def ratio(ours: torch.Tensor, theirs: torch.Tensor) -> str:
    """The geometric mean, over the images that both broke."""
    both = (ours > 0) & (theirs > 0) & theirs.isfinite()
    return f"{(ours / theirs)[both].log().mean().exp():.2f}"


def distances(cases: list[Case], stored: dict, images: int) -> Table:
    rows = []
    for case in cases:
        if known := stored.get(case.name):
            x, y = importlib.import_module("cases").images(known["dataset"], known["indices"])
            case = replace(case, x=x, y=y)
        case = replace(case, x=case.x[:images], y=case.y[:images])
        for norm, fmn in FMN.items():
            (result, seconds), (best, theirs) = audit(case, norm), peer(case, norm, fmn(steps=PEER_STEPS))
            if norm == "l2":
                best = best.minimum(peer(case, norm, foolbox.attacks.DDNAttack(steps=PEER_STEPS))[0])
            if known:
                best = best.minimum(torch.tensor(known[norm][:images]))
            figures = ratio(result.distance, best), f"{result.passes / len(case.y):.0f}", f"{theirs / seconds:.1f}x"
            rows.append((case.name, norm, *figures, str(result.reliable)))
            print(*rows[-1], file=sys.stderr)
    return Table(("model", "norm", "our distance over theirs", "passes", "faster than FMN", "reliable"), rows)


def at_one_eps(cases: list[Case], images: int) -> Table:
    """Each cell has the curve's accuracy at its median distance, and then the standard audit's."""
    rows = []
    for case in cases:
        case, cells = replace(case, x=case.x[:images], y=case.y[:images]), []
        for norm in FMN:
            result = audit(case, norm)[0]
            eps = result.headline.eps
            cells.append(f"{100 * result.accuracy_at(eps):.1f}; {100 * audit(case, norm, eps)[0].robust_accuracy:.1f}")
        rows.append((case.name, *cells))
        print(*rows[-1], file=sys.stderr)
    return Table(("model", *FMN), rows)


def l1_against_autoattack(cases: list[Case], images: int) -> Table:
    rows = []
    for case in cases:
        case = replace(case, x=case.x[:images], y=case.y[:images], norm="l1")
        case = replace(case, eps=audit(case, "l1")[0].headline.eps)
        (ours, seconds), theirs = audit(case, "l1", case.eps), autoattack(case, "cpu")
        savings = f"{theirs.passes / ours.passes:.0f}x", f"{theirs.seconds / seconds:.0f}x"
        rows.append((case.name, f"{case.eps:g}", str(theirs.robust), str(int(ours.robust.sum())), *savings))
        print(*rows[-1], file=sys.stderr)
    return Table(("model", "L1 eps", "AutoAttack's survivors", "ours", "fewer passes", "less time"), rows)


def chosen(options: argparse.Namespace) -> list[Case]:
    """One case of each model."""
    cases = [
        case
        for name in options.models
        for case in case_groups(argparse.Namespace(**vars(options) | {"only": name})).values()
    ]
    return [group[0] for group in cases]


def main():
    parser = model_options(__doc__)
    parser.add_argument("models", nargs="+", help="a part of each model's name, from audit.py's or from --cases")
    parser.add_argument("--parts", nargs="+", default=["distances", "curve", "l1"])
    parser.add_argument("--images", type=int, help="by default 40, and 200 for the curve")
    options = parser.parse_args()
    # A folder of cases may hold other attacks' distances for some images, by model and norm.
    known = options.cases and options.cases / "distances.json"
    stored = json.loads(known.read_text()) if known and known.exists() else {}
    parts = {
        "distances": partial(distances, stored=stored, images=options.images or 40),
        "curve": partial(at_one_eps, images=options.images or 200),
        "l1": partial(l1_against_autoattack, images=options.images or 40),
    }
    print(machine())
    cases = chosen(options)
    for part in options.parts:
        print(parts[part](cases).markdown(), flush=True)


if __name__ == "__main__":
    main()
