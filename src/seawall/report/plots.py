"""Plots, drawn without pyplot so that no window opens and no global state changes."""

import io
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from seawall.auditing.result import AuditResult, CurvePoint
from seawall.report import wording

COLOURS = "#1d6a96", "#d1651a", "#2e8b57", "#8b4a9e", "#b8323c", "#6b6b6b", "#b39100", "#17a2b8"
# An audit with no eps knows its whole curve, which is drawn through this many points.
DRAWN_POINTS = 80
LINES = "-", "--", ":"


def canvas(count: int = 1, columns: int = 3, note: str = "") -> tuple[Figure, list[Axes]]:
    columns = min(count, columns)
    rows = -(-count // columns)
    width, height = (6.4, 3.4) if count == 1 else (4.0, 2.8)
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    figure.suptitle(note, x=0.99, ha="right", color="#56656f", fontsize="small", parse_math=False)
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def as_png(figure: Figure, for_page: bool = False) -> bytes:
    """For a page, a single plot is drawn small and sharp, so that its text can be read on a phone."""
    if for_page := for_page and len(figure.axes) == 1:
        figure.set_size_inches(4.4, 3.0)
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=220 if for_page else 140)
    return file.getvalue()


def as_pdf(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="pdf", metadata={"CreationDate": None})
    return file.getvalue()


def style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": LINES[index // len(COLOURS) % len(LINES)]}


def legend(axes: Axes, handles: Sequence[Any], names: Sequence[str], **layout: Any) -> None:
    """Names stay text: matplotlib would read dollar signs as mathematics."""
    for text in axes.legend(handles, names, frameon=False, fontsize="small", **layout).get_texts():
        text.set_parse_math(False)


def audit_curves(results: Mapping[str, AuditResult]) -> Figure:
    """Accuracy against eps, with each point's 95% interval as a band. A single audit also shows what it proved."""
    figure, (axes,) = canvas()
    first, far = next(iter(results.values())), max(result.threats[-1].eps for result in results.values())
    curves = {
        name if result.reliable else f"{name} ({wording.standing(result)})": _from_zero(result, far)
        for name, result in results.items()
    }
    draw_curves(axes, curves, f"{first.threat.title} eps")
    if len(results) == 1 and first.provable:
        draw_proved(axes, *curves.values())
    return figure


def _from_zero(result: AuditResult, far: float) -> list[CurvePoint]:
    threats = result.threats
    if not result.has_eps:
        threats = list(
            dict.fromkeys(result.threat.fitted(far * (step + 1) / DRAWN_POINTS) for step in range(DRAWN_POINTS))
        )
    clean = CurvePoint(0, result.clean_accuracy, result.clean_interval, certified_accuracy=result.clean_accuracy)
    return [clean, *(result.point_at(threat) for threat in threats if threat.eps)]


def _marked(points: Sequence[CurvePoint], marker: str) -> dict[str, Any]:
    return {"marker": marker, "ms": 4} if len(points) < DRAWN_POINTS / 3 else {}


def draw_curves(axes: Axes, curves: Mapping[str, Sequence[CurvePoint]], unit: str) -> None:
    handles = []
    for index, points in enumerate(curves.values()):
        eps = [point.eps for point in points]
        handles += axes.plot(eps, [point.robust_accuracy for point in points], **_marked(points, "o"), **style(index))
        low, high = zip(*(point.interval for point in points), strict=True)
        axes.fill_between(eps, low, high, color=style(index)["color"], alpha=0.12, linewidth=0)
    axes.set(xlabel=unit, ylabel="accuracy", ylim=(-0.02, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if len(curves) > 1:
        legend(axes, handles, list(curves))


def draw_proved(axes: Axes, points: Sequence[CurvePoint]) -> None:
    """The lower bound, under the one curve that `draw_curves` has drawn."""
    shares = [point.certified_accuracy or 0.0 for point in points]
    axes.plot([point.eps for point in points], shares, **_marked(points, "s"), **style(2))
    legend(axes, axes.get_lines(), ["not broken", "proved"])


def draw_bars(axes: Axes, accuracies: Mapping[str, Sequence[float]], series: Sequence[str]) -> None:
    """One group of bars for each model."""
    handles = [
        bar_series(axes, shares, index, len(series))
        for index, shares in enumerate(zip(*accuracies.values(), strict=True))
    ]
    axes.set_xticks(range(len(accuracies)), list(accuracies), rotation=20, ha="right", fontsize="small")
    axes.set(ylabel="accuracy", ylim=(0, 1.2), yticks=[0, 0.25, 0.5, 0.75, 1])
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    legend(axes, handles, series, ncols=len(series), loc="upper center")


def bar_series(axes: Axes, heights: Sequence[float], index: int, series: int) -> Any:
    width = 0.85 / series
    places = [place + (index - (series - 1) / 2) * width for place in range(len(heights))]
    return axes.bar(places, heights, width, color=style(index)["color"])


def draw_lines(axes: Axes, lines: Mapping[str, Sequence[tuple[float, float]]], marker: str = "") -> None:
    drawn = {name: points for name, points in lines.items() if points}
    handles = [axes.plot(*zip(*xy, strict=True), marker=marker, **style(i))[0] for i, xy in enumerate(drawn.values())]
    legend(axes, handles, list(drawn))


def draw_training(panels: Sequence[Axes], metrics: Sequence[Mapping[str, Any]]) -> None:
    """The phases follow each other on one axis of steps."""
    ends = {line["phase"]: line["step"] for line in metrics}
    starts = dict(zip(ends, accumulate(ends.values(), initial=0), strict=False))

    def series(key: str, phase: str | None = None) -> list[tuple[float, float]]:
        lines = (line for line in metrics if key in line and phase in (None, line["phase"]))
        return [(starts[line["phase"]] + line["step"], line[key]) for line in lines]

    draw_lines(panels[0], {phase: series("loss", phase) for phase in ends})
    panels[0].set(
        xlabel="step", ylabel="loss", yscale="log" if any(loss > 0 for _, loss in series("loss")) else "linear"
    )
    draw_lines(panels[1], {"clean": series("clean_accuracy"), "robust": series("robust_accuracy")}, marker="o")
    panels[1].set(xlabel="step", ylabel="validation accuracy", xlim=(0, None), ylim=(0, 1))
    panels[1].yaxis.set_major_formatter(PercentFormatter(1))
