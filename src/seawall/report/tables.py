"""One table in several formats. In each of them, a user's text stays text."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

from seawall.runtime.text import printable_line

LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}"}
LATEX |= {">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"} | {c: f"\\{c}" for c in "&%$#_{}"}
NUMBER = re.compile(r"[-+]?\d+(\.\d+)?(e[-+]?\d+)?")


def _for_spreadsheet(cell: str) -> str:
    is_formula = cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) and not NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def _csv_line(row: Sequence[str]) -> str:
    file = io.StringIO()
    # The writer quotes only the line breaks that are in its own line ending, which by default has both kinds.
    csv.writer(file).writerow(map(_for_spreadsheet, row))
    return file.getvalue().removesuffix("\r\n") + "\n"


def _one_line(cell: str) -> str:
    return printable_line(" ".join(cell.split()))


def _for_markdown(cell: str) -> str:
    return re.sub(r"([\\`*_\[\]|$~])", r"\\\1", _one_line(cell)).replace("&", "&amp;").replace("<", "&lt;")


def _for_latex(cell: str) -> str:
    return "".join(LATEX.get(character, character) for character in _one_line(cell))


@dataclass(frozen=True)
class Table:
    """A table of text, as `compare` gives it.

    Attributes:
        header: The name of each column.
        rows: The cells of each row.
        caption: What the figures were measured on.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""

    def csv(self) -> str:
        """Without the caption. A cell that a spreadsheet would run as a formula starts with an apostrophe."""
        return "".join(map(_csv_line, (self.header, *self.rows)))

    def markdown(self) -> str:
        """The caption, and then the table."""
        lines = [f"| {' | '.join(map(_for_markdown, row))} |" for row in (self.header, *self.rows)]
        lines.insert(1, "|---" * len(self.header) + "|")
        if self.caption:
            lines = [_for_markdown(self.caption), "", *lines]
        return "\n".join(lines) + "\n"

    def latex(self) -> str:
        """A `table` environment that needs no package."""
        header, *rows = (" & ".join(map(_for_latex, row)) + r" \\" for row in (self.header, *self.rows))
        lines = [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_for_latex(self.caption)}}}",
            rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}",
            r"\hline",
            header,
            r"\hline",
            *rows,
            r"\hline",
            r"\end{tabular}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"

    def files(self, stem: str) -> dict[str, str]:
        """The name and the content of a file in each format.

        Args:
            stem: The files' name, without a suffix.
        """
        return {f"{stem}.md": self.markdown(), f"{stem}.tex": self.latex(), f"{stem}.csv": self.csv()}
