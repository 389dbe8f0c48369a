"""The tables of the SODEF paper and of its supplement."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from torch import nn

from seawall.auditing.protocols.autoattack import ATTACKS
from seawall.auditing.protocols.sodef_paper import paper_pgd
from seawall.auditing.result import AuditResult
from seawall.experiments import sodef_published as published
from seawall.experiments import sodef_setup as setup
from seawall.experiments.experiment import Experiment, Outputs, as_published, audited, bar_chart, claims, points
from seawall.experiments.lab import Lab, Trainee
from seawall.experiments.sodef_setup import PLAIN, ROBUST
from seawall.report.tables import Table
from seawall.threats.linf import Linf

BARS = "clean", "the paper's attack", "our audit"
CIFAR_10, CIFAR_100 = ({"small": name, "paper": name} for name in ("cifar10", "cifar100"))


@dataclass(frozen=True)
class Entry:
    """One row of a table."""

    name: str
    trainee: Trainee
    published: published.Row | None
    solver: str | None = None  # in place of the one that it was trained with


def _use_solver(solver: str | None, model: nn.Module) -> None:
    if solver:
        vars(model.get_submodule("head.flow"))["solver"] = solver


@dataclass(frozen=True)
class HeadTable:
    """Models under the paper's FGSM and PGD, and under our audit."""

    entries: Callable[[Lab], Sequence[Entry]]
    statements: Sequence[tuple[str, str, str]]
    published_on: str = ""
    image_share: float = 1.0  # at the small scale

    def run(self, lab: Lab) -> Outputs:
        size, eps, rows, bars = setup.SIZES[lab.scale], setup.eps(lab), [], {}
        count = round(size.images * (self.image_share if lab.scale == "small" else 1))
        audits: dict[str, AuditResult] = {}
        for entry in self.entries(lab):
            audit = partial(
                lab.audit, entry.trainee, eps=eps, norm="linf", n=count, edit=partial(_use_solver, entry.solver)
            )
            theirs = audit(f"the paper's attacks {entry.solver or ''}", protocol=size.attacks).alone()
            audits[entry.name] = ours = audit(f"linf {entry.solver or ''}", effort=size.effort)
            rows.append((entry.name, "ours", *map(points, (ours.clean_accuracy, *theirs.values())), audited(ours)))
            if entry.published:
                rows.append((entry.name, "paper", *as_published(entry.published), ""))
            bars[entry.name] = ours.clean_accuracy, min(theirs.values()), ours.robust_accuracy
        caption = setup.label(lab, count, setup.threat_words(lab))
        caption += f" The paper's rows are on {self.published_on}." * bool(self.published_on)
        table = Table(("model", "from", "clean", "FGSM", "PGD", "our audit"), rows, caption)
        return Outputs({"": table, "claims": claims(self.statements, audits)}, {"": bar_chart(lab, bars, BARS)})

    def experiment(self, title: str, data: Mapping[str, str]) -> Experiment:
        return Experiment(title, data, lambda lab: [entry.trainee for entry in self.entries(lab)], _passes, self.run)


def _passes(lab: Lab) -> int:
    return 400 * setup.SIZES[lab.scale].images


def _heads(lab: Lab) -> list[Entry]:
    known = published.HEADS.get(lab.data_name, {})
    plain = ["no ODE", "ODE", "TisODE", "SODEF", *["SODEF, equation (7)"] * (lab.scale != "paper")]
    return [
        *(Entry(name, setup.model(lab, name), known.get(name)) for name in plain),
        *(Entry(f"{name}, {ROBUST}", setup.model(lab, name, ROBUST), None) for name in ("no ODE", "SODEF")),
    ]


def _tuning(lab: Lab) -> list[Entry]:
    return [Entry(name, setup.model(lab, name, PLAIN, frozen=True), row) for name, row in published.TABLE_3.items()]


def _ablations(lab: Lab) -> list[Entry]:
    return [Entry(name, setup.ablation(lab, name), row) for name, row in published.TABLE_5.items()]


def _solvers(lab: Lab) -> list[Entry]:
    # Half a unit of time keeps the test's fixed-step solvers short.
    trainee = setup.model(lab, "SODEF", time=0.5) if lab.scale == "smoke" else setup.model(lab, "SODEF")
    return [Entry(solver, trainee, published.TABLE_8.get(solver), solver) for solver in ("fitted", *published.TABLE_8)]


HEAD_CLAIMS = [
    *((f"SODEF beats {rival}", "SODEF", rival) for rival in ("no ODE", "ODE", "TisODE")),
    ("SODEF adds to adversarial training", f"SODEF, {ROBUST}", f"no ODE, {ROBUST}"),
]
TUNING_CLAIMS = [HEAD_CLAIMS[0], ("Fine-tuning helps", "SODEF, fine-tuned", "SODEF")]
ABLATION_CLAIMS = [
    ("A stable field helps", "linear SODEF", "Net3"),
    *(("V beats other last layers", "linear SODEF", rival) for rival in ("Net1", "Net2")),
]
SOLVER_CLAIMS = [("The solver matters", solver, "fitted") for solver in published.TABLE_8]


