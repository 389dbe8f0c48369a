"""Several processes on one job, through torch.distributed."""

import atexit
import gc
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed, multiprocessing

from seawall.runtime.errors import InputError, TrainingError

# A rank may wait long for a slower one. A dead rank is noticed at once, by its closed connection.
PATIENCE = timedelta(days=1)
RESUME = "Repeat the command to resume from the last checkpoint."

# The process groups that seawall made, as against a caller's own.
_ours: list[object] = []


@dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls, in the same order."""

    rank: int = 0
    size: int = 1

    @property
    def first(self) -> bool:
        return self.rank == 0

    def mine(self, count: int) -> range:
        return range(self.rank, count, self.size)

    def share[T](self, value: T, owner: int = 0) -> T:
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box, owner)
        return box[0]

    def decide[T](self, job: Callable[[], T]) -> T:
        """The first rank does the job, and all get its result or its error."""
        outcome: Any = None
        if self.first:
            try:
                outcome = job()
            except (InputError, TrainingError, OSError) as error:
                outcome = error
        if isinstance(outcome := self.share(outcome), Exception):
            raise outcome
        return outcome  # type: ignore[no-any-return]

    def total(self, values: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def in_order[T](self, count: int, job: Callable[[int], T]) -> Iterator[T]:
        """Share out the jobs. Every rank gets every result."""
        if self.size == 1:
            yield from map(job, range(count))
            return
        done: dict[int, Any] = {number: job(number) for number in self.mine(count)}
        for number in range(count):
            yield self.share(done.pop(number, None), number % self.size)


ALONE = Ranks()


def _join(**meeting: Any) -> None:
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and distributed.is_nccl_available() else "gloo"
    distributed.init_process_group(backend, timeout=PATIENCE, **meeting)
    _ours.append(distributed.group.WORLD)
    atexit.register(_leave)


def _leave() -> None:
    _ours.clear()
    # While a dropped DistributedDataParallel holds the group, its threads live on, and abort the process at exit.
    gc.collect()
    if distributed.is_initialized():
        distributed.destroy_process_group()


@contextmanager
def together(wanted: bool | None = None) -> Iterator[Ranks]:
    """The ranks that torchrun or `launch` started. A caller's own process group is used only on request."""
    if wanted is False or not distributed.is_available():
        yield ALONE
        return
    if not distributed.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1 and "LOCAL_RANK" in os.environ:
        _join()
    if not distributed.is_initialized() or not (wanted or distributed.group.WORLD in _ours):
        yield ALONE
        return
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size())
    except RuntimeError as error:
        if isinstance(error, distributed.DistError) or "gloo" in str(error).lower():
            cause = " ".join(str(error).split())[:600]
            raise TrainingError(f"Another rank has stopped, or cannot be reached ({cause}). {RESUME}") from error
        raise


def _run_rank(rank: int, size: int, threads: int, folder: Path, job: Callable[[], object], errors: Any) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    # The ranks share one machine, so nothing listens beyond it.
    if sys.platform != "win32":  # which has no fixed name for its loopback
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    torch.set_num_threads(threads)
    _join(init_method=(folder / "meeting").as_uri(), rank=rank, world_size=size)
    try:
        job()
    except (InputError, TrainingError, OSError) as error:
        errors.put(type(error)(str(error)[:4000]))
        raise SystemExit(1) from None
    _leave()


def launch(job: Callable[[], object], count: int) -> None:
    """Run a job on `count` ranks of this machine. Each gets one GPU, or its share of the cores."""
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    errors = multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        try:
            arguments = count, max(1, torch.get_num_threads() // count), Path(folder), job, errors
            multiprocessing.spawn(_run_rank, arguments, count)  # type: ignore[attr-defined]
        except multiprocessing.ProcessExitedException as death:  # type: ignore[attr-defined]
            if not errors.empty():
                raise errors.get() from None
            cause = death.signal_name or f"exit status {death.exit_code}"
            raise TrainingError(f"Rank {death.error_index} has stopped ({cause}). {RESUME}") from None
