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


def _pixels(shape: Shape, file: File) -> np.ndarray:
    """Upright, on white, with 8 bits a channel. Another size is scaled to cover `shape`, and cropped in the centre."""
    channels, height, width = shape
    with _opened(file) as image:
        # A large JPEG decodes several times faster at a fraction of its size.
        image.draft(None, (2 * max(height, width),) * 2)
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height))
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def read_images(files: Sequence[File], shape: Shape) -> Tensor:
    """uint8 pixels."""
    limits.check_size(len(files), shape)
    size, first = rows_per_chunk(math.prod(shape)), files[0]
    large = (len(first.content) if isinstance(first, Packed) else first.stat().st_size) > THREADED_BYTES
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        read = partial(pool.map if large else map, partial(_pixels, shape))
        chunks = (np.array(list(read(files[start : start + size]))) for start in range(0, len(files), size))
        return joined(map(torch.from_numpy, chunks))


def _header(file: File) -> tuple[bool, tuple[int, int]]:
    with _opened(file) as image:
        sideways = image.getexif().get(ExifTags.Base.Orientation) in SIDEWAYS
        return image.mode.partition(";")[0] in GREY_MODES, (image.height, image.width) if sideways else image.size


def usual_shape(files: Sequence[File]) -> Shape:
    grey, sizes = zip(*map(_header, files[:: max(1, len(files) // SAMPLED_FILES)]), strict=True)
    (width, height), count = Counter(sizes).most_common(1)[0]
    if count < len(sizes) / 2:
        # No size is usual, so neither portraits nor landscapes are favoured.
        width = height = int(np.median([min(size) for size in sizes]))
    shrink = min(1, LONGEST_DEFAULT_SIDE / max(width, height))
    return 1 if all(grey) else 3, max(1, round(height * shrink)), max(1, round(width * shrink))
