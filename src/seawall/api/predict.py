"""Class names for image files."""

import os
from collections.abc import Iterable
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
from seawall.runtime.storage import PathLike


@dataclass(frozen=True)
class Prediction:
    """The model's answer for one file.

    Attributes:
        file: Its path.
        label: The class's number, or -1 where the scores had a NaN.
        name: The class's name, or its number where the model knows no names.
        confidence: The softmax of the scores. It is not calibrated.
    """

    file: str
    label: int
    name: str
    confidence: float


def predict(
    model: Model,
    files: PathLike | Iterable[PathLike],
    *,
    output: Key = None,
    scores: str | None = None,
    progress: bool = True,
) -> list[Prediction]:
    """Classify image files, which are read as `audit` reads them for this model.

    Args:
        model: Maps (batch, channels, height, width) pixels in [0, 1] to class scores, such as one from `load`.
        files: An image file or a folder of them, or a list of those.
        output: The position or name of the scores, where the model returns several tensors.
        scores: "logits" or "probabilities". It is needed only for a single output that could be either.
        progress: Show the progress on standard error.
    """
    paths = [Path(path).expanduser() for path in ([files] if isinstance(files, str | os.PathLike) else files)]
    found, answers = [file for path in paths for file in files_below(path)], []
    if not found:
        raise InputError(f"There are no images in {', '.join(map(str, paths))}.")
    known = about(model)
    shape = known.shape or usual_shape(found)
    first = read_images(found[:1], shape, known.framing)
    sample = ImageSet(first, torch.zeros(len(first), dtype=torch.long))
    with (
        adapted(model, sample, CallOptions(output=output, scores=scores), seed=0) as adapter,
        progress_bar("Predicting", progress) as update,
    ):
        names = dict(enumerate(known.class_names)) | {NO_CLASS: ""}
        for start in range(0, len(found), adapter.rows_per_run):
            update(start / len(found), f"{start:,} images")
            some = found[start : start + adapter.rows_per_run]
            deployed = adapter.deployed(as_floats(read_images(some, shape, known.framing).to(adapter.device)))
            confidences = adapter.format.logits(deployed).softmax(1).amax(1).nan_to_num(0).tolist()
            for file, label, confidence in zip(some, predictions(deployed).tolist(), confidences, strict=True):
                answers.append(Prediction(str(file), label, names.get(label, str(label)), round(confidence, 4)))
    return answers
