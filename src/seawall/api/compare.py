"""`seawall.compare`: several audits of the same images and threat, side by side."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from seawall.auditing.identity import find_images
from seawall.auditing.result import AuditResult
from seawall.auditing.stored import load_audit
from seawall.data.sources import Data
from seawall.defences.catalogue import find_section
from seawall.report.comparison import FILES, comparison_files, comparison_tables, winner
from seawall.report.pages import tables_html
from seawall.report.tables import Table
from seawall.runtime.errors import InputError
from seawall.runtime.outputs import output_folder
from seawall.runtime.storage import PathLike


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` returns. Each table has a `header` and `rows` of text, and `markdown()`, `latex()` and `csv()`.

    Attributes:
        models: One row for each audit, with its accuracies and whether they are reliable.
        differences: One row for each pair, with its difference in robust accuracy and whether that is beyond noise.
        proofs: One row for each audit, with its counts of proved, open, broken and misclassified images.
        recipes: One row for each recipe that was audited with several seeds, with its mean and spread.
        curves: One row for each audit and eps, where some audit has a curve.
        verdict: A sentence that names the most robust model.
    """

    models: Table
    differences: Table
    proofs: Table
    recipes: Table
    curves: Table
    verdict: str

    def __repr__(self) -> str:
        tables = self.models, self.differences, self.proofs, self.recipes
        return "\n".join([f"{self.verdict}\n", *(table.markdown() for table in tables if table.rows)])

    def _repr_html_(self) -> str:
        return tables_html(
            self.verdict, [table for table in (self.models, self.differences, self.recipes) if table.rows]
        )


def compare(
    audits: Sequence[AuditResult | PathLike],
    out: PathLike | None = None,
    *,
    names: Sequence[str] | None = None,
    data: Data | None = None,
) -> Comparison:
    """Put audits side by side. They must have the same images and threat, and agree with their own evidence.

    Args:
        audits: Two or more results, or their folders.
        out: A folder for report.html, and for the tables in Markdown, LaTeX and CSV. Curves also get a PDF. A
            finished folder is never replaced.
        names: One for each audit. By default, the name of its folder, or else of its model.
        data: The audited data, for the page's galleries. By default, it is found by its name or its path. Where it is
            not found, the page has no galleries. No figure needs it.
    """
    if isinstance(audits, str | os.PathLike | AuditResult) or len(audits) < 2:
        raise InputError("Give a list of two or more audits.")
    loaded = [audit if isinstance(audit, AuditResult) else load_audit(audit) for audit in audits]
    names = names or _names(loaded)
    if not len(names) == len(set(names)) == len(loaded):
        raise InputError("Give different audits and, if you name them, a different name for each.")
    results = dict(zip(names, loaded, strict=True))
    tables = comparison_tables(results)
    if out is not None:
        with output_folder(out, "comparison", files=FILES) as folder:
            if (pixels := _images(loaded, data)) is not None:
                results = {name: replace(result, read_images=lambda: pixels) for name, result in results.items()}
            files = comparison_files(results, "Comparison", find_section, with_images=pixels is not None)
            for name, content in files.items():
                folder.write(name, content)
            folder.finish()
    return Comparison(**tables, verdict=winner(results))


def _names(results: list[AuditResult]) -> list[str]:
    """No absolute path gets into a table."""
    names = [result.folder.name if result.folder else result.provenance.model for result in results]
    folders = [result.folder for result in results if result.folder]
    if len(set(names)) == len(names):
        return names
    if len(folders) == len(results):
        return [Path(os.path.relpath(folder, os.path.commonpath(folders))).as_posix() for folder in folders]
    return [f"{name} ({number})" for number, name in enumerate(names, start=1)]


def _images(results: list[AuditResult], data: Data | None) -> Tensor | None:
    """All the audits have the same images, so these are read once."""
    if data is not None:
        return find_images(data, results[0].identity, results[0].labels, results[0])
    for result in results:
        with suppress(InputError, OSError):
            return result.original
    return None
