"""Random changes to a whole batch at once."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from seawall.runtime.errors import InputError
from seawall.runtime.rows import where_rows
from seawall.runtime.seeds import uniform


@dataclass(frozen=True)
class Augmentation:
    """The random changes to each batch of training images.

    Attributes:
        flip: Mirror half of the images.
        shift: Pad by this many pixels, and crop at random.
        noise: Move each pixel up or down by this much.
    """

    flip: bool = False
    shift: int = 0
    noise: float = 0.0

    def __post_init__(self) -> None:
        if self.shift < 0 or not 0 <= self.noise <= 1:
            raise InputError("shift must not be negative, and noise must lie in [0, 1].")

    def __call__(self, pixels: Tensor, generator: torch.Generator) -> Tensor:
        count, _, height, width = pixels.shape
        if self.flip:
            mirrored = (torch.rand(count, generator=generator, device=generator.device) < 0.5).to(pixels.device)
            pixels = where_rows(mirrored, pixels.flip(3), pixels)
        if self.shift:
            crops = functional.pad(pixels, [self.shift] * 4).unfold(2, height, 1).unfold(3, width, 1)
            top, left = torch.randint(2 * self.shift + 1, (2, count), generator=generator, device=generator.device)
            pixels = crops[torch.arange(count, device=top.device), :, top, left]
        if self.noise:
            pixels = (pixels + self.noise * uniform(pixels, generator).sign()).clamp(0, 1)
        return pixels
