"""An audit and its verification, as tables and lines for a terminal."""

import shutil
import textwrap

from seawall.auditing.checks import Check
from seawall.auditing.log import Stage
from seawall.auditing.result import AuditResult
from seawall.auditing.verification import Verification
from seawall.report.tables import Table
from seawall.report.wording import counted, duration, percent, radius, span, stages_caption

STATUS_WIDTH = 16


def audit_tables(result: AuditResult) -> list[Table]:
    return [_figures(result), stage_table(result)]


def check_line(check: Check) -> str:
    """The findings, which follow, give the evidence of a check that failed."""
    words = check.name if check.status == "failed" else f"{check.name}: {check.evidence}"
    width = max(shutil.get_terminal_size((120, 24)).columns, 3 * STATUS_WIDTH)
    return textwrap.fill(
        words, width, initial_indent=check.status.ljust(STATUS_WIDTH), subsequent_indent=" " * STATUS_WIDTH
    )


def verification_table(result: AuditResult, found: Verification) -> Table:
    rows = [["clean", percent(result.clean_accuracy), percent(found.clean_accuracy), ""]]
    fresh = list(map(percent, found.after_fresh_attack)) or ["not run"] * len(found.curve)
    for point, share, after in zip(result.curve, found.curve, fresh, strict=True):
        rows.append([_robust(result, point.eps), percent(point.robust_accuracy), percent(share), after])
    return Table(("", "the audit", "this check", "after a fresh attack"), rows)


def _robust(result: AuditResult, eps: float) -> str:
    return f"robust, {result.threat.title} {radius(eps)}"


def _figures(result: AuditResult) -> Table:
    header = [counted(result.images, "image"), "expected accuracy" if result.draws else "accuracy", "95% interval"]
    counts = {} if result.draws else {"breaks": "breaks"}
    if counts and result.has_eps:
        counts["need float pixels"] = "float_only_breaks"
    if result.provable:
        counts |= {"proved": "proved", "open": "open"}
    header += ["balanced", *counts]
    rows = [
        ["clean", percent(result.clean_accuracy), span(result.clean_interval), percent(result.balanced_clean_accuracy)]
    ]
    for point in result.curve:
        row = [_robust(result, point.eps), percent(point.robust_accuracy), span(point.interval)]
        rows.append(
            [*row, percent(point.balanced_accuracy), *(f"{getattr(point, name):,}" for name in counts.values())]
        )
    if backbone := result.details.get("backbone"):
        at = "" if result.has_eps else f", {radius(result.headline.eps)}"
        rows.append(
            [f"robust, the backbone alone{at}", percent(backbone["robust_accuracy"]), span(backbone["interval"])]
        )
    caption = "A balanced accuracy is the mean of the classes' accuracies."
    if result.draws:
        caption += f" The model is randomised, so each figure is the mean over {result.draws:,} fresh draws."
    return Table(header, [(row + [""] * len(header))[: len(header)] for row in rows], caption)


def stage_table(result: AuditResult) -> Table:
    """Its passes add up to the audit's. No single attack breaks an image of a randomised model."""
    stages = list(result.stages)
    if (backbone := result.details.get("backbone")) and "passes" in backbone:
        stages.append(Stage("the audit of the backbone alone", 0, backbone["passes"], backbone["seconds"]))
    if (rest := result.passes - sum(stage.passes for stage in stages)) > 0:
        seconds = max(0.0, result.seconds - sum(stage.seconds for stage in stages))
        stages.append(Stage("clean scores, and all else", 0, rest, seconds))
    columns = {
        "attack": [stage.name for stage in stages],
        "new breaks": [] if result.draws else [f"{stage.broke:,}" for stage in stages],
        "accuracy, alone": ["" if one.withstood is None else percent(one.withstood / result.images) for one in stages],
        "passes": [f"{stage.passes:,}" for stage in stages],
        "time": [duration(stage.seconds) for stage in stages],
    }
    shown = {name: cells for name, cells in columns.items() if any(cells)}
    return Table(list(shown), list(zip(*shown.values(), strict=True)), stages_caption(result))
