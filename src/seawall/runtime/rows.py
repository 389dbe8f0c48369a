"""Operations on each row of a batch."""

import torch
from torch import Tensor


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """Reshape one value per row so that it broadcasts against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def where_rows(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """`torch.where`, with one flag for each row."""
    return torch.where(per_row(condition, chosen), chosen, other)


def lengths(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows, dim=tuple(range(1, rows.ndim)))
    return norms


def unit(rows: Tensor) -> Tensor:
    """Scale each row to length 1, even where its squares would underflow. A zero row stays zero."""
    largest = rows.abs().amax(dim=tuple(range(1, rows.ndim)), keepdim=True)
    scaled = rows / largest.clamp_min(torch.finfo(rows.dtype).tiny)
    return scaled.div_(per_row(lengths(scaled).clamp_min(1e-12), rows))
