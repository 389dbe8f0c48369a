"""Guides that look behind whatever hides a model's gradients."""

from dataclasses import dataclass

import torch
from torch import Tensor

from seawall.auditing.guide import Guide
from seawall.auditing.unmasking.gradient_repair import GradientRepair
from seawall.models.adapter import ModelAdapter
from seawall.models.surfaces import Scores

APPROXIMATED = (
    "A step of the model that changes its data, such as rounding or compression, has no usable gradient and was "
    "taken as the identity. An attack built for that step may do better."
)


@dataclass(frozen=True)
class Unmasked:
    adapter: ModelAdapter
    bypass: bool
    inner: int | None  # which of the tensors inside the model to take as logits, if not its output

    def trace(self, pixels: Tensor) -> tuple[GradientRepair, Tensor]:
        with torch.enable_grad():
            tracked = pixels if pixels.requires_grad else pixels.detach().requires_grad_()
            with GradientRepair(tracked, self.adapter.classes, self.bypass) as mode:
                raw = self.adapter.raw(tracked)
            return mode, self.adapter.rescale(mode.mend(raw))

    def __call__(self, pixels: Tensor, labels: Tensor) -> Scores:
        mode, deployed = self.trace(pixels)
        found = self.inner is not None and self.inner < len(mode.logits)
        return Scores(mode.logits[self.inner or 0].to(deployed.dtype) if found else deployed, deployed)

    def scores(self, pixels: Tensor) -> Tensor:
        """The inner logits, in each row where they give the deployed model's class."""
        inner, deployed = self(pixels, pixels)
        agree = (inner.argmax(1) == deployed.argmax(1)) & ~deployed.isnan().any(1)
        scores = torch.where(agree[:, None], inner, deployed.detach() + (inner - inner.detach()))
        return scores if pixels.requires_grad else scores.detach()


def unmask(adapter: ModelAdapter, pixels: Tensor) -> list[Guide]:
    """The ways of looking inside that work on this model, the most thorough first."""
    guides = []
    for bypass, name in (True, "network behind the preprocessing"), (False, "restored gradients"):
        try:
            mode, deployed = Unmasked(adapter, bypass, None).trace(pixels)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # arbitrary code may object to being watched; then there is no such guide
            continue
        doubt = "" if mode.exact else APPROXIMATED
        agreement = [float((logits.argmax(1) == deployed.argmax(1)).float().mean()) for logits in mode.logits]
        inner = next((index for index, share in enumerate(agreement) if share >= max(0.8, *agreement)), None)
        if inner is not None:
            guides.append(Guide(f"inner logits, {name}", Unmasked(adapter, bypass, inner), doubt=doubt))
        guides.append(Guide(name, Unmasked(adapter, bypass, None), doubt=doubt))
    return guides
