"""Networks of one design as a single computation. `vmap` turns their convolutions into grouped ones.

That suits a GPU, where small members spend their time starting kernels. On a CPU, a loop is faster.
"""

from collections.abc import Iterable, Sequence
from itertools import chain

import torch
from torch import Tensor, nn

from seawall.nets import threaded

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


class Ensemble(nn.Module):
    """`alike` promises that the members differ in their weights alone, and draw no random numbers."""

    def __init__(self, members: Iterable[nn.Module], alike: bool, one_output_each: bool = False) -> None:
        super().__init__()
        self.members, self.alike, self.one_output_each = nn.ModuleList(members), alike, one_output_each

    def each_output(self, pixels: Tensor) -> Tensor:
        """Each member's outputs, as (members, batch, outputs).

        Args:
            pixels: A batch of images in [0, 1].
        """
        members = list(self.members)
        # In train mode, a layer might update the stacked copies of its buffers, and not its own.
        # A torch function mode, by which an attack changes the gradients, reaches neither `vmap` nor other threads.
        if self.alike and not (members[0].training or torch.overrides.has_torch_function((pixels,))):
            if pixels.device.type in GROUPING_DEVICES:
                return _call(members[0], _stacked(members), pixels, None)
            if self.one_output_each and (outputs := threaded.each_output(members, pixels)) is not None:
                return outputs
        return torch.stack([member(pixels) for member in members])

    def as_one_member(self, stack: Stack, numbers: Sequence[int]) -> tuple[nn.Module, int]:
        """What an objective sees in place of these stacked members, and by how much each one's labels are shifted.

        Args:
            stack: The members as one network, for training on a GPU.
            numbers: Their places in the ensemble.
        """
        return stack, 0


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
