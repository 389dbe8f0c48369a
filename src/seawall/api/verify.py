"""`seawall.verify`: check an audit against its model and its data."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from seawall.auditing.identity import OtherImages, find_images, require_digest
from seawall.auditing.locations import resolve
from seawall.auditing.models import Models
from seawall.auditing.result import AuditResult
from seawall.auditing.stored_v1 import Version1Result
from seawall.auditing.verification import Verification, check_audit, mismatch
from seawall.data.images import ImageSet
from seawall.data.sources import Data
from seawall.models.adapter import CallOptions, Model, ModelAdapter, adapted
from seawall.models.behaviour import probe_behaviour
from seawall.models.call import LAYOUTS
from seawall.models.foreign import runs_code
from seawall.models.libraries import is_library
from seawall.models.score_format import AmbiguousScores
from seawall.runtime.errors import InputError, look_up, require_seconds
from seawall.runtime.progress import progress_bar


def verify(
    result: AuditResult, model: Model, data: Data | None = None, *, prove: float = 120.0, progress: bool = True
) -> Verification:
    """Check that an audit agrees with its own evidence, its data and its model, and withstands a short fresh attack.

    A confirmed figure is still an upper bound: its breaks are real, but a stronger attack may find more. Each
    proved image is proved again.

    Args:
        result: What `load_audit` or `audit` returned.
        model: The audited model. It is called with the audit's settings, and is left as it was found.
        data: The audited data, in any form that `audit` takes. By default, the result finds its own, by the
            data's name or its path. A stored audit of tensors, a Dataset or a DataLoader needs it.
        prove: The most seconds for each proof that needed a search. One that takes longer is listed in `not_checked`.
        progress: Show the progress on standard error.
    """
    if not isinstance(result, AuditResult):
        raise InputError(f"verify takes a result, not {type(result).__name__}. Open a folder with load_audit first.")
    require_seconds(prove=prove)
    try:
        with torch.inference_mode(False):
            result = _with_images(result, data)
    except OtherImages as error:
        return mismatch(result, str(error))
    with ExitStack() as stack:
        adapter = _as_audited(stack, model, result)
        if adapter.classes != len(result.class_names):
            counts = f"it has {adapter.classes} classes, and not {len(result.class_names)}"
            return mismatch(result, f"The model's weights are not those that were audited: {counts}.")
        first = ImageSet(result.original, result.labels).batch(slice(3))[0]
        models = Models(adapter, probe_behaviour(adapter, first.to(adapter.device)))
        return check_audit(models, result, prove, stack.enter_context(progress_bar("Verifying", progress)))


def recorded_model(result: AuditResult) -> str:
    """The audited model's name, where opening it cannot run code. A result may come from anyone."""
    name = result.provenance.model
    source = _found(result, result.provenance.locations.model) or name
    if runs_code(name) or runs_code(source):
        raise InputError(f"The audited model, {name}, can run code. If you trust it, name it again with --model.")
    if not (is_library(source) or (place := Path(source).expanduser()).is_dir() or place.is_file()):
        raise InputError(f"The audited model, {name}, is not here. Name it with --model.")
    return source


def recorded_weights(result: AuditResult) -> str | None:
    name: str | None = result.provenance.opened_with.get("weights")
    source = _found(result, result.provenance.locations.weights) or name
    if source and not Path(source).expanduser().is_file():
        raise InputError(f"The audited weights file, {name}, is not here. Name it with --weights.")
    return source


def _found(result: AuditResult, location: str | None) -> str | None:
    if location and result.folder and (path := resolve(location, result.folder)).exists():
        return str(path)
    return None


def _with_images(result: AuditResult, data: Data | None) -> AuditResult:
    if data is None:
        require_digest(result.original, result.labels, result.provenance.data)
        return result
    pixels = find_images(data, result.identity, result.labels, result)
    return replace(result, read_images=lambda: pixels)


def _as_audited(stack: ExitStack, model: Model, result: AuditResult) -> ModelAdapter:
    settings = result.provenance.settings
    look_up("layout", settings["layout"], LAYOUTS)
    images = ImageSet(result.original, result.labels, given_as=settings["layout"])
    options = CallOptions(
        mean=settings["mean"],
        std=settings["std"],
        output=settings["output"],
        scores=settings["scores"],
        batch_size=settings["batch size"],
    )
    try:
        return stack.enter_context(adapted(model, images, options, result.seed))
    except AmbiguousScores:
        if not isinstance(result, Version1Result):
            raise
    # That is how 0.1.0 read a single score within [0, 1].
    return stack.enter_context(adapted(model, images, replace(options, scores="probabilities"), result.seed))
