"""From a model to a graph that is known to be the deployed function.

`torch.export` takes seconds, most of them to import. So a recorded call gives a sketch first, which is enough to
refuse a model or to see that bounds are hopeless. No proof rests on the sketch.
"""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from seawall.proofs.errors import UnprovableError, first_line
from seawall.proofs.graph import Graph
from seawall.proofs.lowering import lower
from seawall.proofs.swallowed import Errors, new_errors, noting_errors
from seawall.proofs.tracing import Model, Trace, fingerprint, is_batched, record, shapes, uncompiled
from seawall.runtime.devices import full_precision

PROBES = 4
SMALL_BATCHES = range(2, 9)
# Of the graph's scores against the model's, as a share of the largest. It is wide enough for a GPU's TF32.
TOLERANCE = 1e-2


class _AsModule(nn.Module):
    def __init__(self, model: Model, watching: Callable[[], AbstractContextManager[None]]) -> None:
        super().__init__()
        # In a tuple, a module is not registered, so the export leaves its parameters where they are.
        self.held, self.watching = (model,), watching

    def forward(self, pixels: Tensor) -> Tensor:
        with self.watching():
            return self.held[0](pixels.clone())


class Capture:
    """The arguments are those of `Prover`."""

    def __init__(self, model: Model, sample: Tensor, batch_size: int, threshold: float, allow_tf32: bool) -> None:
        self.allow_tf32 = allow_tf32
        self.model, self.sample, self.batch_size, self.threshold = model, sample[:PROBES].clone(), batch_size, threshold
        trace = record(model, self.sample[:1])
        self.fingerprint, self.shapes = list(fingerprint(trace)), shapes(trace)
        self.aliased = trace.aliased
        self.sketch = self.graph if trace.aliased else self._lower(trace)

    @cached_property
    def graph(self) -> Graph:
        self.check_unchanged()
        self._check_rows_are_apart()
        self._check_other_calls()
        graph = self._lower(record(self._export(), self.sample[:1]))
        self._check_scores(graph)
        return graph

    @property
    def is_exported(self) -> bool:
        return "graph" in vars(self)

    def check_unchanged(self) -> None:
        if not self._runs_alike(self.model, self.sample[-1:]):
            raise UnprovableError("its operators or weights change from one call to the next")

    def _lower(self, trace: Trace) -> Graph:
        with nullcontext() if self.allow_tf32 else full_precision():
            return lower(trace, threshold=self.threshold)

    def _runs_alike(self, model: Model, images: Tensor) -> bool:
        """The shapes count too: after a bare `squeeze`, a batch of one has other axes than a larger batch."""
        trace = record(model, images)
        return list(fingerprint(trace)) == self.fingerprint and all(
            single == shape if len(images) == 1 else is_batched(single, shape, len(images))
            for single, shape in zip(self.shapes, shapes(trace), strict=True)
        )

    def _batch(self, size: int) -> Tensor:
        return self.sample[torch.arange(size) % len(self.sample)]

    def _check_other_calls(self) -> None:
        for size in sorted({*SMALL_BATCHES, self.batch_size}):
            if size <= self.batch_size and not self._runs_alike(self.model, self._batch(size)):
                self.check_unchanged()
                raise UnprovableError("what it computes depends on the size of the batch")
        with torch.enable_grad():
            if not self._runs_alike(self.model, self._batch(1).requires_grad_()):
                raise UnprovableError("what it computes depends on whether gradients are on")

    def _check_rows_are_apart(self) -> None:
        """Every allowed operator passes NaN on, even times zero. So a row among NaNs shows whether it reads them."""
        few = min(3, self.batch_size)
        for size, row in {*((few, row) for row in range(few)), (self.batch_size, 0), (self.batch_size, -1)}:
            images = torch.full_like(self._batch(size), torch.nan)
            images[row] = self.sample[0]
            if self.model(images)[row].isnan().any():
                raise UnprovableError("an image's scores are NaN, or depend on the other images of its batch")

    def _export(self) -> Model:
        usual: Errors = {}
        errors: Errors = {}
        with uncompiled(), noting_errors(usual):
            self.model(self._batch(1))
        try:
            with warnings.catch_warnings(action="ignore"), uncompiled():
                module = _AsModule(self.model, partial(noting_errors, errors, usual))
                program = torch.export.export(module, (self._batch(1),), strict=False)
                traced: Model = program.module()
                # This rewrites updates in place as pure operators. It is slow, and few models need it.
                pure = program.run_decompositions({}).module() if self.aliased else traced
        except Exception as error:  # the model's own code runs here, and may fail in any way
            raise UnprovableError(f"torch.export cannot trace it ({first_line(error)})") from error
        if caught := new_errors(usual, errors):
            raise UnprovableError(f"it catches torch.export's {caught[0]}, which may hide a branch on the data")
        if not self._runs_alike(traced, self.sample[:1]):
            raise UnprovableError("it runs other operators when torch.export traces it")
        self.check_unchanged()
        return pure

    def _check_scores(self, graph: Graph) -> None:
        expected = graph.as_returned(graph(self.sample.double()))
        for size in 1, self.batch_size:
            scores = self.model(self._batch(size))[: len(expected)]
            gap = (scores - expected[: len(scores)]).abs().max()
            if not gap <= TOLERANCE * expected.abs().max():
                raise UnprovableError(f"its scores differ from those of its graph by {float(gap):.3g}")
