"""Versioned JSON and safetensors files, written so that a reader never sees half of one."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy
import torch
from torch import Tensor

from seawall.runtime.errors import InputError

PathLike = str | os.PathLike[str]

VERSIONS = {
    "seawall-run": 1,
    "seawall-checkpoint": 1,
    "seawall-audit": 1,
    "seawall-audit-begun": 1,
    "seawall-audit-block": 1,
    "seawall-measurement": 1,
}


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "seawall"
    return Path(os.environ.get("SEAWALL_CACHE") or default).expanduser()


def sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def as_bytes(content: bytes | str) -> bytes:
    # A file's name may hold bytes that are not UTF-8.
    return content.encode(errors="replace") if isinstance(content, str) else content


@contextmanager
def _drafting(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.seawall-draft")
    try:
        yield draft
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    with _drafting(path) as draft:
        draft.write_bytes(as_bytes(content))


def encode(kind: str, fields: Mapping[str, Any]) -> str:
    return json.dumps({"format": kind, "version": VERSIONS[kind], **fields}, indent=1, allow_nan=False) + "\n"


def decode(kind: str, text: str | bytes, path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(fields, dict) or fields.pop("format", None) != kind:
        raise InputError(f"{path} is not a {kind} file.")
    if (version := fields.pop("version", None)) != VERSIONS[kind]:
        raise InputError(f"{path} has format version {version}; this seawall reads {VERSIONS[kind]}. Upgrade seawall.")
    return fields


def read_record(kind: str, path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path.parent} is not a {kind} folder: it has no {path.name}.")
    return decode(kind, path.read_bytes(), path)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], note: str = "") -> None:
    # As arrays, since safetensors would refuse tensors that share memory, and a copy might not fit in it.
    plain = {name: value.detach().cpu().contiguous().numpy() for name, value in tensors.items()}
    with _drafting(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode
        try:
            safetensors.numpy.save_file(plain, draft, {"note": note})
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from None
        draft.chmod(mode)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], str]:
    """The tensors in a file, and the note that was stored with them."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, (file.metadata() or {}).get("note", "")
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{path} is not a whole safetensors file: {error}") from None


def digest(tensors: Iterable[Tensor]) -> str:
    """The SHA-256 of their shapes and bytes."""
    sha = hashlib.sha256()
    for tensor in tensors:
        sha.update(repr(tuple(tensor.shape)).encode())
        sha.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return sha.hexdigest()


def _is_draft(path: Path) -> bool:
    """A file that a killed process was writing."""
    return path.name.startswith(".") and path.suffix in (".draft", ".seawall-draft")


def require_new(path: Path | None) -> None:
    if path and path.exists():
        raise InputError(f"{path} already exists. Choose another name, or remove it.")


def require_vacant(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(not _is_draft(path) for path in folder.iterdir())):
        raise InputError(f"{folder} already exists and is not empty. Choose another folder, or remove it.")


def require_publishable(folder: Path) -> None:
    """A rename cannot take the place of the working directory, or of a mounted one."""
    require_vacant(folder)
    if folder.resolve() == Path.cwd() or folder.resolve().is_mount():
        raise InputError(f"{folder} cannot be replaced. Name a new folder inside it, such as {folder / 'out'}.")


def draft_of(folder: Path) -> Path:
    """Where a folder is put together, before one rename publishes it."""
    folder = folder.resolve()
    return folder.with_name(f"{folder.name}.partial")


def publish(folder: Path) -> None:
    require_vacant(folder)
    if folder.exists():
        folder.resolve().rmdir()
    for leftover in draft_of(folder).glob(".*"):  # of a process that was killed as it wrote
        leftover.unlink()
    draft_of(folder).rename(folder.resolve())
