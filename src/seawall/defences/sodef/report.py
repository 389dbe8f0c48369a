"""An ODE head's section of an audit's report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from seawall.report import plots
from seawall.report.sections import Section


def draw_eigenvalues(axes: Axes, eigenvalues: Sequence[Sequence[float]]) -> None:
    real, imaginary = zip(*eigenvalues, strict=True)
    axes.scatter(real, imaginary, s=6, alpha=0.4, color=plots.COLOURS[0], linewidths=0)
    axes.axvline(0, color="black", linewidth=1)
    axes.set(xlabel="real part", ylabel="imaginary part")


def _draw_shrinkage(axes: Axes, shares: Mapping[str, Sequence[float]], time: float) -> None:
    plots.draw_lines(
        axes, {name: [(time * i / (len(ys) - 1), y) for i, y in enumerate(ys)] for name, ys in shares.items()}
    )
    axes.set(xlabel="time", ylabel="median share of the change that is left", ylim=(0, None))


def _draw(details: Mapping[str, Any]) -> dict[str, Figure]:
    spectrum, (axes,) = plots.canvas()
    draw_eigenvalues(axes, details["eigenvalues"])
    shrinkage, (axes,) = plots.canvas()
    _draw_shrinkage(axes, details["shrinkage"], details["time"])
    return {"eigenvalues": spectrum, "shrinkage": shrinkage}


SECTION = Section(Path(__file__).with_name("section.html"), _draw)
