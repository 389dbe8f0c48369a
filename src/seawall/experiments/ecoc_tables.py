"""Tables 2, 3 and 4 of the ECOC paper."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from seawall.auditing.protocols.ecoc_paper import COLUMNS, CW, paper_threshold
from seawall.auditing.result import AuditResult
from seawall.experiments import ecoc_setup as setup
from seawall.experiments.ecoc_published import TABLE_2, TABLE_3, TABLE_4, Row
from seawall.experiments.experiment import Experiment, Outputs, as_published, audited, bar_chart, claims, points
from seawall.experiments.workspace import ModelSpec, Workspace
from seawall.report import wording
from seawall.report.tables import Table

SHARED, VOTING = "Independent members beat shared ones", "ECOC beats soft voting"
INDIVIDUAL, PLAIN = "IndAdvT beats RegAdvT", "ECOC beats PGD training that takes no longer"
CLAIMS = [
    *((SHARED, f"ECOC({bits},1)", f"ECOC({bits},{heads})") for bits in (16, 32, 64) for heads in (2, 4)),
    *((VOTING, "ECOC(16,1)", f"ENSEMBLE{members}") for members in (6, 16)),
    ("ECOC beats a single network", "ECOC(16,1)", "SIMPLE"),
    ("Members that start apart beat copies of one network", "ECOC(16,1)", "ECOC(16,1), warm start"),
    *((INDIVIDUAL, f"IndAdvT {steps}", f"RegAdvT {steps}") for steps in (2, 5)),
    *((PLAIN, rival, setup.BASELINE) for rival in ("ECOC(16,1)", "IndAdvT 2")),
]


@dataclass(frozen=True)
class PaperTable:
    published: Mapping[str, Row]
    published_on: str
    reduced: Mapping[str, Sequence[str]]  # the models of the scales that leave some out
    rival: str  # the model whose training time the baseline gets
    attacks: tuple[str, ...] = COLUMNS
    image_factor: float = 1  # at the small scale, where cheaper attacks leave time for more images

    def specs(self, workspace: Workspace) -> list[ModelSpec]:
        return [setup.model(workspace, name) for name in self.reduced.get(workspace.scale, self.published)]

    def images(self, workspace: Workspace) -> int:
        return min(
            len(workspace.test),
            round(setup.SIZES[workspace.scale].images * (self.image_factor if workspace.scale == "small" else 1)),
        )

    def passes(self, workspace: Workspace) -> int:
        return self.images(workspace) * (
            replace(setup.SIZES[workspace.scale].attacks, attacks=self.attacks).most_passes() + 300
        )

    def baselines(self, workspace: Workspace) -> dict[str, ModelSpec]:
        return {setup.BASELINE: setup.baseline(workspace, setup.model(workspace, self.rival))}

    def label(self, workspace: Workspace) -> str:
        specs = self.specs(workspace)
        rival, fewer = setup.model(workspace, self.rival), len(specs) < len(self.published)
        return setup.label(workspace, rival, self.images(workspace), fewer) + setup.additions(workspace, specs)

    def run(self, workspace: Workspace) -> Outputs:
        specs = {spec.name: spec for spec in self.specs(workspace)} | self.baselines(workspace)
        rows, audits, bars = [], {}, {}
        for name, spec in specs.items():
            attacked, ours = self._measure(workspace, spec)
            audits[name] = ours[0]
            shares = workspace.clean_accuracy(spec), *map(attacked.get, self.attacks)
            rows.append(
                (name, "ours", *map(points, shares), *map(audited, ours), wording.duration(workspace.seconds(spec)))
            )
            if published := self.published.get(name):
                rows.append((name, "paper", *as_published(published), *[""] * (len(ours) + 1)))
            strongest = min(share for attack, share in attacked.items() if CW not in attack)
            bars[name] = shares[0] or 0, strongest, ours[0].robust_accuracy

        caption, norms = self.label(workspace), ["audit, Linf"]
        if CW in self.attacks:
            norms.append("audit, L2")
            caption += f" The L2 bound is {paper_threshold(workspace.test.shape[0]).eps:g}."
        caption += f" Clean accuracy is on the whole test set. The paper's rows are on {self.published_on}."
        figure = bar_chart(workspace, bars, ("clean", "the paper's best Linf attack", "our audit"))
        table = Table(("model", "from", "clean", *self.attacks, *norms, "training"), rows, caption)
        return Outputs({"": table, "claims": claims(CLAIMS, audits)}, {"": figure})

    def _measure(self, workspace: Workspace, spec: ModelSpec) -> tuple[dict[str, float], list[AuditResult]]:
        size, count, eps = setup.SIZES[workspace.scale], self.images(workspace), setup.eps(workspace)
        paper = workspace.audit(
            spec, "the paper's attacks", eps, "linf", n=count, protocol=replace(size.attacks, attacks=self.attacks)
        )
        threats = {"linf": eps} | ({"l2": paper_threshold(workspace.test.shape[0]).eps} if CW in self.attacks else {})
        ours = [
            workspace.audit(spec, norm, bound, norm, n=count, effort=size.effort) for norm, bound in threats.items()
        ]
        return paper.alone(), ours

    def experiment(self, title: str, small: str, paper: str) -> Experiment:
        return Experiment(title, {"small": small, "paper": paper}, self.specs, self.passes, self.run)


@dataclass(frozen=True, kw_only=True)
class LongTable(PaperTable):
    """Fewer models with longer training, and ensembles whose members start from the table's SIMPLE."""

    width: float  # at the small scale
    warm: Sequence[str]

    def specs(self, workspace: Workspace) -> list[ModelSpec]:
        single, ensemble = (setup.trained_longer(workspace, name, self.width) for name in ("SIMPLE", self.rival))
        return [single, ensemble, *(setup.warm_started(workspace, name, single) for name in self.warm)]

    def baselines(self, workspace: Workspace) -> dict[str, ModelSpec]:
        return {}  # one with as much time would double the hours

    def label(self, workspace: Workspace) -> str:
        single, ensemble, warm, *_ = self.specs(workspace)
        epochs = [workspace.config(spec, trained=False).recipe.schedule.epochs for spec in (single, warm)]
        return (
            f"{setup.label(workspace, ensemble, self.images(workspace), fewer_models=True)} SIMPLE has "
            f"epochs={epochs[0]:g}. With a warm start, which the paper lacks, each member starts as a copy of SIMPLE, "
            f"and has epochs={epochs[1]:g} of its own. Such members are more alike, which can cost robustness."
        )


