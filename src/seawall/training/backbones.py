"""A trained model as the start of a run."""

import copy
from dataclasses import dataclass, replace

import torch
from torch import nn

from seawall.data.decoding import Shape
from seawall.models.about import about
from seawall.models.libraries import Transformers, is_library
from seawall.models.surgery import Plain, take_apart
from seawall.nets.enlarge import enlarged
from seawall.nets.normalise import normalisation_of
from seawall.runtime.errors import InputError
from seawall.runtime.seeds import seeded
from seawall.runtime.storage import digest
from seawall.training.architecture import SingleNetwork
from seawall.training.plan import BackboneRecord
from seawall.training.rebuild import rebuild_backbone
from seawall.training.registry import Registry

# A library's network shrinks an image 32 times, which leaves too little of a smaller one than this.
LEAST_SIDE = 96


@dataclass(frozen=True)
class Backbone:
    model: nn.Module
    record: BackboneRecord
    code: nn.Module | None  # the part that only the user can supply again


def open_backbone(model: nn.Module, shape: Shape, registry: Registry, *, enlarge: bool = True) -> Backbone:
    """With `enlarge`, a library's network gets small images at a size that suits it."""
    size = _suitable_size(model, shape) if enlarge else None
    opened = _open(model, (shape[0], *size) if size else shape, registry)
    return Backbone(enlarged(model, size), replace(opened.record, enlarged_to=size), opened.code)


def _suitable_size(model: nn.Module, shape: Shape) -> tuple[int, int] | None:
    """None where the images suit as they are. A transformer may take no size but its own."""
    known, (channels, height, width) = about(model), shape
    if not is_library(known.source) or not known.shape or max(height, width) >= min(known.shape[1:]):
        return None
    scale = max(1, min(LEAST_SIDE, *known.shape[1:]) / max(height, width))
    size = round(scale * height), round(scale * width)
    try:
        take_apart(model, (channels, *size))
    except InputError:
        return known.shape[1:]
    return size if scale > 1 else None


def _open(model: nn.Module, shape: Shape, registry: Registry) -> Backbone:
    known = about(model)
    own = BackboneRecord("", digest(model.state_dict().values()), take_apart(model, shape).classes)
    record, code = replace(own, run=known.plan), model
    if known.source and not known.plan and (normalise := normalisation_of(model)):
        mean, std = (tuple(values.flatten().tolist()) for values in (normalise.mean, normalise.std))
        record, code = replace(own, mean=mean, std=std), list(model.children())[1]
    if is_library(known.source):
        record = replace(record, source=known.source)
    if record.needs_code:
        return Backbone(model, record, code)
    if known.plan and known.plan.needs:
        return Backbone(model, own, model)
    return Backbone(model, record, None) if _rebuilds(record, model, shape, registry) else Backbone(model, own, model)


@torch.no_grad()
def _rebuilds(record: BackboneRecord, model: nn.Module, shape: Shape, registry: Registry) -> bool:
    """A model that seawall opened may have been edited since."""
    with seeded(0):
        rebuilt, pixels = rebuild_backbone(record, registry), torch.rand(2, *shape)
    if repr(rebuilt) != repr(model):
        return False
    rebuilt.load_state_dict(model.state_dict())
    ours, theirs = (nn.Sequential(*take_apart(one, shape)[:2]).eval()(pixels) for one in (rebuilt, model))
    return torch.allclose(ours, theirs, atol=1e-4)


def as_given(model: nn.Module) -> tuple[nn.Module, BackboneRecord]:
    """A tuned backbone as the network that its user gave, without the layers that seawall put before it."""
    plan = about(model).plan
    if not (plan and plan.backbone and plan.architecture == SingleNetwork.kind) or plan.backbone.run:
        raise InputError("Only one network that was trained from your own backbone has a state dict for your class.")
    body, last = copy.deepcopy(list(model.children()))
    assert isinstance(body, Plain)
    if body.opened_at:
        body.set_submodule(body.opened_at, last)
    elif not isinstance(last, nn.Identity):
        raise InputError(
            "Training added a last layer that the backbone's class has no place for. Export .pt2 or .onnx."
        )
    network = body.model
    for _ in filter(None, (plan.backbone.enlarged_to, plan.backbone.mean)):
        network = list(network.children())[1]
    return network.model if isinstance(network, Transformers) else network, plan.backbone
