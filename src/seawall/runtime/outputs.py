"""How every command guards its output: one writer at a time, checks before the work, and no loss of a user's file."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count, takewhile
from pathlib import Path

import filelock

from seawall.runtime import storage
from seawall.runtime.errors import InputError
from seawall.runtime.locks import locked
from seawall.runtime.manifest import MANIFEST, Manifest
from seawall.runtime.ranks import ALONE, Ranks

LOCK, STAGING, DRAFT_SUFFIX = ".seawall-lock", ".seawall-staging", ".partial"
SYSTEM_FILES = {"thumbs.db", "desktop.ini", "@eadir", "lost+found"}
TENSORBOARD_PREFIX = "events.out.tfevents."

# Seawall 0.1.0 kept no manifest. Given a folder without one, this returns None if the folder is not seawall's, or else
# the names of the files in it that seawall may replace, each with whether it is scratch.
Adopt = Callable[[Path], Mapping[str, bool] | None]


class OutputFolder:
    """Writes into `path`. It replaces and removes only files that seawall made, and that nobody has changed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._manifest = Manifest(path)

    @contextmanager
    def writing(self, name: str, scratch: bool = False) -> Iterator[Path]:
        """Yields a temporary path to write, which then becomes the file `name` in one step.

        A `scratch` file serves only to resume the work, and is removed by `finish`.
        """
        (self.path / STAGING).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.path / STAGING) as staging:
            staged, target = Path(staging, Path(name).name), self.path / name
            yield staged
            storage.sync(staged)
            self.require_replaceable(name)
            # Listed first, so that no kill leaves a file of ours that looks like the user's.
            self._manifest.add(name, staged, scratch)
            target.parent.mkdir(parents=True, exist_ok=True)
            staged.replace(target)

    def write(self, name: str, content: bytes | str, scratch: bool = False) -> None:
        with self.writing(name, scratch) as path:
            path.write_bytes(storage.as_bytes(content))

    def remove(self, name: str) -> None:
        """A file that is missing, or is the user's, is left alone."""
        if self._manifest.owns(name):
            (self.path / name).unlink()

    def require_replaceable(self, name: str) -> None:
        if os.path.lexists(self.path / name) and not self._manifest.owns(name):
            raise InputError(
                f"{self.path / name} is in the way: seawall did not make it, or it has been changed since. "
                "Move it, or choose another folder."
            )

    def finish(self) -> None:
        """Remove the scratch files and the manifest. No command replaces what is left."""
        finished = Manifest(self.path)  # read afresh, for what other ranks wrote
        for name in finished.scratch:
            self.remove(name)
        shutil.rmtree(self.path / STAGING, ignore_errors=True)
        finished.path.unlink(missing_ok=True)


class DraftFolder(OutputFolder):
    """A folder that is put together beside its `destination`, until one rename publishes it."""

    def __init__(self, destination: Path, finished: bool) -> None:
        super().__init__(destination if finished else draft_of(destination))
        self.destination, self.finished = destination, finished

    def publish(self) -> None:
        """Whatever the user has put in either folder ends up in the published one. Only the first rank calls this."""
        if self.destination.exists():
            self._take_in(sorted(self.destination.iterdir()))
            self.destination.rmdir()
        self.path.rename(self.destination)
        self.path, self.finished, self._manifest = self.destination, True, Manifest(self.destination)
        self.finish()

    def _take_in(self, entries: list[Path]) -> None:
        for entry in entries:
            if entry.name == MANIFEST or self._manifest.owns(entry.name):
                raise InputError(f"{entry} is in the way. Move it and repeat the command; the work is in {self.path}.")
        for entry in entries:
            if os.path.lexists(twin := self.path / entry.name):
                numbered = (twin.with_name(f"{twin.name}.{number}") for number in count(1))
                twin.rename(next(path for path in numbered if not os.path.lexists(path)))
            entry.rename(twin)


def draft_of(folder: Path) -> Path:
    """Where a `DraftFolder` is put together."""
    return Path(os.path.realpath(folder) + DRAFT_SUFFIX)


@contextmanager
def draft_folder(
    out: storage.PathLike,
    kind: str,
    *,
    record: str,
    files: Sequence[str],
    adopt: Adopt | None = None,
    ranks: Ranks = ALONE,
) -> Iterator[DraftFolder]:
    """Guard a folder that readers must see whole or not at all, such as a run. Every rank enters this.

    Args:
        kind: What the folder holds, in a word that messages use. A draft of another kind is refused.
        record: The file that marks `out` as finished. Then nothing is to be written, and `finished` is true.
        files: Glob patterns of all that will be written. A user's file that matches one is refused now.
    """
    with ExitStack() as stack:
        claim = partial(_claim_draft, stack, out, kind=kind, record=record, files=files, adopt=adopt)
        destination, finished = ranks.decide(claim)
        yield DraftFolder(destination, finished)


@contextmanager
def output_folder(
    out: storage.PathLike, kind: str, *, files: Sequence[str], adopt: Adopt | None = None
) -> Iterator[OutputFolder]:
    """Guard a folder that is written in place, and may hold other outputs. The same `kind` may enter it again."""
    folder = _place(out)
    _require_no_draft(folder)
    if _lock_beside(folder).exists():
        with _holding(folder, lock=_lock_beside(folder)):
            pass  # it was left by a command that has died
    # The lock lies inside, since the folder above a mounted or a home folder is often read-only.
    with _holding(folder, lock=folder / LOCK), _entered(folder, kind, files, adopt):
        yield OutputFolder(folder)


