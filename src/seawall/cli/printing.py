"""Tables and results in a terminal."""

import sys
from collections.abc import Sequence
from pathlib import Path


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], caption: str = "") -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows) if any(header) else rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    if caption:
        print(f"{caption}\n")


def deliver(text: str, path: Path | None) -> None:
    """To a file, or else to standard output."""
    from seawall.runtime.storage import write_atomically

    if path:
        write_atomically(path, text)
    else:
        sys.stdout.write(text)
