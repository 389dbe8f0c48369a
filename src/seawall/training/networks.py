"""The networks that a model is made of: new ones, or copies of a backbone."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from seawall.models.libraries import is_library, library_model
from seawall.models.surgery import Parts, take_apart
from seawall.nets.catalogue import NETWORKS, initialise, make_network
from seawall.nets.normalise import AsColour, Normalise
from seawall.runtime.devices import evaluating
from seawall.runtime.errors import InputError, require_positive
from seawall.runtime.user_code import name_of
from seawall.training.settings import require_at_most

# `function(shape, outputs)`, which also gets `width` if it has that parameter.
NetworkFunction = Callable[..., nn.Module]

MOST_WIDTH, MOST_NETWORKS, MOST_PARAMETERS = 1_000, 1_024, 2_000_000_000


@dataclass(frozen=True)
class Inputs:
    """What a model takes and gives."""

    shape: tuple[int, int, int]
    class_names: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]


def takes_width(network: str | NetworkFunction) -> bool:
    return not is_library(network) if isinstance(network, str) else "width" in inspect.signature(network).parameters


class Networks:
    """What an `Architecture` makes its networks with. It follows the run's `network` settings, or its backbone.

    Attributes:
        shape: The images' (channels, height, width).
        classes: The number of classes.
        alike: Whether the networks differ in their weights alone and draw no random numbers.
    """

    def __init__(
        self,
        inputs: Inputs,
        network: str | NetworkFunction,
        width: float = 1.0,
        standardise: bool = True,
        backbone: nn.Module | None = None,
    ) -> None:
        """Seawall makes this object, and passes it to `Architecture.build`.

        Args:
            inputs: The images' shape, classes, mean and standard deviation.
            network: The recipe's `network`.
            width: The recipe's `width`.
            standardise: The recipe's `standardise`.
            backbone: A trained model to copy, in place of new networks.
        """
        require_positive(width=width)
        require_at_most(MOST_WIDTH, width=width)
        self._inputs, self._network, self._width, self._standardise = inputs, network, width, standardise
        self._backbone = None if backbone is None else take_apart(backbone, inputs.shape)
        self.shape, self.classes = inputs.shape, len(inputs.class_names)
        # Under `vmap`, BatchNorm fails in bfloat16, and another library's layers may not work at all.
        self.alike = backbone is None and network in ("table5", "cnn")

    def make(self, count: int = 1, outputs: int | None = None, heads: int = 1) -> list[nn.Module]:
        """Networks from pixels in [0, 1] to (batch, outputs).

        Args:
            count: How many to make.
            outputs: How many numbers each gives. By default, a score for each class; a backbone with as many classes
                then keeps its last layer.
            heads: In the network `table5`, the number of separate stacks of last layers that share the outputs.
        """
        require_at_most(MOST_NETWORKS, members=count)
        if self._backbone is None and self._network in NETWORKS:
            with torch.device("meta"):
                _require_room(count, self._built_in(outputs or self.classes, heads))
        first = self._one(outputs, heads)
        _require_room(count, first)
        return [first, *(self._one(outputs, heads) for _ in range(count - 1))]

    def parts(self) -> Parts:
        """One classifier, opened before its last layer: its `body`, `last`, and numbers of `features` and `classes`."""
        return self._backbone or take_apart(self.make()[0], self.shape)

    def _one(self, outputs: int | None, heads: int) -> nn.Module:
        if backbone := self._backbone:
            if outputs is None and backbone.classes == self.classes:
                last = copy.deepcopy(backbone.last)
            else:
                last = nn.Linear(backbone.features, outputs or self.classes)
            return nn.Sequential(copy.deepcopy(backbone.body), last).requires_grad_()
        body = self._new(outputs or self.classes, heads)
        return nn.Sequential(
            Normalise(self._inputs.mean, self._inputs.std) if self._standardise else nn.Identity(), body
        )

    def _new(self, outputs: int, heads: int) -> nn.Module:
        if not isinstance(self._network, str):
            return self._from_function(self._network, outputs)
        if is_library(self._network):
            parts = take_apart(nn.Sequential(AsColour(), library_model(self._network, outputs).model), self.shape)
            return nn.Sequential(parts.body, parts.last)
        body = self._built_in(outputs, heads)
        if self._standardise:
            initialise(body)
        for weight in body.parameters():
            if weight.ndim == 4:
                weight.data = weight.data.to(memory_format=torch.channels_last)
        return body

    def _built_in(self, outputs: int, heads: int) -> nn.Module:
        return make_network(str(self._network), self.shape, outputs, self._width, heads)

    def _from_function(self, function: NetworkFunction, outputs: int) -> nn.Module:
        width = {"width": self._width} if takes_width(function) else {}
        call = f"{name_of(function)}(shape={self.shape}, outputs={outputs})"
        try:
            body = function(self.shape, outputs, **width)
            if not isinstance(body, nn.Module):
                raise TypeError(f"it must return a torch.nn.Module, not {type(body).__name__}")
            with evaluating(body), torch.no_grad():
                scores = body(torch.zeros(2, *self.shape))
        except Exception as error:
            raise InputError(f"The network {call} failed with {type(error).__name__}: {error}") from error
        if not isinstance(scores, Tensor) or scores.shape != (2, outputs):
            given = tuple(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise InputError(f"The network {call} must give (2, {outputs}) scores for 2 images, not {given}.")
        return body


def _require_room(count: int, network: nn.Module) -> None:
    if (total := count * sum(weight.numel() for weight in network.parameters())) > MOST_PARAMETERS:
        raise InputError(
            f"The model would have {total:,} parameters, which is past the limit of {MOST_PARAMETERS:,}. "
            "Use narrower networks, or fewer."
        )
