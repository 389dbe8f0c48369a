"""Locks that the system releases when their process dies."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock


@contextmanager
def locked(path: Path, wait: bool) -> Iterator[None]:
    """Hold a lock file, and remove it afterwards. Without `wait`, a lock that is taken raises filelock.Timeout."""
    with FileLock(path, blocking=wait):
        try:
            yield
        finally:
            # Removed while it is still held, so never from under the next holder. Windows refuses to.
            with suppress(OSError):
                path.unlink()
