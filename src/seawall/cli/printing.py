"""Everything that a command prints passes through here, so that a user's text stays text."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from seawall.runtime.text import printable, printable_line


def show(text: str = "", file: TextIO | None = None) -> None:
    print(printable(text), file=file)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], caption: str = "") -> None:
    lines = [list(map(printable_line, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines if any(header) else lines[1:]:
        show("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
    if caption:
        show(f"{caption}\n")


@contextmanager
def file_or_stdout(path: Path | None) -> Iterator[Callable[[str], None]]:
    """Yields the function that writes a command's data. A file is checked and locked before the work."""
    from seawall.runtime.outputs import new_file

    if path:
        with new_file(path) as write:
            yield write
    else:
        yield _write_stdout


def _write_stdout(text: str) -> None:
    """A program at the end of a pipe needs the names as they are."""
    from seawall.runtime.storage import as_bytes

    sys.stdout.write(printable(text) if sys.stdout.isatty() else as_bytes(text).decode())
