"""Several audits of the same images, side by side."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import combinations
from statistics import fmean, stdev

import torch

from seawall.auditing.identity import is_renumbering
from seawall.auditing.result import AuditResult
from seawall.auditing.statistics import expected_difference, paired_difference
from seawall.report import summary, wording
from seawall.report.pages import comparison_page
from seawall.report.sections import FindSection
from seawall.report.tables import Table
from seawall.runtime.errors import InputError
from seawall.threats.threat import Threat

TABLES = "models", "differences", "proofs", "recipes", "curves"
FILES = ("report.html", "curves.pdf", *(f"{stem}.{suffix}" for stem in TABLES for suffix in ("md", "tex", "csv")))

Results = Mapping[str, AuditResult]


def require_comparable(results: Results) -> None:
    for name, result in results.items():
        if result.contradictions:
            raise InputError(f"{name} cannot be compared, because it was edited. {' '.join(result.contradictions)}")
    (first_name, first), *others = results.items()
    for name, result in others:
        if (result.norm, result.eps) != (first.norm, first.eps):
            reason = f"their threats differ: {wording.threat(first)} and {wording.threat(result)}"
        elif not _same_question(first, result):
            reason = "they ask different questions. Give both the same targets, reject and classes"
        elif not _same_images(first, result):
            reason = (
                "they audited different images. Give both the same --data, --n and --sample, and --split-of one run"
            )
        else:
            continue
        raise InputError(f"{first_name} and {name} cannot be compared, because {reason}.")


def _same_question(first: AuditResult, second: AuditResult) -> bool:
    """A question names classes by number, so it is the same only of models that number them alike."""
    alike = first.question.is_plain or first.images != second.images or torch.equal(first.labels, second.labels)
    return alike and (first.question, first.sample.labelled) == (second.question, second.sample.labelled)


def _same_images(first: AuditResult, second: AuditResult) -> bool:
    """Two models may number the same classes differently."""
    return first.identity.same_images(second.identity) and (
        not first.sample.labelled or is_renumbering(first.labels, second.labels)
    )


def common_threat(results: Results) -> Threat:
    """The audits' eps or, where they have none, the middle one of those that their own reports lead with."""
    return sorted((result.headline for result in results.values()), key=lambda threat: threat.eps)[len(results) // 2]


def ranking(results: Results) -> list[str]:
    """The most robust first. A figure that is not reliable may be far too high, and has no rank."""
    threat = common_threat(results)
    reliable = (name for name, result in results.items() if result.reliable)
    return sorted(reliable, key=lambda name: -results[name].point_at(threat).robust_accuracy)


def overview(results: Results) -> Table:
    first, threat, rows = next(iter(results.values())), common_threat(results), []
    for name, result in results.items():
        point = result.point_at(threat)
        cells = {
            "model": name,
            "clean": wording.percent(result.clean_accuracy),
            "robust": wording.percent(point.robust_accuracy),
            "95% interval": wording.span(point.interval),
            "figure": wording.standing(result),
            "audit": _attacks(result),
            "parameters": f"{result.provenance.parameters:,}",
            "balanced clean": wording.percent(result.balanced_clean_accuracy),
            "balanced robust": wording.percent(point.balanced_accuracy),
            "proved": "no proofs" if point.certified_accuracy is None else wording.percent(point.certified_accuracy),
        }
        if not result.has_eps:
            cells["median distance"] = summary.median(result)
        if result.rejected is not None:
            cells["clean, rejected"] = wording.percent(result.rejected)
        rows.append(tuple(cells.values()))
    caption = f"{wording.within(threat)} on the same {wording.counted(first.images, 'image')}."
    if not first.has_eps:
        caption += " The audits have no eps, and this one lies near their median distances."
    if not first.sample.labelled:
        caption += " The images have no labels, so each figure measures that model's own predictions."
    if randomised := [name for name, result in results.items() if result.draws]:
        caption += f" The figures of a randomised model are expected accuracies: {', '.join(randomised)}."
    return Table(tuple(cells), rows, caption)


def _attacks(result: AuditResult) -> str:
    return result.effort if result.protocol == "seawall" else result.protocol


def _difference(result: AuditResult, other: AuditResult, threat: Threat) -> tuple[float, tuple[float, float], bool]:
    if result.draws or other.draws:
        return expected_difference(result.outcomes(), other.outcomes())
    return paired_difference(result.evidence.standing(threat), other.evidence.standing(threat))


def differences(results: Results) -> Table:
    rows, threat = [], common_threat(results)
    for name, other_name in combinations(dict.fromkeys([*ranking(results), *results]), 2):
        result, other = results[name], results[other_name]
        difference, interval, real = _difference(result, other, threat)
        verdict = "beyond noise" if real else "within noise"
        if result.cut_short or other.cut_short:
            verdict += ", but an audit was cut short"
        elif not (result.reliable and other.reliable):
            verdict += ", but a figure is not reliable"
        elif _attacks(result) != _attacks(other):
            verdict += ", but the audits differ in strength"
        rows.append((name, other_name, f"{100 * difference:.1f}", wording.span(interval), verdict))
    caption = "Differences in robust accuracy, paired image by image. They leave out the luck of training."
    return Table(("model", "against", "points ahead", "95% interval", "verdict"), rows, caption)


def winner(results: Results) -> str:
    ranked, threat = ranking(results), common_threat(results)
    unranked = "".join(
        f" {name} is not ranked: its figure is {wording.standing(result)}, and may be far too high."
        for name, result in results.items()
        if name not in ranked
    )
    if len(ranked) < 2:
        return f"Too few figures are reliable to name a winner.{unranked}"
    best, second = ranked[:2]
    ahead, _, real = _difference(results[best], results[second], threat)
    share = f"{wording.percent(results[best].point_at(threat).robust_accuracy)} at {wording.within(threat)}"
    if real:
        return f"{best} is the most robust, with {share}. That is {100 * ahead:.1f} points above {second}.{unranked}"
    return f"{best} leads, with {share}, but these images cannot tell it from {second}.{unranked}"


def proofs(results: Results) -> Table:
    rows, threat = [], common_threat(results)
    for name, result in results.items():
        point, wrong = result.point_at(threat), int((~result.evidence.correct).sum())
        proved = f"{point.proved:,}" if result.provable else wording.proved(result)
        rows.append((name, proved, f"{point.open:,}", f"{point.breaks:,}", f"{wrong:,}"))
    caption = "Counts of images. An open one is neither proved nor broken, so a stronger attack may break it."
    return Table(("model", "proved", "open", "broken", "misclassified"), rows, caption)


def recipes(results: Results) -> Table:
    """Runs that differ in their seed alone, and that had the same audit. It has no rows where there are none."""
    groups: dict[tuple[str, str, str], dict[int, str]] = defaultdict(dict)
    for name, result in results.items():
        if (run := result.details.get("run")) and result.reliable:
            groups[run["recipe"], run["settings"], _attacks(result)].setdefault(run["seed"], name)
    rows, threat = [], common_threat(results)
    for (recipe, *_), seeds in groups.items():
        if len(seeds) > 1:
            clean = [100 * results[name].clean_accuracy for name in seeds.values()]
            robust = [100 * results[name].point_at(threat).robust_accuracy for name in seeds.values()]
            figures = (f"{measure(shares):.1f}" for shares in (robust, clean) for measure in (fmean, stdev))
            rows.append((recipe, str(len(seeds)), *figures, ", ".join(seeds.values())))
    caption = "Mean accuracies in percent over the seeds of one recipe. A spread is a standard deviation."
    return Table(("recipe", "seeds", "robust", "its spread", "clean", "its spread", "audits"), rows, caption)


def curves(results: Results) -> Table:
    """It has no rows where no audit has a curve."""
    widest, rows = max((result.threats for result in results.values()), key=lambda threats: threats[-1].eps), []
    for name, result in results.items() if any(map(wording.has_curve, results.values())) else ():
        for point in map(result.point_at, result.threats if result.has_eps else widest):
            shares = point.robust_accuracy, *point.interval, point.certified_accuracy
            rows.append((name, f"{point.eps:.6g}", *("" if share is None else f"{share:.4f}" for share in shares)))
    caption = "Robust accuracy at each eps, with its 95% interval and the share that is proved."
    return Table(("model", "eps", "robust", "low", "high", "proved"), rows, caption)


def comparison_tables(results: Results) -> dict[str, Table]:
    require_comparable(results)
    return dict(zip(TABLES, (make(results) for make in (overview, differences, proofs, recipes, curves)), strict=True))


def comparison_files(
    results: Results, title: str, find_section: FindSection, note: str = "", with_images: bool = True
) -> dict[str, str | bytes]:
    """The name and the content of each file. `FILES` must cover the names."""
    tables, plot = {stem: table for stem, table in comparison_tables(results).items() if table.rows}, None
    files: dict[str, str | bytes] = {}
    for stem, table in tables.items():
        files |= table.files(stem)
    if "curves" in tables:
        from seawall.report import plots  # slow to import

        figure = plots.audit_curves(results)
        files["curves.pdf"], plot = plots.as_pdf(figure), plots.as_png(figure, for_page=True)
    threat, first = common_threat(results), next(iter(results.values()))
    values = {
        "title": title,
        "note": note,
        "winner": winner(results),
        "budget": f"An attacker could make {summary.budget(threat)}. {summary.question(first)}",
        "ranked": ranking(results),
        "points": {name: result.point_at(threat) for name, result in results.items()},
        "tables": tables,
        "plot": plot,
    }
    return files | {"report.html": comparison_page(results, find_section, with_images, **values)}
