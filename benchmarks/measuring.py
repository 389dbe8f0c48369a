"""What the benchmarks share."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping

import torch
from torch import nn

from seawall.defences.catalogue import registry
from seawall.runtime.devices import workers
from seawall.training.config import configure
from seawall.training.loop import Trainer


def median_seconds(jobs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The jobs take turns, so that a slow moment falls on all alike. The first turn only warms up."""
    times = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            started = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def command(*arguments: object, threads: int | None = None) -> tuple[float, float]:
    """The seconds and the peak gigabytes of a whole `seawall` command."""
    started = time.perf_counter()
    # A child starts with its parent's memory on its account, so a small process stands between them.
    measure = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=s.DEVNULL); "
    measure += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    line = [sys.executable, "-c", measure, sys.executable, "-m", "seawall", *map(str, arguments)]
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    peak = int(subprocess.run(line, check=True, env=environment, stdout=subprocess.PIPE).stdout)
    return time.perf_counter() - started, peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def timed(job: Callable[[], object]) -> tuple[object, float]:
    started = time.perf_counter()
    return job(), time.perf_counter() - started


def stepper(recipe, images, settings, weights=None, device="cpu") -> Callable[[], None]:
    """One step of a recipe's first phase, in our loop."""
    config = configure(recipe, images, registry(), settings=settings)
    model, phase = config.build(), config.phases()[0]
    if weights:
        model.load_state_dict(weights)
    trainer = Trainer(phase.part(model).to(device), phase, images, seed=0)

    def step():
        with workers(trainer.parallel.jobs, trainer.device) as mapper:
            trainer.advance(mapper)

    step.model, step.batch_size = trainer.model, phase.schedule.batch_size
    return step


def machine() -> str:
    return f"torch {torch.__version__}, {torch.get_num_threads()} threads on {os.cpu_count()} cores"


class Counted(nn.Module):
    """Counts each image's forward and backward passes from outside, for a peer that does not count its own."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.forwards, self.backwards = model, 0, 0

    @property
    def passes(self) -> int:
        return self.forwards + self.backwards

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        self.forwards += len(pixels)
        scores = self.model(pixels)
        if scores.requires_grad:
            scores.register_hook(self._count)
        return scores

    def _count(self, rows: torch.Tensor) -> None:
        self.backwards += len(rows)
