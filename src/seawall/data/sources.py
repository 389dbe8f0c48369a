"""One way in for every kind of data, and the rules for training, validation and test splits."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from seawall.data import arrays, folders, listing, parquet
from seawall.data.classes import with_classes
from seawall.data.decoding import Reading, Shape
from seawall.data.framing import Framing
from seawall.data.images import ImageSet, check_labels, from_arrays, from_chunks
from seawall.data.named import NAMED
from seawall.data.names import as_names
from seawall.data.seen import SeenImages
from seawall.runtime.errors import InputError, unknown
from seawall.runtime.seeds import seeded

# A name, a path, a pair of images and labels, a Dataset or a DataLoader.
Data = Any

VALIDATION_SHARE = 0.02
# A small set gives up to a tenth, so that its validation accuracy means something.
FEWEST_VALIDATION_IMAGES = 100
TEST_SHARE = 0.2


def load_training(data: Data, shape: Shape | None = None) -> tuple[ImageSet, ImageSet]:
    """The training images and the validation images. Test images are left out."""
    if not _is_stored(data):
        return _hold_out(_from_objects(data))
    splits = _stored_splits(data)
    if "train" not in splits and "all" not in splits:
        raise InputError(f"{data} has no training images.")
    training = splits["train" if "train" in splits else "all"](Reading(shape, later=True))
    if not training.labelled:
        raise InputError(
            f"The images in {data} have no labels. Give a folder for each class, or a CSV of files and labels."
        )
    training = training.decoded() if "train" in splits else training.decoded().split(TEST_SHARE)[0]
    if "validation" not in splits or "test" not in splits:
        # Where there is no test split, the audit takes the validation split, so training must not choose on it.
        return _hold_out(training)
    return training, with_classes(splits["validation"](Reading(training.shape)), training.names)


def load_test(
    data: Data,
    shape: Shape | None = None,
    seen: SeenImages | None = None,
    framing: Framing | None = None,
    later: bool = False,
) -> ImageSet:
    """The images to audit. Of a stored set without splits, those that a run has `seen` are left out.

    With `later`, image files may be left unread until the result's `decoded` is called.
    """
    reading = Reading(shape, framing, later)
    if not _is_stored(data):
        return _from_objects(data)
    splits = _stored_splits(data)
    if name := next((name for name in ("test", "validation") if name in splits), None):
        return replace(splits[name](reading), split_name=name)
    if "all" in splits:
        images = splits["all"](reading)
        if seen is None:
            return images
        images = images.decoded()
        unseen = seen.held_out(images, int((~images.held_rows(TEST_SHARE)).sum()), str(data))
        if unseen.all():
            return images
        if unseen.any():
            return replace(images.subset(unseen), split_name="held-out")
    raise InputError(f"{data} has training images alone. Audit on images that the model has not seen.")


def _hold_out(images: ImageSet) -> tuple[ImageSet, ImageSet]:
    images = replace(images, class_names=images.names)
    training, validation = images.split(max(VALIDATION_SHARE, min(0.1, FEWEST_VALIDATION_IMAGES / len(images))))
    if not len(validation) or len(training.labels.unique()) < 2:
        raise InputError("Training needs at least two classes, and enough images to hold some out for validation.")
    return training, validation


def _is_stored(data: Data) -> bool:
    return isinstance(data, str | os.PathLike)


def _named(name: str, _: Reading, *, train: bool) -> ImageSet:
    """How a public set happens to be stored says nothing of the user's model."""
    return replace(NAMED[name](train), given_as="NCHW")


def _array_split(path: Path, ending: str, _: Reading) -> ImageSet:
    return arrays.read(path, ending)


def _stored_splits(data: Data) -> dict[str, Callable[[Reading], ImageSet]]:
    """The reader of each split. Arrays keep their own shape."""
    if data in NAMED:
        return {"train": partial(_named, data, train=True), "test": partial(_named, data, train=False)}
    path = Path(data).expanduser()
    if path.is_file() and path.suffix.lower() in listing.SUFFIXES:
        return listing.splits(path)
    if path.is_file() and path.suffix.lower() not in parquet.SUFFIXES:
        return {split: partial(_array_split, path, ending) for split, ending in arrays.splits(path).items()}
    if path.is_dir():
        folders.check_class_count(path)
        if table := listing.listing_in(path):
            return listing.splits(table)
    if path.exists():
        tables = folders.files_below(path, parquet.SUFFIXES)
        # Beside folders of images, a Parquet file is only a list of them.
        if tables and len({file.parent for file in folders.files_below(path)}) < 2:
            return {split: partial(parquet.read, some) for split, some in parquet.splits(path, tables).items()}
        return {split: partial(folders.read, place) for split, place in folders.splits(path).items()}
    raise InputError(f"{unknown('data set', data, NAMED)} There is no such file or folder either.")


def _from_objects(data: Data) -> ImageSet:
    if isinstance(data, ImageSet):
        return data
    if isinstance(data, DataLoader):
        return _from_batches(data, data.dataset)
    if isinstance(data, Dataset):
        items: Any = data
        singles = items if isinstance(data, IterableDataset) else (items[index] for index in range(len(items)))
        return _from_batches(map(_as_batch, singles), data)
    if isinstance(data, tuple | list) and len(data) == 2:
        return from_arrays(*data)
    raise InputError(
        f"Data must be a pair (images, labels), a Dataset, a DataLoader, a path or a name, not {type(data).__name__}."
    )


def _pair(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):  # as Hugging Face's sets give them
        item = [item[key] for keys in (parquet.IMAGE_COLUMNS, parquet.LABEL_COLUMNS) for key in keys if key in item]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise InputError(f"Each item of the data must be a pair (image, label), not {type(item).__name__}.")
    return item[0], item[1]


def _as_batch(item: Any) -> tuple[Any, Any]:
    image, label = _pair(item)
    return [image], [label]


def _from_batches(batches: Iterable[Any], dataset: object) -> ImageSet:
    labels: list[int] = []

    def chunks() -> Iterator[Any]:
        for pixels, classes in map(_pair, batches):
            labels.extend(check_labels(classes, len(pixels)).tolist())
            yield pixels

    with seeded(0):
        images = from_chunks(chunks(), labels, as_names(getattr(dataset, "classes", ())))
    # torchvision's folder sets number whichever classes they find.
    return replace(images, from_folders=hasattr(dataset, "find_classes"))
