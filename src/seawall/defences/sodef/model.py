"""SODEF: a classifier whose features flow along a stable ODE before they are read (Kang et al., 2021)."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from seawall.defences.sodef import stability
from seawall.defences.sodef.fields import FIELDS, Attractor
from seawall.defences.sodef.flow import Flow
from seawall.models.surfaces import Scores, Surface
from seawall.runtime.errors import InputError, look_up

BATCH_SIZE = 50


def max_distance(dimension: int, classes: int) -> Tensor:
    """V of Corollary 1: (dimension, classes), with unit columns whose cosines are all -1 / (classes - 1)."""
    centred = torch.eye(classes) - 1 / classes
    matrix: Tensor = (classes / (classes - 1)) ** 0.5 * random_orthogonal(dimension, classes) @ centred
    return matrix


def random_orthogonal(dimension: int, classes: int) -> Tensor:
    if dimension < classes:
        raise InputError(f"The ODE's dimension, {dimension}, must be at least the number of classes, {classes}.")
    return nn.init.orthogonal_(torch.empty(dimension, classes))


OUTPUTS = {"max-distance": max_distance, "orthogonal": random_orthogonal, "trainable": random_orthogonal}


class ODEHead(nn.Module):
    """(batch, features) to class scores: `z0 = project(features)`, `dz/dt = f(z)`, `scores = V^T z(T)`.

    Args:
        features: The number of features that the backbone gives.
        classes: The number of classes.
        dimension: The size of the state z. It is at least the number of classes.
        field: f. One of `attractor`, `sine`, `bistable-sine`, `two-layer`, `mlp`, `stable-linear`, `linear`, `timed`
            and `none`, or a module that maps a time and (batch, dimension) states to their velocities.
        output: V. `max-distance` and `orthogonal` are fixed, and `trainable` is not.
        time: T, the time for which the state flows.
        solver: `fitted`, which takes equal Runge-Kutta steps, or torchdiffeq's `dopri5`, `adjoint-dopri5`,
            `adaptive_heun`, `euler`, `midpoint` or `rk4`.

    Attributes:
        project: The linear map from the features to z0.
        flow: `flow(states)` carries (batch, dimension) states from z0 to z(T). `flow.field` is f, and
            `flow.fit(states)` chooses the `fitted` solver's number of steps for these z0.
        output: The last layer, from z(T) to the scores.
    """

    def __init__(
        self,
        features: int,
        classes: int,
        dimension: int = 64,
        field: str | nn.Module = "sine",
        output: str = "max-distance",
        time: float = 5.0,
        solver: str = "fitted",
    ) -> None:
        super().__init__()
        self.project = nn.Linear(features, dimension)
        self.flow = Flow(look_up("field", field, FIELDS)(dimension) if isinstance(field, str) else field, time, solver)
        self.output = nn.Linear(dimension, classes).requires_grad_(output == "trainable")
        self.output.weight.detach().copy_(look_up("output layer", output, OUTPUTS)(dimension, classes).T)
        self.output.bias.detach().zero_()
        if isinstance(self.flow.field, Attractor):
            self.flow.field.directions = self.output.weight.detach().clone()

    def forward(self, features: Tensor) -> Tensor:
        scores: Tensor = self.output(self.flow(self.project(features)))
        return scores


class SODEF(nn.Module):
    """An ODE head on a backbone. It maps pixels to class scores.

    Args:
        backbone: A module from pixels to (batch, features).
        readout: The backbone's own last layer, from features to class scores. It is kept so that audits can attack it.
        head: The ODE head, which takes that layer's place.
    """

    centres: Tensor

    def __init__(self, backbone: nn.Module, readout: nn.Module, head: ODEHead) -> None:
        super().__init__()
        self.backbone, self.readout, self.head = backbone, readout, head
        # The mean z0 of each class.
        self.register_buffer("centres", head.output.weight.detach().clone())

    def forward(self, pixels: Tensor) -> Tensor:
        scores: Tensor = self.head(self.backbone(pixels))
        return scores

    def undefended(self) -> nn.Module:
        """The classifier without the ODE head: the backbone and its readout. It shares this model's weights."""
        return nn.Sequential(self.backbone, self.readout)

    def states(self, images: Tensor) -> Tensor:
        """The (batch, dimension) states z0 at which the flow starts. `head.flow(states)` gives z(T).

        Args:
            images: A batch of images in [0, 1].
        """
        return torch.cat([self.head.project(self.backbone(batch)) for batch in images.split(BATCH_SIZE)])

    def describe_defence(self, clean: Tensor, attacked: Tensor, labels: Tensor) -> dict[str, Any]:
        """What the audit stores for this defence's section of the report, as plain JSON values.

        Args:
            clean: The audited images.
            attacked: Each one's counterexample, or the image itself where there is none.
            labels: Their classes.
        """
        flow = self.head.flow
        if flow.field is None:
            return {}
        return {"sodef": stability.describe(flow, self.states(clean), self.states(attacked), labels)}

    def surfaces(self) -> Mapping[str, Surface]:
        """Other scores to guide an attack: the backbone alone, and the head with all or part of its flow left out."""
        head = self.head

        def shortened(share: float) -> Surface:
            return self._surface(lambda h: head.output(head.flow.between(head.project(h), 0, share * head.flow.time)))

        return {
            "the ODE bypassed": self._surface(lambda features: head.output(head.project(features))),
            "the backbone": self._surface(self.readout),
            "another class's features": self._surface(lambda h: -torch.cdist(head.project(h), self.centres)),
            "a tenth of the flow": shortened(0.1),
            "a third of the flow": shortened(1 / 3),
        }

    def _surface(self, guide: Callable[[Tensor], Tensor]) -> Surface:
        def surface(pixels: Tensor, labels: Tensor) -> Scores:
            features = self.backbone(pixels)
            with torch.no_grad():
                deployed = self.head(features)
            return Scores(guide(features), deployed)

        return surface
