"""Devices, threads, modes and random streams."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from seawall.runtime.allocator import keep_thread_heaps
from seawall.runtime.errors import InputError, TrainingError

Device = str | torch.device | None
Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]

# Reading a value makes the host wait for a GPU, and the GPU then waits for its next work.
STEPS_BETWEEN_READS = 8
WITHOUT_FLOAT64 = {"mps"}


def choose_device(wanted: Device = None) -> torch.device:
    """The named device, or else a GPU where there is one. Each rank of a machine takes its own."""
    if wanted in (None, "auto"):
        wanted = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(wanted)
        if device == torch.device("cuda") and "LOCAL_RANK" in os.environ:
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Device '{wanted}' cannot be used: {str(error).splitlines()[0]}") from None
    return device


def with_float64(device: torch.device) -> torch.device:
    """Where to keep what needs float64. An Apple GPU has none, so there it runs the model alone."""
    return torch.device("cpu") if device.type in WITHOUT_FLOAT64 else device


def may_read(device: torch.device, step: int) -> bool:
    """Whether a loop may look at its results after this step, counted from 0, to see what is finished."""
    return device.type == "cpu" or (step + 1) % STEPS_BETWEEN_READS == 0


def fits_on(device: torch.device, size: int) -> bool:
    """Whether data of this many bytes may stay on the device."""
    return device.type == "cuda" and size < torch.cuda.mem_get_info(device)[0] / 4


def low_precision(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    """`precision` is "float32", "bfloat16", or "auto": bfloat16 on a CUDA device that has it."""
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    wanted = precision == "bfloat16" or (precision == "auto" and native)
    # A cached cast belongs to one graph, and a step makes several.
    return torch.autocast(device.type, torch.bfloat16, enabled=wanted, cache_enabled=False)


@contextmanager
def full_precision() -> Iterator[None]:
    """float32 as float32. By default a GPU rounds a convolution's inputs to TF32, which keeps ten bits."""
    backends: Any = torch.backends
    operations = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul
    with ExitStack() as undo:
        for operation in operations:
            undo.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
        # torch has two sets of switches. A model that reads the older ones gets an error unless both sets agree.
        for switch in backends.cudnn, backends.cuda.matmul:
            with suppress(RuntimeError):
                if switch.allow_tf32:
                    undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                    undo.callback(setattr, switch, "allow_tf32", True)
                    switch.allow_tf32 = False
        for operation in operations:
            if operation.fp32_precision != "none":
                operation.fp32_precision = "ieee"
        yield


def is_plain(pixels: Tensor) -> bool:
    """Whether this is a float32 batch on a CPU, with no compiler, tracer, transform or autocast watching it."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined]
        return False
    if torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active() or is_in_torch_dispatch_mode():
        return False
    return type(pixels) is Tensor and pixels.is_cpu and pixels.ndim == 4 and pixels.dtype == torch.float32


def within_memory[T](job: Callable[[], T], shrink: Callable[[], bool]) -> T:
    """Try the job again for as long as the device runs out of memory and `shrink` can make it smaller."""
    while True:
        try:
            return job()
        except torch.OutOfMemoryError:
            if not shrink():
                raise TrainingError("The device ran out of memory, even on one image at a time.") from None
        torch.cuda.empty_cache()


def in_batches_of[T](size: int, job: Callable[[int], T]) -> T:
    """Give the job this batch size, or the largest half of it that fits."""
    sizes = [size >> halvings for halvings in range(size.bit_length())]
    return within_memory(lambda: job(sizes[0]), lambda: sizes.pop(0) > 1)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode for a while. Each submodule then gets its own mode back."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def workers(jobs: int, device: torch.device) -> Iterator[Mapper]:
    """A `map` for independent jobs. On a CPU each gets its own cores: small layers share cores badly."""
    cores = torch.get_num_threads()
    count = min(jobs, cores) if device.type == "cpu" else 1
    if count == 1:
        yield map
        return

    def take_share() -> None:
        # A thread's first query copies the global count, which would undo a setting made before it.
        torch.get_num_threads()
        torch.set_num_threads(cores // count)

    keep_thread_heaps()
    pool = ThreadPoolExecutor(count, initializer=take_share)
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)
