"""What an experiment is, and what it leaves behind."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from matplotlib.figure import Figure

from seawall.auditing.result import AuditResult
from seawall.auditing.statistics import paired_difference
from seawall.experiments.workspace import ModelSpec, Workspace
from seawall.report import plots, wording
from seawall.report.tables import Table


@dataclass(frozen=True)
class Outputs:
    """Keyed by what follows the experiment's name in a file's name. The main table and plot have an empty key."""

    tables: dict[str, Table]
    plots: dict[str, Figure] = field(default_factory=dict)


@dataclass(frozen=True)
class Experiment:
    title: str
    data: Mapping[str, str]  # for the small and the paper scale; the smoke scale runs on the bundled sample
    specs: Callable[[Workspace], Sequence[ModelSpec]]
    passes: Callable[[Workspace], int]  # about how many its attacks take for each model, for the time estimate
    run: Callable[[Workspace], Outputs]


def points(share: float | None) -> str:
    return "" if share is None else f"{100 * share:.1f}"


def as_published(row: Sequence[float | None]) -> list[str]:
    return ["" if value is None else f"{value:.1f}" for value in row]


def bar_chart(workspace: Workspace, bars: Mapping[str, Sequence[float]], series: Sequence[str]) -> Figure:
    figure, (axes,) = plots.canvas(note=workspace.note)
    plots.draw_bars(axes, bars, series)
    return figure


def audited(result: AuditResult) -> str:
    return points(result.robust_accuracy) + ("" if result.reliable else " (not reliable)")


def verdict(difference: float, beyond_noise: bool) -> str:
    return "cannot be told" if not beyond_noise else "holds" if difference > 0 else "fails"


def claims(statements: Sequence[tuple[str, str, str]], audits: Mapping[str, AuditResult]) -> Table:
    """Each statement is a claim, the model that it puts ahead, and the model that it puts behind."""
    rows = []
    for claim, ahead, behind in statements:
        if ahead in audits and behind in audits:
            difference, interval, real = paired_difference(audits[ahead].robust, audits[behind].robust)
            rows.append((claim, ahead, behind, points(difference), wording.span(interval), verdict(difference, real)))
    caption = f"Robust accuracy by our audit at {wording.threat(next(iter(audits.values())))}, paired image by image."
    return Table(("claim", "model", "against", "points ahead", "95% interval", "verdict"), rows, caption)
