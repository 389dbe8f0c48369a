"""An audit and its verification, as tables and lines for a terminal."""

import shutil
import textwrap

from seawall.auditing.checks import Check
from seawall.auditing.result import AuditResult
from seawall.auditing.verification import Verification
from seawall.report.tables import Table
from seawall.report.wording import duration, percent, radius, span, stages_caption

STATUS_WIDTH = 16


def audit_tables(result: AuditResult) -> list[Table]:
    return [_figures(result), _stages(result)]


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
    header = [f"{result.images:,} images", "expected accuracy" if result.draws else "accuracy", "95% interval"]
    header += ["balanced"] if result.draws else ["balanced", "breaks", "need float pixels"]
    if result.provable:
        header += ["proved", "open"]
    rows = [
        ["clean", percent(result.clean_accuracy), span(result.clean_interval), percent(result.balanced_clean_accuracy)]
    ]
    for point in result.curve:
        row = [_robust(result, point.eps), percent(point.robust_accuracy), span(point.interval)]
        counts = point.breaks, point.float_only_breaks, point.proved, point.open
        rows.append([*row, percent(point.balanced_accuracy), *(f"{count:,}" for count in counts)])
    if backbone := result.details.get("backbone"):
        rows.append(["robust, the backbone alone", percent(backbone["robust_accuracy"]), span(backbone["interval"])])
    caption = "A balanced accuracy is the mean of the classes' accuracies."
    if result.draws:
        caption += f" The model is randomised, so each figure is the mean over {result.draws:,} fresh draws."
    return Table(header, [(row + [""] * len(header))[: len(header)] for row in rows], caption)


def _stages(result: AuditResult) -> Table:
    """No single attack breaks an image of a randomised model."""
    rows = [
        (stage.name, "" if result.draws else f"{stage.broke:,}", f"{stage.passes:,}", duration(stage.seconds))
        for stage in result.stages
    ]
    return Table(("attack", "" if result.draws else "new breaks", "passes", "time"), rows, stages_caption(result))
