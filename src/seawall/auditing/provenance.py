"""What an audit was run on, so that it can be resumed, compared and checked."""

import platform
from dataclasses import dataclass
from typing import Any

import torch

from seawall.auditing.fingerprint import audit_version, fingerprint
from seawall.auditing.locations import Locations, shortened
from seawall.auditing.models import Models
from seawall.data.images import ImageSet
from seawall.models.about import about
from seawall.models.adapter import ModelAdapter
from seawall.runtime.code_digest import code_digest
from seawall.runtime.storage import digest
from seawall.runtime.version import __version__


@dataclass(frozen=True)
class Provenance:
    """What was audited.

    Attributes:
        model: The model as its user named it, or its type. Of an absolute path, only the last part is kept.
        opened_with: The weights file, mean and std that it was opened with.
        locations: The paths from the audit's folder to the model, the weights file and the data.
        parameters: How many parameters it has.
        weights: The SHA-256 of its parameters and buffers.
        data: The SHA-256 of the pixels and labels.
        code: A hash of what the model, its guides and the surrogates run in one call.
        first_scores: Some of their scores on fixed probe images.
        settings: The audit's options.
        versions: Those of seawall, torch and Python, a hash of the audit's own code, and the device.
    """

    model: str
    opened_with: dict[str, Any]
    locations: Locations
    parameters: int
    weights: str
    data: str
    code: str
    first_scores: list[float]
    settings: dict[str, Any]
    versions: dict[str, str]

    def differences(self, other: Provenance, tolerance: float) -> list[str]:
        """What would make two audits differ, in a user's words.

        Args:
            other: The other audit's provenance.
            tolerance: How far rounding may move a score.
        """
        if self.versions.get("audit") != other.versions.get("audit"):
            return ["the version of seawall's audit"]
        same = {
            "weights": self.weights == other.weights,
            "data": self.data == other.data,
            **{key: value == other.settings.get(key) for key, value in self.settings.items()},
        }
        pairs = zip(self.first_scores, other.first_scores, strict=False)
        behaves_alike = {
            "the code of the model or of a guide": self.code == other.code,
            "the scores of the model or of a guide": all(abs(a - b) <= tolerance + 1e-4 * abs(a) for a, b in pairs),
        }
        return [key for key, equal in same.items() if not equal] or [
            key for key, equal in behaves_alike.items() if not equal
        ]


def weights_digest(adapter: ModelAdapter) -> str:
    return digest(adapter.guard.tensors())


def take_provenance(models: Models, images: ImageSet, settings: dict[str, Any], locations: Locations) -> Provenance:
    adapter, known = models.adapter, about(models.adapter.model)
    code, scores = fingerprint([adapter, *models.surrogates])
    scores += adapter.probe_scores[:4, :4].nan_to_num(0, 0, 0).flatten().tolist()
    if not models.behaviour.follows_seed:
        # Its scores are never the same twice, so only what it refers to can tell it from another.
        code, scores = code_digest(code, *(one.model for one in (adapter, *models.surrogates))), []
    return Provenance(
        model=shortened(known.source) or getattr(adapter.model, "__name__", type(adapter.model).__name__),
        opened_with={
            key: shortened(value) if isinstance(value, str) else value for key, value in known.opened_with.items()
        },
        locations=locations,
        parameters=sum(tensor.numel() for tensor in adapter.guard.tensors() if isinstance(tensor, torch.nn.Parameter)),
        weights=weights_digest(adapter),
        data=images.digest(),
        code=code,
        first_scores=scores,
        settings=settings,
        versions={
            "seawall": __version__,
            "audit": audit_version(),
            "torch": str(torch.__version__),
            "python": platform.python_version(),
            "device": str(adapter.call.device),
        },
    )
