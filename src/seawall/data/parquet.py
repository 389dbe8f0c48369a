"""Images in Parquet files, as Hugging Face stores them: a column of image files, and a column of labels."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from seawall.data import limits
from seawall.data.decoding import Packed, Reading, read_images, usual_shape
from seawall.data.images import ImageSet, check_labels, from_arrays
from seawall.data.names import as_name, as_names, in_order, plain
from seawall.data.split_names import settle_evaluation, splits_named
from seawall.runtime.errors import InputError, import_extra
from seawall.runtime.spool import joined

SUFFIXES = {".parquet"}
IMAGE_COLUMNS, LABEL_COLUMNS = ("image", "img"), ("label", "labels", "fine_label")
ROWS_AT_ONCE = 256
NO_LABEL = -1


def splits(root: Path, files: list[Path]) -> dict[str, list[Path]]:
    """By the words in each path below `root`, as in data/train-00000-of-00002.parquet."""
    found = defaultdict(list)
    for file in files:
        named = splits_named(str(file.relative_to(root)))
        found[named[-1] if named else "all"].append(file)
    for split, some in found.items():
        if len(folders := sorted({str(file.parent) for file in some})) > 1:
            raise InputError(f"Several folders hold {split} images: {', '.join(folders)}. Name the one that you mean.")
    if len(found) > 1 and "test" in found and set(_labels(found["test"][0])) == {NO_LABEL}:
        del found["test"]  # a contest keeps those labels to itself
    return settle_evaluation(found)


def _labels(path: Path) -> list[Any]:
    column = _layout(path)[1]
    with _opened(path) as file:
        return list(file.read([column])[column].to_pylist())


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    arrow = import_extra("pyarrow")
    try:
        with import_extra("pyarrow.parquet").ParquetFile(path, buffer_size=2**20) as file:
            yield file
    except (arrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a whole Parquet file: {error}") from None


def _column(path: Path, kind: str, names: list[str], usual: tuple[str, ...], declared: list[str]) -> str:
    candidates = [name for name in usual if name in names][:1] or [name for name in declared if name in names]
    if len(candidates) != 1:
        raise InputError(f"{path} needs one {kind} column, named {' or '.join(usual)}. It has {names}.")
    return candidates[0]


def _layout(path: Path) -> tuple[str, str, tuple[str, ...]]:
    """The image column, the label column, and the class names where the file has them."""
    with _opened(path) as file:
        schema = file.schema_arrow
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    kinds = {name: feature.get("_type") for name, feature in features.items() if isinstance(feature, dict)}
    image, label = (
        _column(path, kind, schema.names, usual, [name for name in kinds if kinds[name] == declared])
        for kind, usual, declared in (("image", IMAGE_COLUMNS, "Image"), ("label", LABEL_COLUMNS, "ClassLabel"))
    )
    return image, label, as_names(features[label]["names"]) if kinds.get(label) == "ClassLabel" else ()


def _packed(path: Path, column: str) -> Iterator[list[Packed]]:
    with _opened(path) as file:
        for number, batch in enumerate(file.iter_batches(ROWS_AT_ONCE, columns=[column])):
            images = []
            for row, cell in enumerate(batch[column].to_pylist(), start=number * ROWS_AT_ONCE):
                content = cell.get("bytes") if isinstance(cell, dict) else cell
                if not isinstance(content, bytes):
                    raise InputError(f"Row {row} of {path} does not hold the bytes of an image file.")
                images.append(Packed(f"in row {row} of {path}", content))
            yield images


def read(files: list[Path], reading: Reading) -> ImageSet:
    labels, (image, label, names) = [], _layout(files[0])
    for path in files:
        if _layout(path) != (image, label, names):
            raise InputError(f"{path} and {files[0]} differ in their columns or their classes.")
        labels += _labels(path)
    if unlabelled := set(labels) == {NO_LABEL}:
        labels, names = [0] * len(labels), ()
    if not labels or None in labels or NO_LABEL in labels:
        raise InputError(f"{files[0]} has no images, or only some of its images have a label.")
    if in_words := isinstance(labels[0], str | bytes):
        words = [plain(as_name(word)) for word in labels]
        names = in_order(words)
        places = {name: place for place, name in enumerate(names)}
        labels = [places[word] for word in words]
    numbers = check_labels(labels, len(labels))
    batches = chain.from_iterable(_packed(path, image) for path in files)
    first = next(batches)
    shape = reading.shape or usual_shape(first)
    limits.check_size(len(labels), shape)
    pixels = joined(read_images(batch, shape, reading.framing) for batch in chain([first], batches))
    return replace(
        from_arrays(pixels, numbers, names), from_folders=in_words, labelled=not unlabelled, framing=reading.framing
    )
