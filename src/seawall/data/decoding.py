"""Image files to pixels, as a viewer shows them."""

import io
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from seawall.data import limits
from seawall.data.framing import Framing
from seawall.runtime.errors import InputError
from seawall.runtime.spool import joined, rows_per_chunk

Shape = tuple[int, int, int]

GREY_MODES = {"1", "L", "LA", "I", "F"}
SIDEWAYS = {5, 6, 7, 8}
LONGEST_DEFAULT_SIDE = 224
SAMPLED_FILES = 200
# Smaller files spend their time in Python, where threads only get in each other's way.
THREADED_BYTES = 10_000


class Packed(NamedTuple):
    """An image file that lies inside another file."""

    name: str
    content: bytes


File = Path | Packed


class Reading(NamedTuple):
    """How to turn image files into pixels."""

    shape: Shape | None = None  # by default, the files' usual one
    framing: Framing | None = None
    later: bool = False  # leave the files unread, until it is known which of them are needed


@contextmanager
def _opened(file: File) -> Iterator[Image.Image]:
    name, source = (file.name, io.BytesIO(file.content)) if isinstance(file, Packed) else (file, file)
    try:
        with Image.open(source) as image:
            if image.width * image.height > limits.MOST_PIXELS_IN_FILE:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise InputError(f"The image {name} is past the limit of {limits.MOST_PIXELS_IN_FILE:,} pixels.") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"Cannot read the image {name}: {error}") from None


def _as_shown(image: Image.Image) -> Image.Image:
    """On white, with 8 bits a channel. Raises ValueError where viewers would not agree on black and white."""
    if image.mode == "F":
        return _eight_bit(np.asarray(image), white=1)
    # Pillow gives 16-bit PGM files, and in older versions PNG files, the mode of 32-bit integers.
    if image.mode == "I" and image.format not in ("PPM", "PNG"):
        raise ValueError("signed or 32-bit integers do not say which value is white. Save it with 8 or 16 bits.")
    if image.mode.startswith("I"):
        return _eight_bit(np.asarray(image), white=2**16 - 1)
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _eight_bit(values: np.ndarray, white: int) -> Image.Image:
    shares = values / white
    if not (shares.min() >= -limits.RANGE_SLACK and shares.max() <= 1 + limits.RANGE_SLACK):
        raise ValueError(f"its values must lie in [0, {white}], but run from {values.min():g} to {values.max():g}.")
    return Image.fromarray((255 * shares).round().astype(np.uint8))


def _is_grey(image: Image.Image) -> bool:
    return image.mode.partition(";")[0] in GREY_MODES


def as_array(image: Image.Image) -> np.ndarray:
    """An image that the user has opened, as (channels, height, width). Floats keep their precision."""
    try:
        shown = image if image.mode == "F" else _as_shown(image).convert("L" if _is_grey(image) else "RGB")
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the image {getattr(image, 'filename', 'in the data')}: {error}") from None
    return np.atleast_3d(np.asarray(shown)).transpose(2, 0, 1)


def _pixels(shape: Shape, framing: Framing | None, file: File) -> np.ndarray:
    """Upright, on white, with 8 bits a channel. Another size is scaled to cover `shape`, and cropped in the centre."""
    channels, height, width = shape
    with _opened(file) as image:
        if not framing:
            # A large JPEG decodes several times faster at a fraction of its size.
            image.draft(None, (2 * max(height, width),) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        image = _as_shown(image).convert("L" if channels == 1 else "RGB")
    if framing:
        return framing.pixels(image)
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height))
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def _bytes_in(file: File) -> int:
    with _opened(file):  # which names a file that is missing
        return len(file.content) if isinstance(file, Packed) else file.stat().st_size


def read_images(files: Sequence[File], shape: Shape, framing: Framing | None = None) -> Tensor:
    """uint8 pixels. A `framing` takes the place of our own resize and crop."""
    limits.check_size(len(files), shape)
    size, large = rows_per_chunk(math.prod(shape)), _bytes_in(files[0]) > THREADED_BYTES
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        read = partial(pool.map if large else map, partial(_pixels, shape, framing))
        chunks = (np.array(list(read(files[start : start + size]))) for start in range(0, len(files), size))
        return joined(map(torch.from_numpy, chunks))


def _header(file: File) -> tuple[bool, tuple[int, int]]:
    with _opened(file) as image:
        sideways = image.getexif().get(ExifTags.Base.Orientation) in SIDEWAYS
        return _is_grey(image), (image.height, image.width) if sideways else image.size


def usual_shape(files: Sequence[File]) -> Shape:
    grey, sizes = zip(*map(_header, files[:: max(1, len(files) // SAMPLED_FILES)]), strict=True)
    (width, height), count = Counter(sizes).most_common(1)[0]
    if count < len(sizes) / 2:
        # No size is usual, so neither portraits nor landscapes are favoured.
        width = height = int(np.median([min(size) for size in sizes]))
    shrink = min(1, LONGEST_DEFAULT_SIDE / max(width, height))
    return 1 if all(grey) else 3, max(1, round(height * shrink)), max(1, round(width * shrink))
