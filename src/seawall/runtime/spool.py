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
    """The parts are on the CPU, and differ only in their number of rows."""

    def __init__(self) -> None:
        # One buffer, since a small tensor that is kept for each part pins the memory that was freed around it.
        self.buffer, self.rows, self.empty = bytearray(), 0, torch.empty(0)
        self.file: IO[bytes] | None = None

    def append(self, part: Tensor) -> None:
        if not self.rows:
            self.empty = part.new_empty(0, *part.shape[1:])
        assert (part.dtype, part.shape[1:]) == (self.empty.dtype, self.empty.shape[1:])
        self.rows += len(part)
        if self.file is None and len(self.buffer) + part.nbytes > IN_MEMORY_BYTES:
            # The system's temporary folder is often held in memory. The file has no name, so none is left behind.
            cache_folder().mkdir(parents=True, exist_ok=True)
            self.file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
            self.file.write(self.buffer)
            self.buffer = bytearray()
        content = part.detach().reshape(-1, 1).clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
        (self.file.write if self.file else self.buffer.extend)(content.ravel().data)

    def finish(self) -> Tensor:
        shape = self.rows, *self.empty.shape[1:]
        if self.file is None and not self.buffer:
            return self.empty.new_empty(shape)
        if self.file is None:
            return torch.frombuffer(self.buffer, dtype=self.empty.dtype).view(shape)
        with self.file:
            self.file.flush()
            mapped = mmap.mmap(self.file.fileno(), 0)
        return torch.frombuffer(mapped, dtype=self.empty.dtype).view(shape)


def joined(parts: Iterable[Tensor]) -> Tensor:
    """`torch.cat` for parts that are made one after another, with memory that does not grow with their number."""
    spool = Spool()
    for part in parts:
        spool.append(part)
    return spool.finish()


def rows_per_chunk(row_bytes: int) -> int:
    return max(1, CHUNK_BYTES // max(1, row_bytes))
