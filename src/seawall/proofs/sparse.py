"""Sparse matrices that multiply a dense one. On a CPU, `embedding_bag` does that three times as fast as CSR tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Sparse:
    """Its entries, row after row. Those of row `i` start at `starts[i]`, and the last start is their count."""

    starts: Tensor
    columns: Tensor
    values: Tensor

    @staticmethod
    def of(dense: Tensor) -> "Sparse":
        rows, columns = dense.nonzero(as_tuple=True)
        return Sparse(_starts(rows.bincount(minlength=len(dense))), columns, dense[rows, columns])

    @staticmethod
    def stack(parts: Sequence["Sparse"]) -> "Sparse":
        return Sparse(
            starts=_starts(torch.cat([part.starts.diff() for part in parts])),
            columns=torch.cat([part.columns for part in parts]),
            values=torch.cat([part.values for part in parts]),
        )

    def transposed(self, width: int) -> "Sparse":
        order, rows = self.columns.argsort(stable=True), torch.repeat_interleave(self.starts.diff())
        return Sparse(_starts(self.columns.bincount(minlength=width)), rows[order], self.values[order])

    def float(self) -> "Sparse":
        return replace(self, values=self.values.float())

    def __matmul__(self, dense: Tensor) -> Tensor:
        return functional.embedding_bag(
            self.columns, dense, self.starts, mode="sum", per_sample_weights=self.values, include_last_offset=True
        )


def _starts(counts: Tensor) -> Tensor:
    return functional.pad(counts.cumsum(0), (1, 0))
