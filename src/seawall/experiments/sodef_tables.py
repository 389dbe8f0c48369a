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
from seawall.experiments.sodef_setup import PLAIN, ROBUST
from seawall.experiments.workspace import ModelSpec, Workspace
from seawall.report.tables import Table
from seawall.threats.linf import Linf

BARS = "clean", "the paper's attack", "our audit"
CIFAR_10, CIFAR_100 = ({"small": name, "paper": name} for name in ("cifar10", "cifar100"))


@dataclass(frozen=True)
class Entry:
    """One row of a table."""

    name: str
    spec: ModelSpec
    published: published.Row | None
    solver: str | None = None  # in place of the one that it was trained with


def _use_solver(solver: str | None, model: nn.Module) -> None:
    if solver:
        vars(model.get_submodule("head.flow"))["solver"] = solver


@dataclass(frozen=True)
class HeadTable:
    """Models under the paper's FGSM and PGD, and under our audit."""

    entries: Callable[[Workspace], Sequence[Entry]]
    statements: Sequence[tuple[str, str, str]]
    published_on: str = ""
    image_share: float = 1.0  # at the small scale

    def run(self, workspace: Workspace) -> Outputs:
        size, eps, rows, bars = setup.SIZES[workspace.scale], setup.eps(workspace), [], {}
        count = round(size.images * (self.image_share if workspace.scale == "small" else 1))
        audits: dict[str, AuditResult] = {}
        for entry in self.entries(workspace):
            audit = partial(
                workspace.audit, entry.spec, eps=eps, norm="linf", n=count, edit=partial(_use_solver, entry.solver)
            )
            theirs = audit(f"the paper's attacks {entry.solver or ''}", protocol=size.attacks).alone()
            audits[entry.name] = ours = audit(f"linf {entry.solver or ''}", effort=size.effort)
            rows.append((entry.name, "ours", *map(points, (ours.clean_accuracy, *theirs.values())), audited(ours)))
            if entry.published:
                rows.append((entry.name, "paper", *as_published(entry.published), ""))
            bars[entry.name] = ours.clean_accuracy, min(theirs.values()), ours.robust_accuracy
        caption = setup.label(workspace, count, setup.threat_words(workspace))
        if self.published_on:
            caption += f" The paper's rows are on {self.published_on}."
        table = Table(("model", "from", "clean", "FGSM", "PGD", "our audit"), rows, caption)
        return Outputs({"": table, "claims": claims(self.statements, audits)}, {"": bar_chart(workspace, bars, BARS)})

    def experiment(self, title: str, data: Mapping[str, str]) -> Experiment:
        return Experiment(
            title, data, lambda workspace: [entry.spec for entry in self.entries(workspace)], _passes, self.run
        )


def _passes(workspace: Workspace) -> int:
    return 400 * setup.SIZES[workspace.scale].images


def _heads(workspace: Workspace) -> list[Entry]:
    known = published.HEADS.get(workspace.data_name, {})
    plain = ["no ODE", "ODE", "TisODE", "SODEF"]
    if workspace.scale != "paper":
        plain.append("SODEF, equation (7)")  # at the paper's scale, that is SODEF itself
    return [
        *(Entry(name, setup.model(workspace, name), known.get(name)) for name in plain),
        # The released code attacks through the adjoint solver.
        Entry(setup.LEARNT, setup.learnt(workspace), known.get("SODEF"), "adjoint-dopri5"),
        *(Entry(f"{name}, {ROBUST}", setup.model(workspace, name, ROBUST), None) for name in ("no ODE", "SODEF")),
    ]


def _tuning(workspace: Workspace) -> list[Entry]:
    return [
        Entry(name, setup.model(workspace, name, PLAIN, frozen=True), row) for name, row in published.TABLE_3.items()
    ]


def _ablations(workspace: Workspace) -> list[Entry]:
    return [Entry(name, setup.ablation(workspace, name), row) for name, row in published.TABLE_5.items()]