def _timed(lab: Lab) -> dict[int, Trainee]:
    times = {"small": (1, 5, 10), "smoke": (1, 10)}.get(lab.scale, published.TABLE_1)
    return {time: setup.model(lab, "SODEF", PLAIN, frozen=True, time=time) for time in times}


def table1(lab: Lab) -> Outputs:
    size, eps, rows, bars = setup.SIZES[lab.scale], 0.5 if lab.colour else 1.5, [], {}
    for time, trainee in _timed(lab).items():
        audit = partial(lab.audit, trainee, eps=eps, norm="l2", n=size.autoattack_images)
        theirs, ours = audit("AutoAttack", protocol=size.autoattack), audit("l2", effort=size.effort)
        shares = theirs.clean_accuracy, *map(theirs.alone().get, ATTACKS.values()), theirs.robust_accuracy
        rows.append((str(time), "ours", *map(points, shares), audited(ours)))
        rows.append((str(time), "paper", *as_published(published.TABLE_1[time]), ""))
        bars[f"T = {time}"] = theirs.clean_accuracy, theirs.robust_accuracy, ours.robust_accuracy
    caption = setup.label(lab, size.autoattack_images, f"L2 {eps:g} in pixel units")
    caption += f" AutoAttack has {size.autoattack.iterations} iterations and {size.autoattack.queries} queries."
    header = "T", "from", "clean", *ATTACKS.values(), "all four", "our audit"
    return Outputs(
        {"": Table(header, rows, f"{caption} The paper's rows are on CIFAR-10.")}, {"": bar_chart(lab, bars, BARS)}
    )


def _transferring(lab: Lab) -> list[Trainee]:
    return [setup.ablation(lab, name) for name in ("linear SODEF", "NetA", "NetB")]


def table7(lab: Lab) -> Outputs:
    size, eps, trainees = setup.SIZES[lab.scale], setup.eps(lab), _transferring(lab)
    attack = paper_pgd(lab.test.shape[0], size.attacks.pgd_steps)

    def transferred(source: nn.Module) -> list[float]:
        examples = lab.perturb(source, attack, Linf(eps), size.images)
        return [lab.accuracy(lab.model(target), examples) for target in trainees]

    audits = [lab.audit(trainee, "linf", eps, "linf", n=size.images, effort=size.effort) for trainee in trainees]
    shares = {"no attack": [result.clean_accuracy for result in audits]}
    shares |= {trainee.name: lab.remember(trainee, "transfer", transferred) for trainee in trainees}
    rows = []
    for source, accuracies in shares.items():
        rows += [
            (source, "ours", *map(points, accuracies)),
            (source, "paper", *as_published(published.TABLE_7[source])),
        ]
    rows.append(("our audit", "ours", *map(audited, audits)))
    names = [trainee.name for trainee in trainees]
    caption = f"{setup.label(lab, size.images, setup.threat_words(lab))} The paper's rows are on CIFAR-10."
    bars = shares | {"our audit": [result.robust_accuracy for result in audits]}
    return Outputs({"": Table(("PGD made on", "from", *names), rows, caption)}, {"": bar_chart(lab, bars, names)})


EXPERIMENTS = {
    "sodef-main": HeadTable(_heads, HEAD_CLAIMS).experiment(
        "No ODE, ODE, TisODE and SODEF on MNIST, or on CIFAR-10 with --data.", {"small": "mnist", "paper": "mnist"}
    ),
    "sodef-table1": Experiment(
        "Integration time under AutoAttack's four attacks.",
        CIFAR_10,
        lambda lab: list(_timed(lab).values()),
        lambda lab: setup.SIZES[lab.scale].autoattack_images * 100 * setup.SIZES[lab.scale].autoattack.iterations,
        table1,
    ),
    "sodef-table2": HeadTable(_heads, HEAD_CLAIMS).experiment("The four heads on CIFAR-100.", CIFAR_100),
    "sodef-table3": HeadTable(_tuning, TUNING_CLAIMS, "CIFAR-100").experiment(
        "A frozen backbone against a fine-tuned one.", CIFAR_100
    ),
    "sodef-table5": HeadTable(_ablations, ABLATION_CLAIMS, "CIFAR-10").experiment(
        "The ablation of the field and the last layer, with Table 4's networks.", CIFAR_10
    ),
    "sodef-table7": Experiment("Transfer from Table 6's networks.", CIFAR_10, _transferring, _passes, table7),
    "sodef-table8": HeadTable(_solvers, SOLVER_CLAIMS, "CIFAR-10", 0.2).experiment(
        "One model under each solver.", CIFAR_10
    ),
}
