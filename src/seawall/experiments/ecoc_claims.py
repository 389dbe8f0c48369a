"""The ECOC paper's three claims, each on models from three seeds."""

from dataclasses import replace

import torch

from seawall.auditing.result import AuditResult
from seawall.auditing.statistics import difference_over_seeds
from seawall.experiments import ecoc_setup as setup
from seawall.experiments.ecoc_tables import INDIVIDUAL, SHARED, VOTING
from seawall.experiments.experiment import Experiment, Outputs, audited, bar_chart, points, verdict
from seawall.experiments.workspace import ModelSpec, Workspace
from seawall.report import wording
from seawall.report.tables import Table

SEEDS = range(3)
CLAIMS = {
    SHARED: ("ECOC(16,1)", "ECOC(16,4)"),
    VOTING: ("ECOC(16,1)", "ENSEMBLE6"),
    INDIVIDUAL: ("IndAdvT 2", "RegAdvT 2"),
}


def _specs(workspace: Workspace) -> list[ModelSpec]:
    names = dict.fromkeys(name for pair in CLAIMS.values() for name in pair)
    return [replace(setup.model(workspace, name), seed=seed) for name in names for seed in SEEDS]


def _images(workspace: Workspace) -> int:
    return min(len(workspace.test), setup.SIZES[workspace.scale].images)


def claims(workspace: Workspace) -> Outputs:
    specs, eps, effort = _specs(workspace), setup.eps(workspace), setup.SIZES[workspace.scale].effort
    audits: dict[str, list[AuditResult]] = {spec.name: [] for spec in specs}
    for spec in specs:
        audits[spec.name].append(workspace.audit(spec, "linf", eps, "linf", n=_images(workspace), effort=effort))
    verdicts = []
    for claim, pair in CLAIMS.items():
        ahead, behind = (torch.stack([result.robust for result in audits[name]], 1) for name in pair)
        difference, interval, real = difference_over_seeds(ahead, behind)
        verdicts.append((claim, *pair, points(difference), wording.span(interval), verdict(difference, real)))
    each = [
        (spec.name, str(spec.seed), points(workspace.clean_accuracy(spec)), audited(audits[spec.name][spec.seed]))
        for spec in specs
    ]
    label = setup.label(workspace, specs[0], _images(workspace), fewer_models=True, paper_attacks=False)
    label += setup.additions(workspace, specs)
    caption = f"Robust accuracy by our audit, over {len(SEEDS)} seeds. The interval covers images and seeds. {label}"
    header = "claim", "model", "against", "points ahead", "95% interval", "verdict"
    tables = {"": Table(header, verdicts, caption), "seeds": Table(("model", "seed", "clean", "audit"), each, label)}
    bars = {name: [result.robust_accuracy for result in results] for name, results in audits.items()}
    return Outputs(tables, {"": bar_chart(workspace, bars, [f"seed {seed}" for seed in SEEDS])})


EXPERIMENTS = {
    "ecoc-claims": Experiment(
        "The paper's three claims, with three seeds each.",
        {"small": "fashion-mnist", "paper": "cifar10"},
        _specs,
        lambda workspace: 300 * _images(workspace),
        claims,
    )
}