def _solvers(workspace: Workspace) -> list[Entry]:
    # Half a unit of time keeps the test's fixed-step solvers short.
    spec = setup.model(workspace, "SODEF", time=0.5) if workspace.scale == "smoke" else setup.model(workspace, "SODEF")
    return [Entry(solver, spec, published.TABLE_8.get(solver), solver) for solver in ("fitted", *published.TABLE_8)]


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


def _timed(workspace: Workspace) -> dict[int, ModelSpec]:
    times = {"small": (1, 5, 10), "smoke": (1, 10)}.get(workspace.scale, published.TABLE_1)
    return {time: setup.model(workspace, "SODEF", PLAIN, frozen=True, time=time) for time in times}


def table1(workspace: Workspace) -> Outputs:
    size, eps, rows, bars = setup.SIZES[workspace.scale], 0.5 if workspace.colour else 1.5, [], {}
    for time, spec in _timed(workspace).items():
        audit = partial(workspace.audit, spec, eps=eps, norm="l2", n=size.autoattack_images)
        theirs, ours = audit("AutoAttack", protocol=size.autoattack), audit("l2", effort=size.effort)
        shares = theirs.clean_accuracy, *map(theirs.alone().get, ATTACKS.values()), theirs.robust_accuracy
        rows.append((str(time), "ours", *map(points, shares), audited(ours)))
        rows.append((str(time), "paper", *as_published(published.TABLE_1[time]), ""))
        bars[f"T = {time}"] = theirs.clean_accuracy, theirs.robust_accuracy, ours.robust_accuracy
    caption = setup.label(workspace, size.autoattack_images, f"L2 {eps:g} in pixel units")
    caption += f" AutoAttack has {size.autoattack.iterations} iterations and {size.autoattack.queries} queries."
    header = "T", "from", "clean", *ATTACKS.values(), "all four", "our audit"
    return Outputs(
        {"": Table(header, rows, f"{caption} The paper's rows are on CIFAR-10.")},
        {"": bar_chart(workspace, bars, BARS)},
    )


def _transferring(workspace: Workspace) -> list[ModelSpec]:
    return [setup.ablation(workspace, name) for name in ("linear SODEF", "NetA", "NetB")]


def table7(workspace: Workspace) -> Outputs:
    size, eps, specs = setup.SIZES[workspace.scale], setup.eps(workspace), _transferring(workspace)
    attack = paper_pgd(workspace.test.shape[0], size.attacks.pgd_steps)

    def transferred(source: nn.Module) -> list[float]:
        examples = workspace.perturb(source, attack, Linf(eps), size.images)
        return [workspace.accuracy(workspace.model(target), examples) for target in specs]

    audits = [workspace.audit(spec, "linf", eps, "linf", n=size.images, effort=size.effort) for spec in specs]
    shares = {"no attack": [result.clean_accuracy for result in audits]}
    inputs = size.attacks, size.images, eps, [workspace.model(target).state_dict() for target in specs]
    shares |= {spec.name: workspace.measured(spec, "transfer", transferred, inputs) for spec in specs}
    rows = []
    for source, accuracies in shares.items():
        rows += [
            (source, "ours", *map(points, accuracies)),
            (source, "paper", *as_published(published.TABLE_7[source])),
        ]
    rows.append(("our audit", "ours", *map(audited, audits)))
    names = [spec.name for spec in specs]
    caption = f"{setup.label(workspace, size.images, setup.threat_words(workspace))} The paper's rows are on CIFAR-10."
    bars = shares | {"our audit": [result.robust_accuracy for result in audits]}
    return Outputs({"": Table(("PGD made on", "from", *names), rows, caption)}, {"": bar_chart(workspace, bars, names)})


EXPERIMENTS = {
    "sodef-main": HeadTable(_heads, HEAD_CLAIMS).experiment(
        "No ODE, ODE, TisODE and SODEF on MNIST, or on CIFAR-10 with --data.", {"small": "mnist", "paper": "mnist"}
    ),
    "sodef-table1": Experiment(
        "Integration time under AutoAttack's four attacks.",
        CIFAR_10,
        lambda workspace: list(_timed(workspace).values()),
        lambda workspace: (
            setup.SIZES[workspace.scale].autoattack_images * 100 * setup.SIZES[workspace.scale].autoattack.iterations
        ),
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
