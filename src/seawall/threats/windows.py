"""Random parts of an image, for the moves of a search without gradients."""

import torch
from torch import Tensor

Generator = torch.Generator | None


def random_signs(like: Tensor, generator: Generator, *shape: int) -> Tensor:
    return torch.randint(2, (*like.shape[:2], *shape), generator=generator).to(like).mul_(2).sub_(1)


def random_windows(like: Tensor, rows: int, columns: int, generator: Generator) -> Tensor:
    """A random window in each image, as indices into its flattened rows and columns."""
    count, channels, height, width = like.shape
    top = torch.randint(height - rows + 1, (count, 1, 1), generator=generator)
    left = torch.randint(width - columns + 1, (count, 1, 1), generator=generator)
    cells = (torch.arange(rows)[:, None] * width + torch.arange(columns)).flatten()
    return (top * width + left + cells).to(like.device).expand(-1, channels, -1)
