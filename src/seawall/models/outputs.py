"""From whatever a model returns to (batch, classes) scores."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seawall.runtime.errors import InputError, unknown

Key = str | int | None


class AmbiguousOutputError(InputError):
    """Several of a model's outputs could be its scores."""


def _parts(output: Any) -> dict[str | int, Any]:
    if isinstance(output, Mapping):
        return dict(output)
    if isinstance(output, tuple | list):
        return dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    return {"logits": output.logits} if hasattr(output, "logits") else dict(getattr(output, "__dict__", {}))


def _as_scores(value: Any, rows: int) -> Tensor | None:
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value)
    if not isinstance(value, Tensor):
        return None
    if rows == 1 and value.ndim < 2:  # the model squeezed its batch away
        value = value.reshape(1, -1)
    if value.ndim == 0 or value.shape[0] != rows or any(size != 1 for size in value.shape[2:]):
        return None
    scores: Tensor = value.reshape(rows, -1)
    # Whole numbers are scores if they are votes, but a single one is a predicted class.
    return scores if scores.is_floating_point() or scores.shape[1] > 1 else None


def pick_scores(output: Any, rows: int, key: Key = None) -> Tensor:
    parts = {0: output} if isinstance(output, Tensor | np.ndarray) else _parts(output)
    if key is not None:
        by_name = {str(i): part for i, part in enumerate(parts.values())} | {str(k): v for k, v in parts.items()}
        if str(key) not in by_name:
            raise unknown("output", key, map(str, parts))
        parts = {key: by_name[str(key)]}
    plausible = {name: scores for name, part in parts.items() if (scores := _as_scores(part, rows)) is not None}
    if "logits" in plausible:
        return plausible["logits"]
    plausible = {n: s for n, s in plausible.items() if s.shape[1] > 1 and s.is_floating_point()} or plausible
    if len(plausible) == 1:
        return next(iter(plausible.values()))
    if plausible:
        choices = " or ".join(f"output={name!r} {tuple(scores.shape)}" for name, scores in plausible.items())
        raise AmbiguousOutputError(
            f"The model returns several tensors that could be class scores. Which is it? Pass {choices}."
        )
    got = ", ".join(f"{type(part).__name__} {tuple(getattr(part, 'shape', ()))}" for part in parts.values())
    raise InputError(
        f"The model must return scores of shape (batch, classes), but for {rows} images it gave "
        f"{got or type(output).__name__}."
    )
