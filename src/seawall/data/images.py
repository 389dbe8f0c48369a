"""Labelled images, and the checks that any pixels and labels go through."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from seawall.data import limits
from seawall.data.decoding import File, Reading, as_array, read_images, usual_shape
from seawall.data.framing import Framing
from seawall.data.names import in_order
from seawall.runtime.errors import InputError
from seawall.runtime.seeds import stream
from seawall.runtime.spool import Spool, joined, rows_per_chunk
from seawall.runtime.storage import digest

Layout = Literal["NCHW", "NHWC", "NHW"]


@dataclass(frozen=True)
class ImageSet:
    pixels: Tensor  # (count, channels, height, width): uint8, or floats in [0, 1]
    labels: Tensor
    class_names: tuple[str, ...] = ()
    from_folders: bool = False  # the labels are mere places in `class_names`, and may not be any model's
    given_as: Layout = "NCHW"  # the axes of the user's own arrays, which their model may expect too
    split_name: str = ""  # the part of a stored set that these are
    labelled: bool = True  # otherwise every label is 0, until a model's own predictions take their place
    framing: Framing | None = None  # how their files are resized and cropped, if not in our own way
    unread: Sequence[File] = ()  # files that have yet to be read. Until `decoded`, the pixels are all black.

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def shape(self) -> tuple[int, int, int]:
        channels, height, width = self.pixels.shape[1:]
        return channels, height, width

    @property
    def names(self) -> tuple[str, ...]:
        return self.class_names or tuple(map(str, range(int(self.labels.max()) + 1)))

    def batch(self, rows: Tensor | slice = slice(None)) -> tuple[Tensor, Tensor]:
        return as_floats(self.pixels[rows]), self.labels[rows]

    def decoded(self) -> ImageSet:
        return (
            replace(self, pixels=read_images(self.unread, self.shape, self.framing), unread=()) if self.unread else self
        )

    def subset(self, rows: Tensor | slice) -> ImageSet:
        if self.unread:
            files = [self.unread[row] for row in torch.arange(len(self))[rows].tolist()]
            pixels = self.pixels[:1].expand(len(files), -1, -1, -1)
            return replace(self, pixels=pixels, labels=self.labels[rows], unread=files)
        chunks = torch.arange(len(self))[rows].split(rows_per_chunk(self.pixels[:1].nbytes))
        return replace(self, pixels=joined(self.pixels[chunk] for chunk in chunks), labels=self.labels[rows])

    def to(self, device: torch.device) -> ImageSet:
        return replace(self, pixels=self.pixels.to(device), labels=self.labels.to(device))

    def sample(self, count: int, seed: int) -> ImageSet:
        """A random part, in its own order. The first images would not do: files are often sorted by class."""
        return self if count >= len(self) else self.subset(sampled_rows(len(self), count, seed))

    def split(self, share: float) -> tuple[ImageSet, ImageSet]:
        """The rest, and `share` of each class. No run's seed changes this, so held-out images stay held out."""
        held = self.held_rows(share)
        return self.subset(~held), self.subset(held)

    def held_rows(self, share: float) -> Tensor:
        """Whether `split` holds each image out: at least one of each class, but never all."""
        shuffled = torch.randperm(len(self), generator=stream(len(self)))
        labels, order = self.labels[shuffled].sort(stable=True)
        _, classes, counts = labels.unique_consecutive(return_inverse=True, return_counts=True)
        quotas = (share * counts.double()).round().clamp_min(1).minimum(counts - 1)
        place_in_class = torch.arange(len(self)) - (counts.cumsum(0) - counts)[classes]
        held = torch.zeros(len(self), dtype=torch.bool)
        held[shuffled[order]] = place_in_class < quotas[classes]
        return held

    def digest(self) -> str:
        return digest([*self.pixels.split(256), self.labels])

    def fingerprints(self) -> Tensor:
        """A 64-bit hash of each image."""
        hashes = (hashlib.sha256(image.data).digest()[:8] for image in self.pixels.contiguous().numpy())
        return torch.from_numpy(np.frombuffer(b"".join(hashes), "<i8").astype(np.int64))


def sampled_rows(total: int, count: int, seed: int) -> Tensor:
    return torch.randperm(total, generator=stream(seed))[:count].sort().values


def as_floats(pixels: Tensor) -> Tensor:
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels


def _tensor(values: Any, name: str) -> Tensor:
    if isinstance(values, list | tuple) and values and all(isinstance(value, Image.Image) for value in values):
        values = list(map(as_array, values))
    try:
        if isinstance(values, Tensor):
            return values.detach().cpu()
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
            return torch.stack(list(values)).detach().cpu()
        return torch.from_numpy(np.array(values, order="C"))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The {name} must be numbers in an array of one shape: {error}") from None


