"""Networks of one design as a single computation. `vmap` turns their convolutions into grouped ones.

That suits a GPU, where small members spend their time starting kernels. On a CPU, a loop is faster.
"""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor, nn

GROUPING_DEVICES = {"cuda"}


def _tensors(network: nn.Module) -> dict[str, Tensor]:
    return dict(chain(network.named_parameters(), network.named_buffers()))


def _stacked(networks: Sequence[nn.Module]) -> dict[str, Tensor]:
    each = list(map(_tensors, networks))
    return {name: torch.stack([tensors[name] for tensors in each]) for name in each[0]}


def _call(template: nn.Module, tensors: dict[str, Tensor], pixels: Tensor, pixel_dim: int | None) -> Tensor:
    def one(own: dict[str, Tensor], batch: Tensor) -> Tensor:
        output: Tensor = torch.func.functional_call(template, own, (batch,))
        return output

    outputs: Tensor = torch.func.vmap(one, (0, pixel_dim), randomness="different")(tensors, pixels)
    return outputs


def each_output(networks: Sequence[nn.Module], pixels: Tensor, alike: bool) -> Tensor:
    """(networks, batch, outputs). `alike` promises that the networks differ in their weights alone."""
    # In train mode, a layer might update the stacked copies of its buffers, and not its own.
    # A torch function mode, by which an attack changes the gradients, cannot see through `vmap`.
    plain = not (networks[0].training or torch.overrides.has_torch_function((pixels,)))
    if alike and plain and pixels.device.type in GROUPING_DEVICES:
        return _call(networks[0], _stacked(networks), pixels, None)
    return torch.stack([network(pixels) for network in networks])


class Stack(nn.Module):
    """For training. A batch holds each network's own images in turn, and the networks' tensors become views of ours."""

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.template, self.count = networks[0], len(networks)
        self.tensors = {name: tensor.detach() for name, tensor in _stacked(networks).items()}
        for index, network in enumerate(networks):
            for name, tensor in _tensors(network).items():
                tensor.data = self.tensors[name][index]
        trained = (name for name, weight in self.template.named_parameters() if weight.requires_grad)
        self.weights = {name: self.tensors[name].requires_grad_() for name in trained}

    def forward(self, pixels: Tensor) -> Tensor:
        return _call(self.template, self.tensors, pixels.unflatten(0, (self.count, -1)), 0).flatten(0, 1)
