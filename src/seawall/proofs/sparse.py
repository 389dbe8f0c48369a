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
    def of(dense: Tensor) -> Sparse:
        rows, columns = dense.nonzero(as_tuple=True)
        return Sparse(_starts(rows.bincount(minlength=len(dense))), columns, dense[rows, columns])

    @staticmethod
    def stack(parts: Sequence[Sparse]) -> Sparse:
        return Sparse(
            starts=_starts(torch.cat([part.starts.diff() for part in parts])),
            columns=torch.cat([part.columns for part in parts]),
            values=torch.cat([part.values for part in parts]),
        )

    def numel(self) -> int:
        return len(self.values)

    def float(self) -> Sparse:
        return replace(self, values=self.values.float())

    def __matmul__(self, dense: Tensor) -> Tensor:
        return functional.embedding_bag(
            self.columns, dense, self.starts, mode="sum", per_sample_weights=self.values, include_last_offset=True
        )


Matrix = Sparse | Tensor


class Layout:
    """Where a matrix's entries lie. It is dense if most of them are there, as they are in a fully connected layer."""

    def __init__(self, entries: Sparse, width: int) -> None:
        self.entries, self.rows = entries, torch.repeat_interleave(entries.starts.diff())
        self.shape = len(entries.starts) - 1, width
        self.is_dense = len(self.rows) > DENSE_SHARE * self.shape[0] * width
        if not self.is_dense:
            self.order = entries.columns.argsort(stable=True)
            self.transposed = _starts(entries.columns.bincount(minlength=width)), self.rows[self.order]

    def fill(self, values: Tensor) -> tuple[Matrix, Matrix]:
        """The matrix with these values as its entries, and its transpose."""
        if self.is_dense:
            dense = values.new_zeros(self.shape).index_put_((self.rows, self.entries.columns), values)
            return dense, dense.T
        return replace(self.entries, values=values), Sparse(*self.transposed, values.index_select(0, self.order))


def _starts(counts: Tensor) -> Tensor:
    return functional.pad(counts.cumsum(0), (1, 0))
