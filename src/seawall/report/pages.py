"""Offline HTML pages. They render saved results, and never touch a model."""

import base64
from collections.abc import Mapping
from functools import cache
from typing import Any

import jinja2

from seawall.auditing.consistency import SUMMARY, damaged
from seawall.auditing.result import AuditResult
from seawall.auditing.stored_v1 import Version1Result
from seawall.report import classes, gallery, summary, wording
from seawall.report.sections import FindSection, Section
from seawall.report.tables import Table
from seawall.report.terminal import stage_table

MOST_CLASSES_SHOWN = 100


def audit_page(result: AuditResult, find_section: FindSection) -> str:
    return _render("audit.html", result=result, part=_audit_part(result, find_section, with_images=True))


def summary_html(result: AuditResult) -> str:
    """The report's first sentences, for a notebook."""
    words = summary.summarise(result)
    return _render("summary.html", summary=words, warnings=words.warnings)


def tables_html(lead: str, tables: list[Table]) -> str:
    return _render("tables.html", lead=lead, tables=tables)


def comparison_page(
    results: Mapping[str, AuditResult], find_section: FindSection, with_images: bool, **values: Any
) -> str:
    parts = {name: _audit_part(result, find_section, with_images) for name, result in results.items()}
    return _render("comparison.html", results=results, parts=parts, **values)


def _audit_part(result: AuditResult, find_section: FindSection, with_images: bool) -> str:
    try:
        return _render("one_audit.html", audit=_view(result, find_section, with_images))
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, jinja2.UndefinedError) as error:
        # Version 1 holds a defence's details once, in a free form, so damage to them shows only here.
        if isinstance(result, Version1Result) and result.folder and result.details:
            raise damaged(result.folder / SUMMARY, "a field of details is missing or of the wrong type") from error
        raise


def _render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("seawall.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    words = wording.percent, wording.span, wording.duration, wording.radius, wording.threat, wording.standing
    environment.filters.update(proved=wording.proved, both_bounds=wording.both_bounds, model_name=summary.model_name)
    environment.filters.update(counted=wording.counted, distance=wording.distance, within=wording.within)
    environment.filters.update({word.__name__: word for word in words}, count_of="{:,}".format)
    environment.filters["inline"] = lambda png: "data:image/png;base64," + base64.b64encode(png).decode()
    return environment


def _view(result: AuditResult, find_section: FindSection, with_images: bool) -> dict[str, Any]:
    rows, galleries = classes.class_rows(result), gallery.galleries(result) if with_images else None
    shown = next((examples[0].index for examples in (galleries or {}).values()), 0)
    return {
        "result": result,
        "summary": summary.summarise(result),
        "point": result.point_at(result.headline),
        "classes": rows[:MOST_CLASSES_SHOWN],
        "class_count": len(rows),
        "confusions": classes.confusions(result),
        "galleries": galleries,
        "budgets": gallery.budgets(result, shown) if with_images and result.headline.eps else [],
        "stages": stage_table(result),
        "plots": _plots(result) if "training" in result.details or wording.has_curve(result) else {},
        "sections": [
            _section(found, details) for name, details in result.details.items() if (found := find_section(name))
        ],
    }


def _section(section: Section, details: Any) -> str:
    """A defence's own part of the page, as HTML."""
    from seawall.report import plots

    pictures = {name: plots.as_png(figure, for_page=True) for name, figure in section.draw(details).items()}
    return (
        _environment().from_string(section.template.read_text(encoding="utf-8")).render(details=details, plots=pictures)
    )


def _plots(result: AuditResult) -> dict[str, bytes]:
    from seawall.report import plots  # matplotlib takes a second to import, and many pages have no plot

    figures = {}
    if wording.has_curve(result):
        figures["curve"] = plots.audit_curves({"": result})
    if metrics := result.details.get("training"):
        (figures["loss"], (left,)), (figures["validation"], (right,)) = plots.canvas(), plots.canvas()
        plots.draw_training([left, right], metrics)
    return {name: plots.as_png(figure, for_page=True) for name, figure in figures.items()}
