"""A trained model as the start of a run."""

from dataclasses import dataclass, replace

from torch import nn

from seawall.core.runtime import seeded
from seawall.core.storage import digest
from seawall.data.decoding import Shape
from seawall.models.about import about
from seawall.models.foreign import is_library
from seawall.models.surgery import take_apart
from seawall.nets.normalise import Normalise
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
    if known.source and not known.plan and isinstance(model, nn.Sequential) and isinstance(model[0], Normalise):
        mean, std = (tuple(values.flatten().tolist()) for values in (model[0].mean, model[0].std))
        record, code = replace(own, mean=mean, std=std), model[1]
    if is_library(known.source):
        record = replace(record, source=known.source)
    if record.needs_code:
        return Given(model, record, code)
    if known.plan and known.plan.backbone and known.plan.backbone.needs_code:
        return Given(model, own, model)
    # A model that seawall opened may have been edited since.
    with seeded(0):
        unedited = repr(record.rebuild()) == repr(model)
    return Given(model, record, None) if unedited else Given(model, own, model)
