"""A trained model as the start of a run."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from seawall.data.decoding import Shape
from seawall.models.about import about
from seawall.models.foreign import is_library
from seawall.models.surgery import take_apart
from seawall.nets.normalise import normalisation_of
from seawall.runtime.seeds import seeded
from seawall.runtime.storage import digest
from seawall.training.plan import Backbone


@dataclass(frozen=True)
class Given:
    model: nn.Module
    record: Backbone
    code: nn.Module | None  # the part that only the user can supply again


def open_backbone(model: nn.Module, shape: Shape) -> Given:
    known = about(model)
    own = Backbone("", digest(model.state_dict().values()), take_apart(model, shape).classes)
    record, code = replace(own, run=known.plan), model
    if known.source and not known.plan and (normalise := normalisation_of(model)):
        mean, std = (tuple(values.flatten().tolist()) for values in (normalise.mean, normalise.std))
        record, code = replace(own, mean=mean, std=std), list(model.children())[1]
    if is_library(known.source):
        record = replace(record, source=known.source)
    if record.needs_code:
        return Given(model, record, code)
    if known.plan and known.plan.backbone and known.plan.backbone.needs_code:
        return Given(model, own, model)
    return Given(model, record, None) if _rebuilds(record, model, shape) else Given(model, own, model)


@torch.no_grad()
def _rebuilds(record: Backbone, model: nn.Module, shape: Shape) -> bool:
    """A model that seawall opened may have been edited since."""
    with seeded(0):
        rebuilt, pixels = record.rebuild(), torch.rand(2, *shape)
    if repr(rebuilt) != repr(model):
        return False
    rebuilt.load_state_dict(model.state_dict())
    ours, theirs = (nn.Sequential(*take_apart(one, shape)[:2]).eval()(pixels) for one in (rebuilt, model))
    return torch.allclose(ours, theirs, atol=1e-4)
