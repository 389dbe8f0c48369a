"""Normalisation as a layer, so that attacks and eps stay in pixel units."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from seawall.runtime.errors import InputError

PerChannel = float | Sequence[float] | Tensor


class Normalise(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: PerChannel, std: PerChannel) -> None:
        super().__init__()
        for name, given in ("mean", mean), ("std", std):
            values = torch.as_tensor(given, dtype=torch.float32).reshape(-1, 1, 1)
            if not len(values) or not values.isfinite().all():
                raise InputError(f"{name} needs one finite number, or one for each channel, not {given}.")
            self.register_buffer(name, values.clone())
        if (self.mean > 1).any():
            raise InputError(f"mean and std are for pixels in [0, 1], but mean is {mean}. Divide both by 255.")
        if (self.std <= 0).any():
            raise InputError(f"std must be positive, not {std}.")

    def forward(self, pixels: Tensor) -> Tensor:
        # A grey image becomes a colour one here, which is how a colour network takes it.
        if not {len(self.mean), len(self.std)} <= {1, pixels.shape[-3], 3 if pixels.shape[-3] == 1 else 1}:
            raise InputError(f"mean and std need one number, or one for each of the {pixels.shape[-3]} channels.")
        # An exported graph keeps each `to`, and with it the device that it was traced on.
        mean, std = (one if one.device == pixels.device else one.to(pixels.device) for one in (self.mean, self.std))
        normalised = (pixels - mean) / std
        return normalised if normalised.dtype == pixels.dtype else normalised.to(pixels.dtype)


def normalisation_of(model: nn.Module) -> Normalise | None:
    """The layer that `seawall.load` puts before a model, where this one has it."""
    first = model[0] if isinstance(model, nn.Sequential) else None
    return first if isinstance(first, Normalise) else None


class AsColour(nn.Module):
    def forward(self, pixels: Tensor) -> Tensor:
        return pixels.expand(-1, 3, -1, -1)
