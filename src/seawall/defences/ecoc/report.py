"""ECOC's section of an audit's report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from seawall.report import plots
from seawall.report.sections import Section


def draw_hamming(axes: Axes, histograms: Mapping[str, Sequence[int]], error_threshold: int, row_distance: int) -> None:
    """The ECOC paper's Figure 2."""
    handles = [
        plots.bar_series(axes, [count / max(1, sum(counts)) for count in counts], index, len(histograms))
        for index, counts in enumerate(histograms.values())
    ]
    for at, line in (error_threshold, "--"), (row_distance, ":"):
        handles.append(axes.axvline(at, color="black", linestyle=line, linewidth=1))
    axes.set(xlabel="wrong bits", ylabel="share of images")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    plots.legend(axes, handles, [*histograms, f"error threshold ({error_threshold})", f"row distance ({row_distance})"])


def _draw(details: Mapping[str, Any]) -> dict[str, Figure]:
    figure, (axes,) = plots.canvas()
    histograms = {"clean images": details["hamming_clean"], "counterexamples": details["hamming_broken"]}
    draw_hamming(axes, histograms, details["error_threshold"], details["row_distance"])
    return {"hamming": figure}


SECTION = Section(Path(__file__).with_name("section.html"), _draw)