@contextmanager
def new_file(out: storage.PathLike) -> Iterator[Callable[[bytes | str], None]]:
    """Guard a file that must not exist yet. Yields the function that writes it."""
    path = _place(out)

    def write(content: bytes | str) -> None:
        _require_absent(path)
        storage.write_atomically(path, content)

    _require_absent(Path(out).expanduser())
    with _holding(path, lock=_lock_beside(path)):
        yield write


def _claim_draft(
    stack: ExitStack, out: storage.PathLike, *, kind: str, record: str, files: Sequence[str], adopt: Adopt | None
) -> tuple[Path, bool]:
    """The folder, and whether it is finished."""
    folder = _place(out)
    lock = _lock_beside(folder)
    if (folder / record).exists() and not (folder / MANIFEST).exists() and not lock.exists():
        return folder, True  # without a lock, since it may lie on a read-only disk
    stack.enter_context(_holding(folder, lock=lock))
    if (folder / record).exists() and Manifest(folder).kind in (kind, None):
        OutputFolder(folder).finish()  # a kill may have come just after the rename
        return folder, True
    _require_kind(folder, None)
    _require_vacant(folder)
    if folder == Path.cwd() or os.path.ismount(folder):
        raise InputError(f"{out} cannot be replaced. Name a new folder inside it, such as {Path(out, 'out')}.")
    if draft_of(folder).is_symlink():
        raise InputError(f"{draft_of(folder)} is a link, and is in the way. Move it, or choose another folder.")
    stack.enter_context(_entered(draft_of(folder), kind, files, adopt))
    return folder, False


def _place(out: storage.PathLike) -> Path:
    """The real path, so that two spellings of one place share a lock."""
    path = Path(os.path.realpath(Path(out).expanduser()))
    with _reporting(out), suppress(FileNotFoundError):
        path.stat()
    for folder in path, *path.parents:
        if folder.name.endswith(DRAFT_SUFFIX) and (kind := Manifest(folder).kind):
            raise InputError(f"{folder} holds an unfinished {kind}, and will be renamed. Choose a place outside it.")
    for folder in path.parents:
        _require_no_draft(folder)
    return path


def _lock_beside(path: Path) -> Path:
    return path.parent / f".{path.name}{LOCK}"


@contextmanager
def _reporting(out: storage.PathLike) -> Iterator[None]:
    try:
        yield
    except filelock.Timeout:
        raise InputError(f"Another command is writing to {out}. Wait for it, or choose another place.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror or error}. Choose another place.") from None


@contextmanager
def _created(folder: Path) -> Iterator[None]:
    """Make a folder and its parents, and take back those that stay empty."""
    missing = list(takewhile(lambda path: not path.exists(), [folder, *folder.parents]))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        with suppress(OSError):
            for path in missing:
                path.rmdir()


@contextmanager
def _holding(out: Path, lock: Path) -> Iterator[None]:
    """Making the lock's file also shows that the place can be written."""
    with ExitStack() as stack:
        with _reporting(out):
            stack.enter_context(_created(lock.parent))
            stack.enter_context(locked(lock, wait=False))
        yield


@contextmanager
def _entered(folder: Path, kind: str, files: Sequence[str], adopt: Adopt | None) -> Iterator[None]:
    """Check a folder that is locked, and mark it as seawall's. If nothing is written there, no trace is left."""
    manifest = Manifest(folder)
    _require_kind(folder, kind)
    adopted = adopt(folder) if adopt and manifest.kind is None and folder.is_dir() else None
    if manifest.kind is None and adopted is None:
        _require_vacant(folder)
    with _created(folder):
        try:
            for name, scratch in (adopted or {}).items():
                manifest.add(name, folder / name, scratch)
            output = OutputFolder(folder)
            for path in sorted(path for pattern in files for path in folder.glob(pattern)):
                output.require_replaceable(path.relative_to(folder).as_posix())
            if manifest.kind is None:
                manifest.begin(kind)
            yield
        finally:
            shutil.rmtree(folder / STAGING, ignore_errors=True)
            if folder.is_dir() and all(_is_incidental(path) for path in folder.iterdir()):
                manifest.path.unlink(missing_ok=True)


def _require_absent(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} already exists. Choose another name, or remove it.")


def _require_kind(folder: Path, kind: str | None) -> None:
    if (found := Manifest(folder).kind) not in (kind, None):
        raise InputError(f"{folder} holds seawall's {found} files. Choose another folder, or remove it.")


def _require_no_draft(folder: Path) -> None:
    if kind := Manifest(draft_of(folder)).kind:
        raise InputError(f"{folder} is the place of an unfinished {kind}. Finish that first, or choose another place.")


def _require_vacant(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{folder} already exists, and is not a folder. Choose another name, or remove it.")
    for path in sorted(folder.iterdir()):
        if not _is_incidental(path):
            raise InputError(
                f"{folder} already exists and is not empty: it holds {path.name}. Choose another folder, or remove it."
            )


def _is_incidental(path: Path) -> bool:
    """What a file browser, an editor or TensorBoard leaves in a folder, or a folder with nothing else in it."""
    if path.name.startswith((".", TENSORBOARD_PREFIX)) or path.name.lower() in SYSTEM_FILES:
        return True
    return path.is_dir() and not path.is_symlink() and all(map(_is_incidental, path.iterdir()))
