"""The surfaces that a model, or any module inside it, offers of its own accord."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from seawall.models.adapter import ModelAdapter
from seawall.models.surfaces import Scores, Surface

# An ensemble's members may each offer their own. The outermost come first.
MOST_OFFERED = 12


@dataclass(frozen=True)
class _OfModel:
    adapter: ModelAdapter
    surface: Surface

    def __call__(self, pixels: Tensor, labels: Tensor) -> Scores:
        call = self.adapter.call
        call.count(pixels)
        guide, deployed = self.surface(call.prepare(pixels, self.adapter.memory_format), labels.to(call.device))
        return Scores(call.widen(guide), self.adapter.rescale(call.widen(deployed)))


@dataclass(frozen=True)
class _OfPart:
    """Runs the whole model, with the surface in the place of the part that offers it."""

    adapter: ModelAdapter
    surface: Surface
    part: nn.Module

    def __call__(self, pixels: Tensor, labels: Tensor) -> Scores:
        guides, attributes = [], vars(self.part)
        own = {"forward": attributes["forward"]} if "forward" in attributes else {}

        def put_back() -> None:
            attributes.pop("forward", None)
            attributes.update(own)

        def forward(features: Tensor) -> Tensor:
            put_back()  # the surface may call the part itself
            guide, deployed = self.surface(features, labels.to(features.device))
            guides.append(guide)
            return deployed

        attributes["forward"] = forward
        try:
            deployed = self.adapter.scores(pixels)
        finally:
            put_back()
        return Scores(self.adapter.call.widen(guides[0]), deployed)


def offered_surfaces(adapter: ModelAdapter, on_error: Callable[[str, Exception], None]) -> dict[str, Surface]:
    """By name. `on_error` is told of each `surfaces` method that raises."""
    found: dict[str, Surface] = {}
    parts: list[Any] = [adapter.model, *(m for m in adapter.guard.modules.values() if m is not adapter.model)]
    for number, part in enumerate(part for part in parts if callable(getattr(part, "surfaces", None))):
        try:
            surfaces = dict(part.surfaces())
        except Exception as error:  # a user's code may fail in any way
            on_error(f"{type(part).__name__}.surfaces", error)
            continue
        for name, surface in surfaces.items():
            bound = _OfModel(adapter, surface) if part is adapter.model else _OfPart(adapter, surface, part)
            found[f"{name} {number + 1}" if name in found else name] = bound
    return dict(list(found.items())[:MOST_OFFERED])
