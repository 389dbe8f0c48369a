"""A record of a block's model work, from which a killed audit resumes.

The search is a deterministic function of what the model answered. So a resumed audit runs the same code again, takes
the recorded answers in place of the work, and ends as an unbroken one would.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from seawall.models.call import PassCounter
from seawall.runtime.seeds import seeded, stream

SAVE_SECONDS = 30
MOST_UNSAVED_BYTES = 2**28


class SaveError(OSError):
    """The journal could not be written. It ends the audit, where an OSError from a user's code does not."""


@dataclass(frozen=True)
class Step:
    """One piece of model work. An unfinished one holds the state that it had reached."""

    number: int
    name: str  # a step with another name at this number means that the search has gone another way
    passes: int
    seconds: float
    finished: bool
    tensors: dict[str, Tensor] = field(default_factory=dict)


class StepStore(Protocol):
    def load(self) -> Iterable[Step]: ...

    def save(self, steps: list[Step]) -> None: ...


@dataclass(frozen=True)
class Resumption:
    """What a step is given: its own random stream, the state to go on from, and a way to save its state."""

    generator: torch.Generator
    state: dict[str, Tensor]
    is_due: Callable[[], bool]
    save: Callable[[dict[str, Tensor]], None]


class Journal:
    def __init__(
        self, keys: tuple[int, ...], counter: PassCounter, device: torch.device, store: StepStore | None
    ) -> None:
        self.keys, self.counter, self.device, self.store = keys, counter, device, store
        self.recorded = {step.number: step for step in (store.load() if store else ())}
        self.replayed_seconds = 0.0
        self._unsaved: list[Step] = []
        self._next, self._unsaved_bytes, self._saved_at = 0, 0, time.monotonic()

    def run(
        self,
        name: str,
        work: Callable[[Resumption], dict[str, Tensor]],
        interrupted: Callable[[], bool] = lambda: False,
    ) -> dict[str, Tensor]:
        """The work's result, or its record. Work that was `interrupted` is not whole, and is not recorded."""
        number, self._next = self._next, self._next + 1
        started, first_pass, known = time.monotonic(), self.counter.count, self._replay(number, name)
        tensors = {key: value.to(self.device, copy=True) for key, value in known.tensors.items()}
        if known.finished:
            return tensors

        def keep(tensors: dict[str, Tensor], finished: bool) -> None:
            seconds = known.seconds + time.monotonic() - started
            copies = {key: value.to("cpu", copy=True) for key, value in tensors.items()}
            self._unsaved.append(Step(number, name, self.counter.count - first_pass, seconds, finished, copies))
            self._unsaved_bytes += sum(tensor.nbytes for tensor in copies.values())
            if self.store and (not finished or self._is_due()):
                try:
                    self.store.save(self._unsaved)
                except OSError as error:
                    raise SaveError(f"Cannot save the audit's progress: {error}") from error
                self._unsaved, self._unsaved_bytes, self._saved_at = [], 0, time.monotonic()

        with seeded(*self.keys, number):
            generator = stream(*self.keys, number, 1)
            result = work(Resumption(generator, tensors, self._is_due, lambda state: keep(state, finished=False)))
        if self.store and not interrupted():
            keep(result, finished=True)
        return result

    def call(self, name: str, function: Callable[[Tensor], Tensor], pixels: Tensor) -> Tensor:
        return self.run(f"{name} {len(pixels)}", lambda _: {"result": function(pixels)})["result"]

    def _replay(self, number: int, name: str) -> Step:
        step = self.recorded.pop(number, None)
        if step and step.name != name:
            self.recorded.clear()
        if not step or step.name != name:
            return Step(number, name, passes=0, seconds=0.0, finished=False)
        self.counter.count += step.passes
        self.replayed_seconds += step.seconds
        return step

    def _is_due(self) -> bool:
        overdue = time.monotonic() - self._saved_at >= SAVE_SECONDS or self._unsaved_bytes > MOST_UNSAVED_BYTES
        return overdue and self.store is not None
