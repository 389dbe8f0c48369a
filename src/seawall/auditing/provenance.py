"""What an audit was run on, so that it can be resumed, compared and checked."""

import math
import platform
from dataclasses import dataclass
from typing import Any

import torch

from seawall.data.images import ImageSet
from seawall.models.about import about
from seawall.models.adapter import ModelAdapter
from seawall.runtime.storage import digest
from seawall.runtime.version import __version__


@dataclass(frozen=True)
class Provenance:
    model: str  # as its user named it, or its type
    opened_with: dict[str, Any]
    parameters: int
    weights: str  # SHA-256 of the parameters and buffers
    data: str  # SHA-256 of the pixels and labels
    # Equal weights are not enough to know a model: its code may have changed.
    first_scores: list[float]
    settings: dict[str, Any]
    versions: dict[str, str]

    def differences(self, other: "Provenance") -> list[str]:
        """What would make two audits differ, in a user's words."""
        scale = max(map(abs, self.first_scores))
        pairs = zip(self.first_scores, other.first_scores, strict=False)
        same = {
            "weights": self.weights == other.weights,
            "data": self.data == other.data,
            **{key: value == other.settings.get(key) for key, value in self.settings.items()},
        }
        alike = all(math.isclose(ours, theirs, abs_tol=1e-3 * scale) for ours, theirs in pairs)
        return [key for key, equal in same.items() if not equal] or ([] if alike else ["the model's scores"])


def weights_digest(adapter: ModelAdapter) -> str:
    return digest(adapter.guard.tensors())


def take_provenance(adapter: ModelAdapter, images: ImageSet, settings: dict[str, Any]) -> Provenance:
    return Provenance(
        model=about(adapter.model).source or getattr(adapter.model, "__name__", type(adapter.model).__name__),
        opened_with=about(adapter.model).opened_with,
        parameters=sum(tensor.numel() for tensor in adapter.guard.tensors() if isinstance(tensor, torch.nn.Parameter)),
        weights=weights_digest(adapter),
        data=images.digest(),
        first_scores=adapter.first_scores[:4, :4].nan_to_num(0, 0, 0).flatten().tolist(),
        settings=settings,
        versions={"seawall": __version__, "torch": str(torch.__version__), "python": platform.python_version()},
    )
