"""Guides that repair a model's gradients, and that reach the logits behind an output which hides them."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from seawall.auditing.unmasking.gradient_repair import GradientRepair
from seawall.models.adapter import ModelAdapter
from seawall.models.surfaces import Scores
from seawall.runtime.seeds import seeded

LEAST_AGREEMENT = 0.6


@dataclass(frozen=True)
class InnerLogits:
    """Which tensors inside the model to take as its logits. A model that votes has several copies of each image's."""

    indices: tuple[int, ...]
    order: Literal["copies first", "images first"] = "copies first"

    def read(self, found: list[Tensor], images: int) -> Tensor:
        classes = found[0].shape[-1]
        if self.order == "copies first":
            copies = [found[index].reshape(-1, images, classes) for index in self.indices]
        else:
            copies = [found[index].reshape(images, -1, classes).transpose(0, 1) for index in self.indices]
        return torch.cat(copies).mean(0)


@dataclass(frozen=True)
class Repaired:
    adapter: ModelAdapter
    bypass: bool
    inner: InnerLogits | None = None

    def trace(self, pixels: Tensor) -> tuple[GradientRepair, Tensor]:
        with torch.enable_grad():
            call = self.adapter.call
            tracked = (pixels if pixels.requires_grad else pixels.detach().requires_grad_()).to(call.device)
            with GradientRepair(tracked, self.adapter.outputs, self.bypass) as mode:
                raw = self.adapter.raw(tracked)
            return mode, self.adapter.rescale(call.widen(mode.mend(raw.to(call.device))))

    def __call__(self, pixels: Tensor, labels: Tensor) -> Scores:
        mode, deployed = self.trace(pixels)
        scores = Scores(deployed if self.inner is None else self.logits(mode, self.inner).to(deployed), deployed)
        return scores if pixels.requires_grad else Scores(*(part.detach() for part in scores))

    def logits(self, mode: GradientRepair, inner: InnerLogits) -> Tensor:
        logits = inner.read([found.values for found in mode.logits], len(mode.pixels)).to(self.adapter.device)
        return logits if logits.shape[1] > 1 else torch.cat([torch.zeros_like(logits), logits], 1)


@dataclass(frozen=True)
class Repair:
    name: str
    surface: Repaired
    unexplained: float  # the most variance that a step which was taken as the identity added


def find_repairs(adapter: ModelAdapter, pixels: Tensor) -> list[Repair]:
    """The ways of looking inside that work on this model."""
    repairs = []
    for bypass, name in (True, "network behind the preprocessing"), (False, "restored gradients"):
        surface = Repaired(adapter, bypass)
        try:
            with seeded(0):
                mode, deployed = surface.trace(pixels)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # arbitrary code may object to being watched; then there is no such guide
            continue
        repairs.append(Repair(name, surface, mode.unexplained))
        if inner := _best_logits(surface, mode, deployed):
            unexplained = max(mode.logits[index].unexplained for index in inner.indices)
            repairs.append(Repair(f"inner logits, {name}", replace(surface, inner=inner), unexplained))
    return repairs


def _best_logits(surface: Repaired, mode: GradientRepair, deployed: Tensor) -> InnerLogits | None:
    """The earliest of those that most often give the model's class."""
    count, options = len(mode.logits), []
    if count > 2 and len({found.step for found in mode.logits}) == 1:
        options.append(InnerLogits(tuple(range(count))))  # a loop over voters
    for index, found in enumerate(mode.logits):
        options.append(InnerLogits((index,)))
        if found.values[..., 0].numel() > len(deployed):
            options.append(InnerLogits((index,), "images first"))
    best = deployed.amax(1, keepdim=True) == deployed
    shares = [
        float(best.gather(1, surface.logits(mode, one).argmax(1, keepdim=True)).float().mean()) for one in options
    ]
    return next(
        (one for one, share in zip(options, shares, strict=True) if share >= max(LEAST_AGREEMENT, *shares)), None
    )
