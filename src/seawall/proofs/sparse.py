"""Sparse matrices that multiply a dense one. On a CPU, `embedding_bag` does that three times as fast as CSR tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

DENSE_SHARE = 0.5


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

    def with_transpose(self, width: int) -> "tuple[Matrix, Matrix]":
        """Both are dense if most entries are there, as they are in a fully connected layer."""
        rows, height = torch.repeat_interleave(self.starts.diff()), len(self.starts) - 1
        if len(rows) > DENSE_SHARE * height * width:
            dense = self.values.new_zeros(height, width).index_put_((rows, self.columns), self.values)
            return dense, dense.T.contiguous()
        order = self.columns.argsort(stable=True)
        return self, Sparse(_starts(self.columns.bincount(minlength=width)), rows[order], self.values[order])

    def numel(self) -> int:
        return len(self.values)

    def float(self) -> "Sparse":
        return replace(self, values=self.values.float())

    def __matmul__(self, dense: Tensor) -> Tensor:
        return functional.embedding_bag(
            self.columns, dense, self.starts, mode="sum", per_sample_weights=self.values, include_last_offset=True
        )


Matrix = Sparse | Tensor


def _starts(counts: Tensor) -> Tensor:
    return functional.pad(counts.cumsum(0), (1, 0))
