"""Offline HTML pages. They render saved results, and never touch a model."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import jinja2

from seawall.auditing.consistency import SUMMARY, damaged
from seawall.auditing.result import AuditResult, CurvePoint
from seawall.auditing.stored_v1 import Version1Result
from seawall.report import gallery, wording
from seawall.report.sections import FindSection, Section
from seawall.report.tables import Table

MOST_CLASSES_SHOWN = 100


@dataclass(frozen=True)
class ClassRow:
    name: str
    images: int
    clean: float
    robust: float


def audit_page(result: AuditResult, find_section: FindSection) -> str:
    return _render("audit.html", result=result, part=_audit_part(result, find_section, with_images=True))


def comparison_page(
    title: str,
    results: Mapping[str, AuditResult],
    tables: list[Table],
    find_section: FindSection,
    note: str,
    with_images: bool,
) -> str:
    parts = {name: _audit_part(result, find_section, with_images) for name, result in results.items()}
    return _render("comparison.html", title=title, results=results, parts=parts, tables=tables, note=note)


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
    environment.filters.update(proved=wording.proved, both_bounds=wording.both_bounds)
    environment.filters.update({word.__name__: word for word in words}, count_of="{:,}".format)
    environment.filters["stages_caption"] = wording.stages_caption
    environment.filters["inline"] = lambda png: "data:image/png;base64," + base64.b64encode(png).decode()
    return environment


def _view(result: AuditResult, find_section: FindSection, with_images: bool) -> dict[str, Any]:
    classes = _class_rows(result)
    return {
        "result": result,
        "classes": classes if len(classes) <= MOST_CLASSES_SHOWN else _weakest(classes),
        "class_count": len(classes),
        "galleries": gallery.galleries(result) if with_images else None,
        "plots": _plots(result) if result.details or len(result.curve) > 1 else {},
        "sections": [
            _section(found, details) for name, details in result.details.items() if (found := find_section(name))
        ],
    }


def _section(section: Section, details: Any) -> str:
    """A defence's own part of the page, as HTML."""
    from seawall.report import plots

    pictures = {name: plots.as_png(figure) for name, figure in section.draw(details).items()}
    return (
        _environment().from_string(section.template.read_text(encoding="utf-8")).render(details=details, plots=pictures)
    )


def _weakest(classes: list[ClassRow]) -> list[ClassRow]:
    return sorted(classes, key=lambda row: row.robust)[:MOST_CLASSES_SHOWN]


def _class_rows(result: AuditResult) -> list[ClassRow]:
    shares = [result.outcomes(attacked).double().mean(1) for attacked in (False, True)]
    sums = (result.labels.bincount(weights, len(result.class_names)).tolist() for weights in (None, *shares))
    rows = zip(result.class_names, *sums, strict=True)
    return [ClassRow(name, total, clean / total, robust / total) for name, total, clean, robust in rows if total]


def _plots(result: AuditResult) -> dict[str, bytes]:
    from seawall.report import plots  # matplotlib takes a second to import, and many pages have no plot

    figures = {}
    if len(result.curve) > 1:
        figures["curve"], (axes,) = plots.canvas()
        clean = (
            [CurvePoint(0, result.clean_accuracy, result.clean_interval, certified_accuracy=result.clean_accuracy)]
            if result.curve[0].eps > 0
            else []
        )
        plots.draw_curves(axes, {"": clean + result.curve}, f"{result.threat.title} eps, in pixel units")
        if result.provable:
            plots.draw_proved(axes, clean + result.curve)
    if metrics := result.details.get("training"):
        figures["training"], panels = plots.canvas(2)
        plots.draw_training(panels, metrics)
    return {name: plots.as_png(figure) for name, figure in figures.items()}
