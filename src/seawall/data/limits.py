"""The largest inputs that seawall takes. They are checked before the work begins."""

import math

from seawall.runtime.errors import InputError

MOST_CLASSES = 100_000
MOST_VALUES_IN_IMAGE = 3 * 4096 * 4096
MOST_VALUES_IN_SET = 10**12
MOST_PIXELS_IN_FILE = 150_000_000
# Float pipelines overshoot [0, 1] by a few rounding errors.
RANGE_SLACK = 1e-5


def check_size(count: int, shape: tuple[int, ...]) -> None:
    size = " x ".join(map(str, shape))
    if math.prod(shape) > MOST_VALUES_IN_IMAGE:
        raise InputError(f"Images of {size} are past the limit of {MOST_VALUES_IN_IMAGE:,} values (3 x 4096 x 4096).")
    if count * math.prod(shape) > MOST_VALUES_IN_SET:
        raise InputError(f"{count:,} images of {size} are past the limit of {MOST_VALUES_IN_SET:,} values in a set.")


def check_classes(count: int) -> None:
    if count > MOST_CLASSES:
        raise InputError(f"{count:,} classes are too many: the limit is {MOST_CLASSES:,} classes.")
