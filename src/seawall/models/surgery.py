"""Opening a classifier just before its last layer."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from seawall.models.outputs import AmbiguousOutputError, Key, pick_scores
from seawall.runtime.devices import evaluating
from seawall.runtime.errors import InputError


class Parts(NamedTuple):
    body: nn.Module  # pixels to (batch, features)
    last: nn.Module  # features to the model's own scores
    features: int
    classes: int


class Plain(nn.Module):
    """A model that gives a plain tensor, whatever it wraps its output in."""

    def __init__(self, model: nn.Module, output: Key = None) -> None:
        super().__init__()
        self.model, self.output = model, output
        self.opened_at = ""  # where `take_apart` took out the last layer

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.model(pixels)
        # The checks in `pick_scores` would fix the batch size of an exported model.
        if isinstance(output, Tensor) and output.ndim == 2 and self.output is None:
            return output
        return pick_scores(output, pixels.shape[0], self.output)


@torch.no_grad()
def take_apart(model: nn.Module, shape: tuple[int, int, int]) -> Parts:
    """The parts of a copy. Where a model does not end in one linear layer, its scores serve as its features."""
    body = Plain(copy.deepcopy(model).cpu().float())
    pixels = torch.rand(2, *shape, generator=torch.Generator().manual_seed(0))
    called: list[tuple[str, Tensor]] = []
    hooks = [
        layer.register_forward_hook(lambda _, __, output, name=name: called.append((name, output.clone())))
        for name, layer in body.named_modules()
        if isinstance(layer, nn.Linear)
    ]
    with evaluating(body):
        try:
            scores = body(pixels)
        except AmbiguousOutputError:
            raise InputError("The backbone returns several tensors. Make it return its class scores alone.") from None
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"The backbone failed on images of {' x '.join(map(str, shape))}: {error}") from error
    for hook in hooks:
        hook.remove()
    classes = scores.shape[1]
    if not called or not torch.equal(called[-1][1], scores):
        return Parts(body, nn.Identity(), classes, classes)
    last = body.get_submodule(called[-1][0])
    assert isinstance(last, nn.Linear)
    body.set_submodule(called[-1][0], nn.Identity())
    body.opened_at = called[-1][0]
    return Parts(body, last, last.in_features, classes)
