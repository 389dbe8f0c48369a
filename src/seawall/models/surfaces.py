"""A surface gives the scores whose gradients an attack follows, beside the deployed model's own."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch import Tensor

Classifier = Callable[[Tensor], Tensor]


class Scores(NamedTuple):
    """Two sets of (batch, classes) scores from one pass."""

    guide: Tensor
    deployed: Tensor


# Takes pixels and their true labels.
Surface = Callable[[Tensor, Tensor], Scores]

# The name under which a defence offers its scores without their saturating step: the ECOC paper's `+` model.
LINEAR = "linear scores"


@runtime_checkable
class OffersSurfaces(Protocol):
    """A defence that knows where its own gradients may mislead, and offers ways round."""

    def surfaces(self) -> Mapping[str, Surface]: ...


@runtime_checkable
class DescribesItself(Protocol):
    """A defence with a section of its own in the report."""

    def describe_defence(self, clean: Tensor, attacked: Tensor, labels: Tensor) -> dict[str, Any]:
        """Plain JSON values, under the section's name. `attacked` equals `clean` where no attack succeeded."""


@runtime_checkable
class SitsOnBackbone(Protocol):
    """A defence that is added to a classifier. Its audit also measures that classifier alone."""

    def undefended(self) -> Classifier: ...


def own_surface(model: Classifier) -> Surface:
    def surface(pixels: Tensor, labels: Tensor) -> Scores:
        scores = model(pixels)
        return Scores(scores, scores)

    return surface
