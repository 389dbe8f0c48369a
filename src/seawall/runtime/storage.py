"""Files and tensors on disk, written so that a reader never sees half of one."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import safetensors
import safetensors.numpy
import torch
from torch import Tensor

from seawall.runtime.errors import InputError

PathLike = str | os.PathLike[str]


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
