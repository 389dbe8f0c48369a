"""A model as a graph of operators that can be bounded. It describes one image, and every value is a flat row."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from seawall.proofs.activations import Activation
from seawall.proofs.affine import Affine, Convolution, Pool

PIXELS = 0
# Writing a value to memory and reading it back takes about as long as this many multiplications.
VALUE_WORK = 16


@dataclass(frozen=True)
class Node:
    operator: Affine | Activation
    inputs: tuple[int, ...]
    size: int
    depth: int  # the most activations on a path from the pixels, this one included

    @property
    def work(self) -> int:
        return VALUE_WORK * self.size + (self.operator.multiplications if isinstance(self.operator, Affine) else 0)


@dataclass(frozen=True)
class Graph:
    """Nodes by their number. They come in order of depth, and the activations of one depth come first in it."""

    image_shape: tuple[int, ...]
    device: torch.device
    nodes: dict[int, Node]
    output: int  # one score for each class; the model never predicts a class whose score is below another's
    as_returned: Callable[[Tensor], Tensor]  # from those scores to the model's own

    @property
    def classes(self) -> int:
        return self.nodes[self.output].size

    @cached_property
    def values(self) -> int:
        """How many numbers one image takes."""
        return math.prod(self.image_shape) + sum(node.size for node in self.nodes.values())

    @cached_property
    def work(self) -> dict[int, int]:
        """For each node, about the work of one pass as far as it, in multiplications."""
        work = {PIXELS: VALUE_WORK * math.prod(self.image_shape)}
        for number, node in self.nodes.items():
            work[number] = node.work + max(work[source] for source in node.inputs)
        # Branches that join are all counted at the output, where the estimate matters most.
        return work | {self.output: work[PIXELS] + sum(node.work for node in self.nodes.values())}

    @cached_property
    def head(self) -> frozenset[int]:
        """The last affine nodes, back to an activation, a convolution or a pool. They fold cheaply into margins."""
        head, reached = set(), {self.output}
        for number, node in reversed(self.nodes.items()):
            if number in reached and not isinstance(node.operator, Activation | Convolution | Pool):
                head.add(number)
                reached.update(node.inputs)
        return frozenset(head)

    @cached_property
    def head_values(self) -> int:
        sources = {source for number in self.head for source in self.nodes[number].inputs}
        return sum(math.prod(self.image_shape) if source == PIXELS else self.nodes[source].size for source in sources)

    def __call__(self, images: Tensor) -> Tensor:
        values = {PIXELS: images.flatten(1)}
        for number, node in self.nodes.items():
            values[number] = node.operator(*(values[source] for source in node.inputs))
        return values[self.output]