def _layout(pixels: Tensor) -> Layout:
    if pixels.ndim == 3:
        return "NHW"
    if pixels.ndim != 4:
        raise InputError(f"Images must have the shape (count, channels, height, width), not {tuple(pixels.shape)}.")
    _, first, middle, last = pixels.shape
    if first <= 4 or middle <= 4:
        return "NCHW"
    if last in (1, 3):
        return "NHWC"
    if last <= 4 or first == middle > last:
        raise InputError(
            f"Images of {first} x {middle} x {last} seem to have their {last} channels last. If one is alpha, drop it, "
            "as in images[..., :3]. Otherwise give them as (count, channels, height, width)."
        )
    return "NCHW"


def check_pixels(values: Any) -> Tensor:
    """As (count, channels, height, width), in uint8, float32 or float64."""
    pixels = _tensor(values, "images")
    if pixels.numel() == 0:
        raise InputError("There are no images.")
    layout = _layout(pixels)
    if layout == "NHW":
        pixels = pixels[:, None]
    limits.check_size(len(pixels), tuple(pixels.shape[1:]))
    if layout == "NHWC":
        pixels = pixels.permute(0, 3, 1, 2)
    if pixels.dtype == torch.uint8:
        return pixels.contiguous()
    if not pixels.is_floating_point():
        raise InputError(f"Pixels must be uint8, or floats in [0, 1], not {pixels.dtype}.")
    pixels = pixels.to(torch.promote_types(pixels.dtype, torch.float32)).contiguous()
    low, high = map(float, pixels.aminmax())
    if not np.isfinite([low, high]).all():
        raise InputError("Some pixels are NaN or infinite.")
    if low < -limits.RANGE_SLACK or high > 1 + limits.RANGE_SLACK:
        raise InputError(
            f"Pixels must lie in [0, 1], but these range from {low:.4g} to {high:.4g}. If they are normalised, pass "
            "the raw images and give the normalisation as the mean and std options. If they run to 255, divide by 255."
        )
    return pixels.clamp(0, 1) if low < 0 or high > 1 else pixels


def check_labels(values: Any, count: int) -> Tensor:
    """Class numbers, from a list, a column or one-hot rows."""
    labels: Tensor = torch.atleast_1d(_tensor(values, "labels"))
    if len(labels) != count:
        raise InputError(f"The lengths differ: {count} images, but {len(labels)} labels.")
    if labels.ndim == 2 and labels.shape[1] > 1:
        if not (((labels == 0) | (labels == 1)).all() and (labels.sum(1) == 1).all()):
            raise InputError("Labels with several columns must be one-hot: a single 1 in each row.")
        labels = labels.byte().argmax(1)
    if labels.numel() != count or (labels.long() != labels).any():
        raise InputError("Labels must be whole class numbers, one for each image.")
    labels = labels.flatten().long()
    if labels.min() < 0:
        raise InputError(f"Label {int(labels.min())} is out of range: labels start at 0.")
    if labels.max() >= limits.MOST_CLASSES:
        raise InputError(f"Label {int(labels.max())} is out of range: the limit is {limits.MOST_CLASSES:,} classes.")
    return labels


def from_arrays(pixels: Any, labels: Any, class_names: tuple[str, ...] = ()) -> ImageSet:
    given = _tensor(pixels, "images")
    return _labelled(check_pixels(given), labels, class_names, _layout(given))


def from_files(files: Sequence[File], names: Sequence[str] | None, reading: Reading) -> ImageSet:
    """`names` has each file's class, if they have any."""
    shape = reading.shape or usual_shape(files)
    limits.check_size(len(files), shape)
    classes = in_order(names or ())
    places = {name: place for place, name in enumerate(classes)}
    images = ImageSet(
        torch.zeros(shape, dtype=torch.uint8).expand(len(files), *shape),
        torch.tensor([places[name] for name in names] if names else [0] * len(files)),
        classes,
        from_folders=bool(names),
        labelled=bool(names),
        framing=reading.framing,
        unread=files,
    )
    return images if reading.later else images.decoded()


def from_chunks(chunks: Iterable[Any], labels: Any, class_names: tuple[str, ...] = ()) -> ImageSet:
    """`labels` is read once the chunks have run out."""
    spool, first = Spool(), None
    for chunk in chunks:
        given = _tensor(chunk, "images")
        pixels = check_pixels(given)
        kind = f"{tuple(pixels.shape[1:])} {pixels.dtype}"
        if (first := first or kind) != kind:
            raise InputError(f"The images must share one size and type, but these include {first} and {kind}.")
        spool.append(pixels)
    if first is None:
        raise InputError("There are no images.")
    return _labelled(spool.finish(), labels, class_names, _layout(given))


def _labelled(checked: Tensor, labels: Any, class_names: tuple[str, ...], given_as: Layout) -> ImageSet:
    images = ImageSet(checked, check_labels(labels, len(checked)), class_names, given_as=given_as)
    if class_names and (highest := int(images.labels.max())) >= len(class_names):
        raise InputError(f"Label {highest} is out of range: there are {len(class_names)} class names.")
    return images
