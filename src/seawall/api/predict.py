"""Class names for image files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from seawall.data.decoding import read_images, usual_shape
from seawall.data.folders import files_below
from seawall.data.images import ImageSet, as_floats
from seawall.models.about import about
from seawall.models.adapter import CallOptions, Model, adapted
from seawall.models.outputs import Key
from seawall.models.scores import NO_CLASS, predictions
from seawall.runtime.errors import InputError
from seawall.runtime.progress import progress_bar


@dataclass(frozen=True)
class Prediction:
    file: str
    label: int  # -1 where the scores had a NaN
    name: str
    confidence: float  # the softmax of the scores; it is not calibrated


def predict(model: Model, paths: Sequence[Path], output: Key = None, scores: str | None = None) -> Iterator[Prediction]:
    found = [file for path in paths for file in files_below(path)]
    if not found:
        raise InputError(f"There are no images in {', '.join(map(str, paths))}.")
    known = about(model)
    shape = known.shape or usual_shape(found)
    first = read_images(found[:1], shape)
    sample = ImageSet(first, torch.zeros(len(first), dtype=torch.long))
    with (
        adapted(model, sample, CallOptions(output=output, scores=scores), seed=0) as adapter,
        progress_bar("Predicting") as update,
    ):
        names = dict(enumerate(known.class_names)) | {NO_CLASS: ""}
        for start in range(0, len(found), adapter.rows_per_run):
            update(start / len(found), f"{start:,} images")
            some = found[start : start + adapter.rows_per_run]
            deployed = adapter.deployed(as_floats(read_images(some, shape).to(adapter.device)))
            confidences = adapter.format.logits(deployed).softmax(1).amax(1).nan_to_num(0).tolist()
            for file, label, confidence in zip(some, predictions(deployed).tolist(), confidences, strict=True):
                yield Prediction(str(file), label, names.get(label, str(label)), round(confidence, 4))
