"""The list of the files that seawall made in a folder, with their hashes."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

MANIFEST = ".seawall-files"
VERSION = 1


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Manifest:
    """One JSON object to a line. Lines are only added, so a kill spoils none but the last, and ranks can share it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / MANIFEST
        self.kind: str | None = None  # what the folder holds, such as "run"; None where seawall has not begun it
        self.made: set[tuple[str, str]] = set()  # each name, with the hash of each content that it was given
        self.scratch: set[str] = set()
        self._read()

    def begin(self, kind: str) -> None:
        self._append({"format": "seawall-files", "version": VERSION, "kind": kind})

    def add(self, name: str, content: Path, scratch: bool) -> None:
        self._append({"file": name, "sha256": file_hash(content), "scratch": scratch})

    def owns(self, name: str) -> bool:
        """Whether the file is as seawall wrote it. Once it is edited, it is the user's."""
        path = self.folder / name
        if path.is_symlink() or not path.is_file():
            return False
        entry = name, file_hash(path)
        if entry not in self.made:
            self._read()  # another rank may have written it
        return entry in self.made

    def _read(self) -> None:
        for line in self.path.read_bytes().splitlines() if self.path.is_file() else ():
            with suppress(ValueError):  # a line that was cut off
                self._note(json.loads(line))

    def _note(self, entry: Any) -> None:
        match entry:
            case {"format": "seawall-files", "kind": str(kind)}:
                self.kind = kind
            case {"file": str(name), "sha256": str(sha256), "scratch": bool(scratch)}:
                self.made.add((name, sha256))
                if scratch:
                    self.scratch.add(name)

    def _append(self, entry: dict[str, Any]) -> None:
        with self.path.open("ab") as file:
            # The line break comes first, to end a line that was cut off.
            file.write(f"\n{json.dumps(entry)}".encode())
            file.flush()
            os.fsync(file.fileno())
        self._note(entry)
