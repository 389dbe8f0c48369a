"""The prover of an audited model, or the reason why it has none."""

import copy
from collections.abc import Callable
from dataclasses import replace

from torch import nn

from seawall.models.adapter import ModelAdapter
from seawall.models.behaviour import Behaviour
from seawall.models.call import PassCounter
from seawall.proofs.errors import UnprovableError
from seawall.proofs.prover import Prover


class ModelProver:
    """The prover is made on first use. Once it has refused the model, it refuses every later call."""

    def __init__(self, adapter: ModelAdapter, behaviour: Behaviour, allow_tf32: bool = True) -> None:
        self.adapter, self.allow_tf32, self.refusal = adapter, allow_tf32, ""
        self._prover: Prover | None = None
        if behaviour.randomised:
            self.refusal = "it is randomised"
        elif behaviour.batch_dependent:
            self.refusal = "its scores for an image depend on the other images of the batch"

    def run[T](self, work: Callable[[Prover], T]) -> T | None:
        """None if the model is refused, and `refusal` then names the cause."""
        if self.refusal:
            return None
        try:
            self._prover = self._prover or self._make()
            return work(self._prover)
        except UnprovableError as error:
            self.refusal = str(error)
            return None

    def _make(self) -> Prover:
        adapter = self.adapter
        # Each process captures the graph for itself. If those calls counted, a resume would change the audit's passes.
        call = replace(adapter.call, counter=PassCounter())
        if call.device != call.home:
            call = replace(call, model=copy.deepcopy(call.model), device=call.home)
            if not isinstance(call.model, nn.Module):
                raise UnprovableError("proofs need float64, which this device lacks, and a function cannot be moved")
            call.model.to(call.home)
        threshold = 0.5 if adapter.format.probabilities else 0.0
        return Prover(
            call, adapter.probes, batch_size=adapter.batch_size, threshold=threshold, allow_tf32=self.allow_tf32
        )
