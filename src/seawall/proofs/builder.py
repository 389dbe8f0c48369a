"""Putting a graph together from values that still have their shapes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from seawall.proofs.activations import Activation, ReLU
from seawall.proofs.affine import Affine, Gather, Maximum, Sum
from seawall.proofs.errors import UnprovableError
from seawall.proofs.graph import PIXELS, Graph, Node
from seawall.proofs.tracing import MOST_VALUES

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Value:
    node: int
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Operand = Value | Tensor | float


class Builder:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.nodes: dict[int, Node] = {}

    def constant(self, given: Operand, shape: Shape | None = None) -> Tensor:
        """A copy in the graph's precision. With a shape, it is broadcast to that shape and flattened."""
        if isinstance(given, Value):
            raise UnprovableError("it multiplies or divides by a value that depends on the image, as attention does")
        exact = given if isinstance(given, Tensor) else torch.tensor(given, dtype=self.dtype)
        tensor = exact.to(self.device, self.dtype, copy=True)
        return tensor if shape is None else tensor.expand(shape).flatten()

    def add(self, operator: Affine | Activation, inputs: Sequence[Value], shape: Shape) -> Value:
        sources = tuple(value.node for value in inputs)
        depth = max(0 if source == PIXELS else self.nodes[source].depth for source in sources)
        number = len(self.nodes) + 1
        self.nodes[number] = Node(operator, sources, math.prod(shape), depth + isinstance(operator, Activation))
        return Value(number, shape)

    def activate(self, activation: Activation, value: Value) -> Value:
        return self.add(activation, [value], value.shape)

    def move(self, function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Value:
        """Apply a function that only moves, copies or fills values. Running it on their indices shows where they go."""
        values = list(dict.fromkeys(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Value)))
        sizes = [value.size for value in values]
        indices = torch.arange(1, sum(sizes) + 1, dtype=torch.float64, device=self.device).split(sizes)

        def run(scale: int) -> Tensor:
            def stand_in(leaf: Any) -> Any:
                if isinstance(leaf, Value):
                    return scale * indices[values.index(leaf)].view(leaf.shape)
                is_float = isinstance(leaf, Tensor) and leaf.is_floating_point()
                return leaf.to(torch.float64, copy=True) if is_float else leaf

            return function(*tree_map(stand_in, args), **tree_map(stand_in, kwargs))

        moved, offset = run(1), run(0)
        if moved.numel() > MOST_VALUES:
            raise UnprovableError(f"it is too large: its bounds need more than {MOST_VALUES:,} values for one image")
        if len(values) == 1 and torch.equal(moved.flatten(), indices[0]) and not offset.any():
            return Value(values[0].node, tuple(moved.shape))
        sources = torch.where((moved != offset) & moved.isfinite(), moved - 1, sum(sizes)).flatten().long()
        return self.add(Gather(sources, self.constant(offset).flatten(), sizes), values, tuple(moved.shape))

    def broadcast(self, value: Value, shape: Shape) -> Value:
        return value if value.shape == shape else self.move(Tensor.expand, value, shape)

    def sum(self, shape: Shape, *terms: tuple[Tensor | float, Operand], operations: int = 4) -> Value:
        """The sum of each weight times its operand."""
        values = [(weight, operand) for weight, operand in terms if isinstance(operand, Value)]
        offset = size = self.constant(0.0, shape)
        for weight, operand in terms:
            if not isinstance(operand, Value):
                term = self.constant(weight, shape) * self.constant(operand, shape)
                offset, size = offset + term, size + term.abs()
        operator = Sum([self.constant(weight, shape) for weight, _ in values], offset, operations, size)
        return self.add(operator, [self.broadcast(value, shape) for _, value in values], shape)

    def maximum(self, a: Value, b: Value) -> Value:
        excess = self.activate(ReLU(), self.sum(a.shape, (1, b), (-1, a)))
        return self.add(Maximum(self.constant(0.0, a.shape)), [a, b, excess], a.shape)

    def graph(self, image_shape: Shape, output: Value, as_returned: Callable[[Tensor], Tensor]) -> Graph:
        def rank(number: int) -> tuple[int, bool]:
            return self.nodes[number].depth, isinstance(self.nodes[number].operator, Affine)

        nodes = {number: self.nodes[number] for number in sorted(self.nodes, key=rank)}
        return Graph(image_shape, self.device, nodes, output.node, as_returned)
