"""What each phase of an ODE head's training minimises."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from seawall.data.images import ImageSet
from seawall.defences.sodef import stability
from seawall.defences.sodef.fields import Attractor
from seawall.defences.sodef.flow import solving
from seawall.defences.sodef.model import SODEF, ODEHead
from seawall.runtime.devices import evaluating
from seawall.training.objectives import Batch, Objective
from seawall.training.phase import encode

FITTING_IMAGES, IMAGES_PER_CENTRE = 256, 20

# Takes the head, the backbone's features and the labels.
HeadLoss = Callable[[ODEHead, Tensor, Tensor], Tensor]
Penalties = tuple[float, float, float]


def cross_entropy(head: ODEHead, features: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(head(features), labels)


def without_flow(head: ODEHead, features: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(head.output(head.project(features)), labels)


def without_flow_orthogonally(head: ODEHead, features: Tensor, labels: Tensor) -> Tensor:
    """On a frozen backbone, the released recipe keeps the projection orthogonal."""
    weight = head.project.weight.detach()
    left, _, right = torch.linalg.svd(weight, full_matrices=False)
    weight.copy_(left @ right)
    return without_flow(head, features, labels)


def no_loss(head: ODEHead, features: Tensor, labels: Tensor) -> Tensor:
    return features.new_zeros(())


def regularisers_alone(head: ODEHead, features: Tensor, labels: Tensor, *, penalties: Penalties) -> Tensor:
    assert head.flow.field is not None
    return stability.released(head.flow.field, head.project(features), penalties)


def gathering(head: ODEHead, features: Tensor, labels: Tensor, *, penalties: Penalties) -> Tensor:
    """The released regularisers move the map too, so that the states gather near the field's equilibria."""
    return without_flow(head, features, labels) + regularisers_alone(head, features, labels, penalties=penalties)


def jointly(head: ODEHead, features: Tensor, labels: Tensor, *, regulariser: str, penalties: Penalties) -> Tensor:
    start = head.project(features)
    final = head.flow(start)
    loss = functional.cross_entropy(head.output(final), labels)
    if head.flow.field is None or regulariser == "none":
        return loss
    if regulariser == "steady-state":
        return loss + stability.steady_state(head.flow, final)
    return loss + stability.equation7(head.flow.field, start, penalties)


def _follow_readout(model: SODEF, features: Tensor) -> None:
    """Set the map to z0 so that each state starts in the basin of the class that the backbone predicts."""
    field, readout, project = model.head.flow.field, model.readout, model.head.project
    assert isinstance(field, Attractor)
    scores = readout(features)
    lead = (scores.amax(1) - scores.mean(1)).mean().clamp_min(1e-12)
    placing = (field.directions - field.directions.mean(0)).T * (field.RADIUS / lead)
    # A backbone that does not end in a linear layer has its scores as its features.
    project.weight.copy_(placing @ readout.weight if isinstance(readout, nn.Linear) else placing)
    project.bias.copy_(placing @ readout(torch.zeros_like(features[0])))


class _TrainedParts(nn.ModuleList):
    """The parts of a model that one phase trains."""

    def __init__(self, model: SODEF, names: tuple[str, ...]) -> None:
        super().__init__(model.get_submodule(name) for name in names)
        self.requires_grad_()
        self.whole = (model,)  # in a tuple, or it would count as a part


@dataclass(frozen=True)
class HeadObjective(Objective):
    trained: tuple[str, ...]
    loss: HeadLoss
    cached: bool  # a batch holds the backbone's features, and not pixels
    follows_readout: bool = False

    def learners(self, model: nn.Module) -> list[nn.Module]:
        assert isinstance(model, SODEF)
        return [_TrainedParts(model, self.trained if self.cached else (*self.trained, "backbone", "readout"))]

    def losses(self, learner: nn.Module, batch: Batch) -> Iterator[Tensor]:
        assert isinstance(learner, _TrainedParts)
        (model,) = learner.whole
        features = batch.pixels if self.cached else model.backbone(batch.pixels)
        loss = self.loss(model.head, features, batch.labels)
        if model.readout in learner:
            # The backbone's own last layer follows the features without moving them, so that audits can use it.
            loss = loss + functional.cross_entropy(model.readout(features.detach()), batch.labels)
        yield loss

    def backward(self, loss: Tensor) -> None:
        with solving():  # the adjoint method solves an ODE in the backward pass too
            super().backward(loss)

    @torch.no_grad()
    def adjust(self, model: nn.Module, images: ImageSet, final: bool) -> None:
        """Fit the solver's steps to the field as it now is. At the end, also find each class's mean state."""
        assert isinstance(model, SODEF)
        count = max(FITTING_IMAGES, IMAGES_PER_CENTRE * len(model.centres)) if final else FITTING_IMAGES
        sample = images.sample(count, seed=0)
        with evaluating(model):
            features, labels = (sample if self.cached else encode(model.backbone, sample)).batch()
        features = features.to(model.centres)
        if self.follows_readout:
            _follow_readout(model, features)
        states = model.head.project(features)
        model.head.flow.fit(states[torch.linspace(0, len(states) - 1, min(len(states), FITTING_IMAGES)).long()])
        if final:
            for label in labels.unique():
                model.centres[label] = states[labels == label].mean(0)
