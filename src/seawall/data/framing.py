"""A published model's way to resize and crop a photo. Its library does the work, so our pixels equal theirs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from seawall.runtime.errors import InputError, import_extra, look_up

Transform = Callable[[Image.Image], Tensor]

PROBE_SIDE = 64


def _torchvision(settings: dict[str, Any]) -> Transform:
    from torchvision.transforms import InterpolationMode
    from torchvision.transforms._presets import ImageClassification

    transform: Transform = ImageClassification(
        **settings | {"interpolation": InterpolationMode(settings["interpolation"])}
    )
    return transform


def _timm(settings: dict[str, Any]) -> Transform:
    transform: Transform = import_extra("timm.data").create_transform(**settings)
    return transform


def _transformers(settings: dict[str, Any]) -> Transform:
    # The name may come from a stored audit, so it can pick nothing but one of the library's own processors.
    name = str(settings["image_processor_type"])
    if not (name.isidentifier() and "ImageProcessor" in name):
        raise ValueError(f"{name} is no image processor")
    processor = getattr(import_extra("transformers"), name).from_dict(settings)
    return lambda image: processor(image, return_tensors="pt")["pixel_values"][0]


TRANSFORMS: dict[str, Callable[[dict[str, Any]], Transform]] = {
    "torchvision": _torchvision,
    "timm": _timm,
    "hf": _transformers,
}


@dataclass(frozen=True)
class Framing:
    """How the files were resized and cropped for a published model.

    Attributes:
        library: "torchvision", "timm" or "hf".
        settings: That library's own settings for the model.
    """

    library: str
    settings: dict[str, Any]

    @cached_property
    def _transform(self) -> Transform:
        make = look_up("library", self.library, TRANSFORMS)
        try:
            return make(self.settings)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"The preprocessing of this {self.library} model cannot be built: {error}") from error

    @cached_property
    def _colours(self) -> tuple[Tensor, Tensor, Tensor, torch.Size]:
        """What the library does to a plain colour: the channel that each of its own reads, its black and its white."""
        black, *primaries = (
            self._transform(Image.new("RGB", (PROBE_SIDE, PROBE_SIDE), colour)).float()
            for colour in ("#000", "#f00", "#0f0", "#00f")
        )
        centre = slice(None), black.shape[1] // 2, black.shape[2] // 2
        rises = torch.stack([(primary - black)[centre] for primary in primaries])
        return rises.argmax(0), black[centre], rises.sum(0), black.shape

    @property
    def shape(self) -> tuple[int, int, int]:
        """The (channels, height, width) of its images."""
        channels, height, width = self._colours[3]
        return channels, height, width

    def normalisation(self) -> tuple[list[int], list[float], list[float]]:
        """The order in which the model reads red, green and blue, and the mean and std of those three."""
        order, black, span, _ = self._colours
        mean, std = (
            (values[order.argsort()].double().round(decimals=6).tolist()) for values in (-black / span, 1 / span)
        )
        return order.tolist(), mean, std

    def pixels(self, image: Image.Image) -> np.ndarray:
        """The library's input for a photo, with its normalisation undone, as 8-bit (channels, height, width).

        Args:
            image: An RGB image of any size.
        """
        order, black, span, shape = self._colours
        if (given := self._transform(image)).shape != shape:
            raise InputError("This model's preprocessing gives images of several sizes. Give one size, with --size.")
        levels = ((given - black[:, None, None]) * (255 / span[:, None, None])).round_().clamp_(0, 255)
        return levels.byte()[order.argsort()].numpy()
