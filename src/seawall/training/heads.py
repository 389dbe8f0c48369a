"""How an ODE head is trained: its settings, its phases and their objectives."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from seawall.data.images import ImageSet
from seawall.defences.sodef import stability
from seawall.defences.sodef.model import SODEF, ODEHead
from seawall.runtime.devices import evaluating
from seawall.runtime.errors import InputError, look_up, require_positive
from seawall.training.objectives import Batch
from seawall.training.phase import Phase, encode

FITTING_IMAGES, IMAGES_PER_CENTRE = 256, 20
REGULARISERS = dict.fromkeys(("released", "equation7", "steady-state", "none"))


@dataclass(frozen=True)
class Head:
    field: str = "sine"
    dimension: int = 64
    output: str = "max-distance"
    time: float = 5.0
    solver: str = "fitted"
    regulariser: str = "released"
    penalties: tuple[float, float, float] = (0.2, 10, 10)  # the weights of constraints (3), (4) and (5)
    finetune: bool = False  # the backbone learns along with the head
    head_lr: float = 1e-2
    # Each phase's length, as a share of `epochs`. A backbone that is given skips the first.
    backbone_share: float = 1.0
    projection_share: float = 0.2
    field_share: float = 0.3
    output_share: float = 0.1  # of the released recipe alone, which ends by training a free layer in place of V

    def __post_init__(self) -> None:
        look_up("regulariser", self.regulariser, REGULARISERS)
        require_positive(dimension=self.dimension, time=self.time, head_lr=self.head_lr, field_share=self.field_share)
        if min(self.backbone_share, self.projection_share, self.output_share, *self.penalties) < 0:
            raise InputError("The shares and the penalties must not be negative.")

    def build(self, features: int, classes: int) -> ODEHead:
        return ODEHead(features, classes, self.dimension, self.field, self.output, self.time, self.solver)

    def phases(self, plain: Phase, pretrained: bool, readout_is_new: bool) -> list[Phase]:
        """`plain` is how the backbone would be trained alone."""
        free = ("head.project", *["head.output"] * (self.output == "trainable"))
        first = partial(_cross_entropy, through_flow=self.regulariser == "equation7")
        steps: list[tuple[str, float, tuple[str, ...], HeadLoss]] = [("projection", self.projection_share, free, first)]
        if self.regulariser == "released" and self.field != "none":
            steps[0] = "projection", self.projection_share, free, first if self.finetune else _orthogonally
            steps.append(("field", self.field_share, ("head.flow",), self._regularisers_alone))
            steps.append(("output", self.output_share, ("head.output",), _cross_entropy))
        else:
            steps.append(("field", self.field_share, (*free, "head.flow"), self._jointly))

        if readout_is_new:
            steps.insert(0, ("readout", self.projection_share, ("readout",), _no_loss))

        def lasting(share: float) -> Phase:
            return replace(plain, schedule=replace(plain.schedule, epochs=plain.schedule.epochs * share))

        phases = []
        if self.backbone_share and not pretrained:
            phases.append(replace(lasting(self.backbone_share), name="backbone", part=SODEF.undefended))
        for name, share, trained, loss in (step for step in steps if step[1]):
            phase, cached = lasting(share), not (self.finetune and "head.project" in trained)
            if cached:
                schedule = replace(phase.schedule, lr=self.head_lr, muon_lr=0, weight_decay=0)
                phase = replace(phase, schedule=schedule, encoder=lambda model: model.backbone)
            objective = HeadObjective(trained, loss, cached)
            phases.append(
                replace(
                    phase,
                    name=name,
                    objective=objective,
                    threat=None,
                    adjust=objective.adjust,
                    checked=False,
                    precise=True,
                )
            )
        return [*phases[:-1], replace(phases[-1], checked=True)]

    def _regularisers_alone(self, head: ODEHead, features: Tensor, labels: Tensor) -> Tensor:
        assert head.flow.field is not None
        return stability.released(head.flow.field, head.project(features), self.penalties)

    def _jointly(self, head: ODEHead, features: Tensor, labels: Tensor) -> Tensor:
        start = head.project(features)
        final = head.flow(start)
        loss = functional.cross_entropy(head.output(final), labels)
        if head.flow.field is None or self.regulariser == "none":
            return loss
        if self.regulariser == "steady-state":
            return loss + stability.steady_state(head.flow, final)
        return loss + stability.equation7(head.flow.field, start, self.penalties)


HeadLoss = Callable[[ODEHead, Tensor, Tensor], Tensor]


def _cross_entropy(head: ODEHead, features: Tensor, labels: Tensor, through_flow: bool = True) -> Tensor:
    return functional.cross_entropy(head(features) if through_flow else head.output(head.project(features)), labels)


def _no_loss(head: ODEHead, features: Tensor, labels: Tensor) -> Tensor:
    return features.new_zeros(())


def _orthogonally(head: ODEHead, features: Tensor, labels: Tensor) -> Tensor:
    """On a frozen backbone, the released recipe keeps the projection orthogonal."""
    weight = head.project.weight.detach()
    left, _, right = torch.linalg.svd(weight, full_matrices=False)
    weight.copy_(left @ right)
    return _cross_entropy(head, features, labels, through_flow=False)


class _Selection(nn.ModuleList):
    """The parts of a model that one phase trains."""

    def __init__(self, model: SODEF, names: tuple[str, ...]) -> None:
        super().__init__(model.get_submodule(name) for name in names)
        self.requires_grad_()
        self.whole = (model,)  # in a tuple, or it would count as a part


@dataclass(frozen=True)
class HeadObjective:
    trained: tuple[str, ...]
    loss: HeadLoss
    cached: bool  # a batch holds the backbone's features, and not pixels

    def learners(self, model: nn.Module) -> list[nn.Module]:
        assert isinstance(model, SODEF)
        return [_Selection(model, self.trained + (() if self.cached else ("backbone", "readout")))]

    def losses(self, learner: nn.Module, batch: Batch) -> Iterator[Tensor]:
        assert isinstance(learner, _Selection)
        (model,) = learner.whole
        features = batch.pixels if self.cached else model.backbone(batch.pixels)
        loss = self.loss(model.head, features, batch.labels)
        if model.readout in learner:
            # The backbone's own last layer follows the features without moving them, so that audits can use it.
            loss = loss + functional.cross_entropy(model.readout(features.detach()), batch.labels)
        yield loss

    @torch.no_grad()
    def adjust(self, model: nn.Module, images: ImageSet, final: bool) -> None:
        """Fit the solver's steps to the field as it now is. At the end, also find each class's mean state."""
        assert isinstance(model, SODEF)
        count = max(FITTING_IMAGES, IMAGES_PER_CENTRE * len(model.centres) * final)
        sample = images.sample(count, seed=0)
        with evaluating(model):
            features, labels = (sample if self.cached else encode(model.backbone, sample)).batch()
        states = model.head.project(features.to(model.centres))
        model.head.flow.fit(states[torch.linspace(0, len(states) - 1, min(len(states), FITTING_IMAGES)).long()])
        for label in labels.unique() if final else ():
            model.centres[label] = states[labels == label].mean(0)
