"""Which of the data's images an audit takes, with which labels, and what it asks of them."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch

from seawall.auditing.question import Class, Question, Targets, ask
from seawall.auditing.record import Sample
from seawall.auditing.runner import class_names
from seawall.data.classes import class_numbering, with_classes
from seawall.data.images import ImageSet, sampled_rows
from seawall.data.sources import Data, load_test
from seawall.models.about import about
from seawall.models.adapter import Model, ModelAdapter
from seawall.models.scores import ERROR, NO_CLASS
from seawall.runtime import storage
from seawall.runtime.errors import InputError, require_whole
from seawall.runtime.spool import rows_per_chunk
from seawall.training import runs

FIRST = "first"


def images_for(model: Model, data: Data, split_of: storage.PathLike | None) -> ImageSet:
    """A model that seawall opened knows its image size and its class names; one that it trained, its images too."""
    known = about(model)
    shape, seen = known.shape, known.seen
    if split_of:
        shape, seen = runs.read_run(split_of).plan.inputs.shape, runs.read_seen(Path(split_of).expanduser())
    framing = None if split_of else known.framing
    images = load_test(data, shape, seen, framing, later=True)
    if known.plan and images.shape != known.shape:
        raise InputError(f"The model takes images of shape {known.shape}, but these have shape {images.shape}.")
    return with_classes(images, known.class_names, known.aliases) if known.class_names else images


def choose_images(
    adapter: ModelAdapter,
    images: ImageSet,
    data: Data,
    *,
    n: int | None,
    sample: int | str,
    targets: Targets | None,
    reject: Class | None,
    classes: Iterable[Class] | None,
) -> tuple[ImageSet, Question, Sample]:
    """The sample is drawn from the images that have a target."""
    known, images = about(adapter.model), adapter.match_labels(images)
    number = class_numbering(class_names(images, adapter.classes), known.aliases)
    available, rows = len(images), torch.arange(len(images))
    if not images.labelled:
        # Without targets, only the sample needs the model's labels.
        images = _some(images, _drawn(len(rows), n, sample) if targets is None else rows)
        rows = torch.arange(len(images))
        restricted = ask(rows[:0], number, targets=None, reject=reject, classes=classes)
        images = replace(images, labels=_own_labels(adapter, images, restricted))
    question = ask(images.labels, number, targets=targets, reject=reject, classes=classes)
    if not question.is_plain:
        chunks = rows.split(rows_per_chunk(adapter.classes))
        roles = (question.of_images(some).roles(images.labels[some], adapter.classes) for some in chunks)
        rows = rows[torch.cat([(part == ERROR).any(1) for part in roles if part is not None])]
        if not len(rows):
            raise InputError("No image has a wrong answer that counts. Check targets, reject and classes.")
    left_out, rows = len(images) - len(rows), rows[_drawn(len(rows), n, sample)]
    images = _some(images, rows)
    described = Sample(
        source=Path(data).expanduser().resolve().name if isinstance(data, str | os.PathLike) else "",
        split=images.split_name,
        available=available,
        left_out=left_out,
        trained_on=0 if known.seen is None else int(known.seen.among(images).sum()),
        labelled=images.labelled,
        framing=images.framing,
    )
    return images, question.of_images(rows), described


def require_sample(sample: int | str) -> None:
    if isinstance(sample, str) and sample != FIRST:
        raise InputError(f'sample is "{FIRST}", or the seed of a random sample, and not {sample!r}.')
    require_whole(sample=0 if isinstance(sample, str) else sample)


def _drawn(total: int, n: int | None, sample: int | str) -> torch.Tensor:
    count = min(total, n or total)
    return torch.arange(count) if sample == FIRST or count == total else sampled_rows(total, count, int(sample))


def _some(images: ImageSet, rows: torch.Tensor) -> ImageSet:
    return (images if len(rows) == len(images) else images.subset(rows)).decoded()


def _own_labels(adapter: ModelAdapter, images: ImageSet, question: Question) -> torch.Tensor:
    runs = torch.arange(len(images)).split(adapter.rows_per_run)
    labels = torch.cat([question.answers(adapter.deployed(images.batch(rows)[0].to(adapter.device))) for rows in runs])
    # Such an image then counts as misclassified.
    return torch.where(labels == NO_CLASS, (question.classes or [0])[0], labels).cpu()
