"""Everything that decides a run. Two runs with equal plans are the same run."""

from dataclasses import dataclass

import torch
from torch import nn

from seawall.models.foreign import is_library, library_model
from seawall.nets.normalise import Normalise
from seawall.runtime.seeds import seeded
from seawall.training.architecture import Inputs, build
from seawall.training.phase import Phase
from seawall.training.recipe import Recipe


@dataclass(frozen=True)
class Backbone:
    """A trained model that a run started from. The run stores its weights, and this says how to rebuild its layers."""

    source: str  # a library's network; empty for a run, or for a user's code, which is never imported from a file
    digest: str
    classes: int
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    run: "Plan | None" = None

    @property
    def needs_code(self) -> bool:
        return self.run is None and not self.source

    def rebuild(self, code: nn.Module | None = None) -> nn.Module:
        """`code` is the user's own model, without the normalisation that seawall gave it."""
        if self.run:
            return self.run.build(self.run.backbone.rebuild() if self.run.backbone else None)
        model = library_model(self.source, self.classes).model if is_library(self.source) else code
        assert model is not None
        return nn.Sequential(Normalise(self.mean, self.std), model) if self.mean else model


@dataclass(frozen=True)
class Plan:
    name: str
    recipe: Recipe
    inputs: Inputs
    code: tuple[str, ...]  # one string of 0 and 1 for each class; empty without ECOC
    data_digest: str
    seed: int
    backbone: Backbone | None = None

    def build(self, backbone: nn.Module | None = None) -> nn.Module:
        code = torch.tensor([[int(bit) for bit in word] for word in self.code]) if self.code else None
        with seeded(self.seed):
            return build(self.recipe.architecture, self.inputs, code, self.recipe.head, backbone)

    def phases(self) -> list[Phase]:
        plain, head = self.recipe.phase(), self.recipe.head
        if head is None:
            return [plain]
        readout_is_new = self.backbone is not None and self.backbone.classes != len(self.inputs.class_names)
        return head.phases(plain, self.backbone is not None, readout_is_new)
