"""Normalisation as a layer, so that attacks and eps stay in pixel units."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from seawall.core.errors import InputError

PerChannel = float | Sequence[float] | Tensor


class Normalise(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: PerChannel, std: PerChannel, channels: int) -> None:
        super().__init__()
        for name, given in ("mean", mean), ("std", std):
            values = torch.as_tensor(given, dtype=torch.float32).reshape(-1, 1, 1)
            if len(values) not in (1, channels) or not values.isfinite().all():
                raise InputError(f"{name} needs one finite number, or one for each of the {channels} channels: {given}")
            self.register_buffer(name, values.expand(channels, 1, 1).clone())
        if (self.std <= 0).any():
            raise InputError(f"std must be positive, not {std}.")

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean) / self.std
