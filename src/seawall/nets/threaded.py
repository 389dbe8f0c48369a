"""Frozen members that give one number each, run on a thread each. Small layers share a CPU's cores badly.

One number has one gradient, whatever the loss. So a member goes back to the pixels straight after its forward pass,
while its layers are still in the cache, and only that gradient is kept.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from seawall.runtime.devices import Mapper, is_plain, workers

# With fewer images, the threads mostly wait for each other's Python.
# An adapter also sizes its batches on two images, and must see the memory that the plain loop takes.
FEWEST_IMAGES = 4

_mapper: ContextVar[Mapper | None] = ContextVar("mapper", default=None)


@contextmanager
def member_threads(members: int) -> Iterator[None]:
    with workers(members, torch.device("cpu")) as mapper:
        token = _mapper.set(mapper)
        try:
            yield
        finally:
            _mapper.reset(token)


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pixels: Tensor, members: Sequence[nn.Module], mapper: Mapper) -> Tensor:
        def run(member: nn.Module) -> tuple[Tensor, Tensor]:
            leaf = pixels.detach().requires_grad_()
            with torch.enable_grad():
                output = member(leaf)
                return output.detach(), torch.autograd.grad(output.sum(), leaf)[0]

        outputs, gradients = zip(*mapper(run, members), strict=True)
        ctx.save_for_backward(torch.stack(gradients))
        return torch.stack(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, shares: Tensor) -> tuple[Tensor, None, None]:
        return (ctx.saved_tensors[0] * shares[..., None, None]).sum(0), None, None


def each_output(members: Sequence[nn.Module], pixels: Tensor) -> Tensor | None:
    """(members, batch, 1), or None where a plain loop must do it."""
    if not (is_plain(pixels) and (mapper := _mapper.get())) or len(pixels) < FEWEST_IMAGES:
        return None
    if any(weight.requires_grad for weight in members[0].parameters()):
        return None
    if not (pixels.requires_grad and torch.is_grad_enabled()):
        return torch.stack(list(mapper(lambda member: member(pixels.detach()), members)))
    outputs: Tensor = _WithGradients.apply(pixels, members, mapper)
    return outputs