PAIR = "SIMPLE", "ECOC(16,1)"
FIVE = "SIMPLE", "ENSEMBLE6", "ECOC(16,4)", "ECOC(16,2)", "ECOC(16,1)"
TWO_STEPS = "IndAdvT 2", "RegAdvT 2"
ADVERSARIAL = {"large": TWO_STEPS, "small": ("IndAdvT 2", "IndAdvT 5", "RegAdvT 2", "RegAdvT 5"), "smoke": TWO_STEPS}
EXPERIMENTS = {
    "ecoc-table2": PaperTable(
        TABLE_2, "CIFAR-10", {"large": FIVE, "small": PAIR, "smoke": PAIR}, "ECOC(16,1)", COLUMNS, 0.5
    ).experiment("Ten attacks on single networks, voting ensembles and ECOC, on CIFAR-10.", "cifar10", "cifar10"),
    "ecoc-table2-long": LongTable(
        TABLE_2, "CIFAR-10", {}, "ECOC(16,1)", COLUMNS, 0.5, width=1, warm=("ECOC(16,1)", "ENSEMBLE6")
    ).experiment(
        "The same at full width and with longer training, with and without a warm start.", "cifar10", "cifar10"
    ),
    "ecoc-table3": PaperTable(
        TABLE_3, "Fashion-MNIST", dict.fromkeys(("large", "small", "smoke"), FIVE), "ECOC(16,1)"
    ).experiment("Table 2's attacks and models, on Fashion-MNIST.", "fashion-mnist", "fashion-mnist"),
    "ecoc-table3-long": LongTable(
        TABLE_3, "Fashion-MNIST", {}, "ECOC(16,1)", width=0.25, warm=("ECOC(16,1)",)
    ).experiment("The same with longer training, with and without a warm start.", "fashion-mnist", "fashion-mnist"),
    "ecoc-table4": PaperTable(TABLE_4, "CIFAR-10", ADVERSARIAL, "IndAdvT 2", ("PGD-es", "PGD-cw-es"), 2).experiment(
        "IndAdvT against RegAdvT.", "fashion-mnist", "cifar10"
    ),
}
