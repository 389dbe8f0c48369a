"""Large tensors that are put together row by row. Past a size they lie on disk, and are read as they are needed."""

import mmap
import tempfile
from collections.abc import Iterable
from typing import IO

import torch
from torch import Tensor

from seawall.runtime.storage import cache_folder

IN_MEMORY_BYTES = 2**29
CHUNK_BYTES = 2**24


class Spool:
    def __init__(self) -> None:
        self.parts: list[Tensor] = []
        self.bytes = 0
        self.file: IO[bytes] | None = None

    def append(self, part: Tensor) -> None:
        self.parts.append(part)
        self.bytes += part.nbytes
        if self.bytes > IN_MEMORY_BYTES:
            if self.file is None:
                # The system's temporary folder is often held in memory. The file has no name, so none is left behind.
                cache_folder().mkdir(parents=True, exist_ok=True)
                self.file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
            for waiting in self.parts:
                self.file.write(waiting.contiguous().flatten().view(torch.uint8).numpy().data)
            self.parts = [part.new_empty(0, *part.shape[1:])]

    def finish(self) -> Tensor:
        if self.file is None:
            return torch.cat(self.parts)
        with self.file:
            self.file.flush()
            mapped = mmap.mmap(self.file.fileno(), self.bytes)
        return torch.frombuffer(mapped, dtype=self.parts[0].dtype).view(-1, *self.parts[0].shape[1:])


def joined(parts: Iterable[Tensor]) -> Tensor:
    spool = Spool()
    for part in parts:
        spool.append(part)
    return spool.finish()


def rows_per_chunk(row_bytes: int) -> int:
    return max(1, CHUNK_BYTES // max(1, row_bytes))
