"""Progress and time left, on standard error."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from seawall.runtime.text import printable, printable_line

# Takes the share of the work that is done, and a few words on where it stands.
Update = Callable[[float, str], None]

LOG_SECONDS = 10


def is_first_rank() -> bool:
    """Of several ranks, only the first prints."""
    return "LOCAL_RANK" not in os.environ or os.environ.get("RANK", "0") == "0"


def tell(message: str) -> None:
    if is_first_rank():
        Console(stderr=True).print(printable(message), markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def progress_bar(title: str, visible: bool = True, already: float = 0.0) -> Iterator[Update]:
    """A live bar on a terminal. In a log, where a bar would show nothing until the end, a line now and then."""
    console = Console(stderr=True)
    if visible and is_first_rank() and console.is_terminal:
        columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TimeRemainingColumn()
        with Progress(TextColumn("{task.description}", markup=False), *columns, console=console, transient=True) as bar:
            task = bar.add_task(printable_line(title), total=1)
            yield lambda done, status: bar.update(
                task, completed=done, description=printable_line(f"{title}: {status}")
            )
        return

    started = logged = time.monotonic()

    def log(done: float, status: str) -> None:
        nonlocal logged
        now = time.monotonic()
        if visible and done > already and now - logged >= max(LOG_SECONDS, (now - started) / 10):
            logged = now
            left = timedelta(seconds=round((now - started) * (1 - done) / (done - already)))
            tell(f"{title}: {done:.0%}, about {left} left, {status}")

    yield log
