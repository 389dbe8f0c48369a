"""Several audits of the same images, side by side."""

from collections.abc import Mapping
from itertools import combinations

from seawall.auditing.identity import is_renumbering
from seawall.auditing.result import AuditResult
from seawall.auditing.statistics import expected_difference, paired_difference
from seawall.report import wording
from seawall.report.pages import comparison_page
from seawall.report.sections import FindSection
from seawall.report.tables import Table
from seawall.runtime.errors import InputError

TABLES = "models", "differences", "proofs"
FILES = ("report.html", *(f"{stem}.{suffix}" for stem in TABLES for suffix in ("md", "tex", "csv")))


def require_comparable(results: Mapping[str, AuditResult]) -> None:
    for name, result in results.items():
        if result.contradictions:
            raise InputError(f"{name} cannot be compared, because it was edited. {' '.join(result.contradictions)}")
    (first_name, first), *others = results.items()
    for name, result in others:
        if (result.norm, result.eps) != (first.norm, first.eps):
            reason = f"their threats differ: {wording.threat(first)} and {wording.threat(result)}"
        elif not _same_images(first, result):
            reason = "they audited different images. Give both the same --data, --n and --seed, and --split-of one run"
        else:
            continue
        raise InputError(f"{first_name} and {name} cannot be compared, because {reason}.")


def _same_images(first: AuditResult, second: AuditResult) -> bool:
    """Two models may number the same classes differently."""
    return first.identity.same_images(second.identity) and is_renumbering(first.labels, second.labels)


def overview(results: Mapping[str, AuditResult]) -> Table:
    first = next(iter(results.values()))
    rows = [
        (
            name,
            wording.percent(result.clean_accuracy),
            wording.percent(result.robust_accuracy),
            wording.span(result.interval),
            wording.standing(result),
            _attacks(result),
            f"{result.provenance.parameters:,}",
            f"{1000 * result.seconds_per_image:.3g}",
            wording.percent(result.balanced_clean_accuracy),
            wording.percent(result.balanced_robust_accuracy),
            wording.proved(result),
        )
        for name, result in results.items()
    ]
    header = "model", "clean", "robust", "95% interval", "figure", "audit", "parameters", "ms an image"
    caption = f"{wording.threat(first)} on the same {first.images:,} images."
    if randomised := [name for name, result in results.items() if result.draws]:
        caption += f" The figures of a randomised model are expected accuracies: {', '.join(randomised)}."
    return Table((*header, "balanced clean", "balanced robust", "proved"), rows, caption)


def _attacks(result: AuditResult) -> str:
    return result.effort if result.protocol == "seawall" else result.protocol


def differences(results: Mapping[str, AuditResult]) -> Table:
    rows = []
    ranked = sorted(results.items(), key=lambda item: -item[1].robust_accuracy)
    for (name, result), (other_name, other) in combinations(ranked, 2):
        if result.draws or other.draws:
            difference, interval, real = expected_difference(result.outcomes(), other.outcomes())
        else:
            difference, interval, real = paired_difference(result.robust, other.robust)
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


def proofs(results: Mapping[str, AuditResult]) -> Table:
    rows = []
    for name, result in results.items():
        point, wrong = result.curve[-1], int((~result.evidence.correct).sum())
        proved = f"{point.proved:,}" if result.provable else wording.proved(result)
        rows.append((name, proved, f"{point.open:,}", f"{point.breaks:,}", f"{wrong:,}"))
    caption = "Counts of images. An open one is neither proved nor broken, so a stronger attack may break it."
    return Table(("model", "proved", "open", "broken", "misclassified"), rows, caption)


def comparison_tables(results: Mapping[str, AuditResult]) -> dict[str, Table]:
    require_comparable(results)
    return {"models": overview(results), "differences": differences(results), "proofs": proofs(results)}


def comparison_files(
    results: Mapping[str, AuditResult], title: str, find_section: FindSection, note: str = "", with_images: bool = True
) -> dict[str, str]:
    """The name and the content of each file. `FILES` must cover the names."""
    tables = comparison_tables(results)
    files = {name: text for stem, table in tables.items() for name, text in table.files(stem).items()}
    return files | {
        "report.html": comparison_page(title, results, list(tables.values()), find_section, note, with_images)
    }
