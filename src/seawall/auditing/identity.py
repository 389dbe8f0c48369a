"""How an audit knows its images again, without holding them."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from seawall.auditing.record import AuditRecord
from seawall.data.decoding import Shape
from seawall.data.images import ImageSet, as_floats
from seawall.data.sources import Data, load_test
from seawall.runtime.errors import InputError
from seawall.runtime.spool import joined, rows_per_chunk

DTYPES = {str(dtype): dtype for dtype in (torch.uint8, torch.float32, torch.float64)}
# Each 8-bit level is a whole number of these steps, so an image and its float copy get one fingerprint.
STEPS = 255 * 257


class OtherImages(InputError):
    """The data could be read, but it is not what was audited."""


@dataclass(frozen=True, eq=False)
class ImageIdentity:
    """What an audit keeps of its images.

    Attributes:
        shape: Their (channels, height, width).
        dtype: The type of their pixels.
        fingerprints: A 64-bit hash of each image.
    """

    shape: Shape
    dtype: torch.dtype
    fingerprints: Tensor

    @classmethod
    def of(cls, pixels: Tensor) -> Self:
        """The identity of some images.

        Args:
            pixels: A batch of them.
        """
        channels, height, width = pixels.shape[1:]
        levels = ((as_floats(chunk).float() * STEPS).round().to(torch.uint16) for chunk in _chunks(pixels))
        hashes = joined(ImageSet(chunk, torch.zeros(len(chunk))).fingerprints() for chunk in levels)
        return cls((channels, height, width), pixels.dtype, hashes)

    def same_images(self, other: ImageIdentity) -> bool:
        """Whether both stand for the same images in the same order.

        Args:
            other: Another audit's identity.
        """
        return self.shape == other.shape and torch.equal(self.fingerprints, other.fingerprints)


def find_images(data: Data, identity: ImageIdentity, labels: Tensor, record: AuditRecord) -> Tensor:
    """Pick the audited images out of the data by their fingerprints, which needs neither the seed nor a run's split."""
    images = load_test(data, identity.shape, framing=record.sample.framing)
    found = ImageIdentity.of(images.pixels)
    if found.shape != identity.shape:
        raise OtherImages(f"The audited images have the shape {identity.shape}, but the data's have {found.shape}.")
    places = {fingerprint: place for place, fingerprint in enumerate(found.fingerprints.tolist())}
    rows = torch.tensor([places.get(fingerprint, -1) for fingerprint in identity.fingerprints.tolist()])
    if missing := int((rows < 0).sum()):
        raise OtherImages(
            f"The data is not what was audited: it lacks {missing:,} of the {len(rows):,} audited images, or their "
            "pixels have changed. Give the original data."
        )
    # Copies of one image under different labels cannot be told apart.
    disputed = found.fingerprints[images.labels != images.labels[[places[one] for one in found.fingerprints.tolist()]]]
    plain = ~torch.isin(identity.fingerprints, disputed)
    if record.sample.labelled and not _same_classes(images, images.labels[rows[plain]], labels[plain]):
        raise OtherImages("The data has the audited images, but its labels are not those that were audited.")
    pixels = joined(_as_dtype(chunk, identity.dtype) for chunk in _chunks(images.subset(rows).pixels))
    require_digest(pixels, labels, record.provenance.data)
    return pixels


def require_digest(pixels: Tensor, labels: Tensor, digest: str) -> None:
    if ImageSet(pixels, labels).digest() != digest:
        raise OtherImages("The images and labels are not those that were audited: their SHA-256 differs.")


def is_renumbering(first: Tensor, second: Tensor) -> bool:
    """Whether two lists of labels differ only in which number each class has."""
    pairs = set(zip(first.tolist(), second.tolist(), strict=True))
    return len(pairs) == len(first.unique()) == len(second.unique())


def _same_classes(images: ImageSet, given: Tensor, audited: Tensor) -> bool:
    """The audit numbers named classes as its model does, and takes classes of one name as one."""
    if not images.class_names:
        return torch.equal(given, audited)
    numbers = {name: number for number, name in enumerate(images.class_names)}
    by_name = torch.tensor([numbers[name] for name in images.class_names])[given]
    return is_renumbering(given, audited) or is_renumbering(by_name, audited)


def _as_dtype(pixels: Tensor, dtype: torch.dtype) -> Tensor:
    if pixels.dtype == dtype:
        return pixels
    return (pixels * 255).round().byte() if dtype == torch.uint8 else as_floats(pixels).to(dtype)


def _chunks(pixels: Tensor) -> tuple[Tensor, ...]:
    return torch.split(pixels, rows_per_chunk(4 * pixels[0].numel()))
