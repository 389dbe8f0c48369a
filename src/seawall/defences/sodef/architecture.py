"""An ODE head's settings, the model that they describe, and the phases that train it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from torch import nn

from seawall.defences.sodef import objectives
from seawall.defences.sodef.model import SODEF, ODEHead
from seawall.defences.sodef.objectives import HeadLoss, HeadObjective
from seawall.runtime.errors import InputError, look_up, require_positive
from seawall.training.architecture import Architecture
from seawall.training.networks import Networks
from seawall.training.phase import Phase
from seawall.training.settings import require_at_most

REGULARISERS = dict.fromkeys(("released", "gathering", "equation7", "steady-state", "none"))
MOST_DIMENSIONS, LONGEST_TIME = 32_768, 1_000


class _Stage(NamedTuple):
    name: str
    share: float  # of `epochs`
    trained: tuple[str, ...]  # submodules of the model
    loss: HeadLoss


@dataclass(frozen=True)
class HeadOnBackbone(Architecture):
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
    kind = "ode-head"
    tunes_backbone = False

    def __post_init__(self) -> None:
        look_up("regulariser", self.regulariser, REGULARISERS)
        require_positive(dimension=self.dimension, time=self.time, head_lr=self.head_lr, field_share=self.field_share)
        require_at_most(MOST_DIMENSIONS, dimension=self.dimension)
        require_at_most(LONGEST_TIME, time=self.time)
        if min(self.backbone_share, self.projection_share, self.output_share, *self.penalties) < 0:
            raise InputError("The shares and the penalties must not be negative.")
        if self._needs_no_regulariser:
            require_positive(output_share=self.output_share)

    def build(self, networks: Networks) -> nn.Module:
        parts, classes = networks.parts(), networks.classes
        readout = parts.last if parts.classes == classes else nn.Linear(parts.features, classes)
        head = ODEHead(parts.features, classes, self.dimension, self.field, self.output, self.time, self.solver)
        return SODEF(parts.body, readout, head)

    def phases(self, plain: Phase, classes: int, backbone_classes: int | None) -> list[Phase]:
        phases, stages = [], self._stages()
        if backbone_classes is None and self.backbone_share:
            phases.append(replace(_lasting(plain, self.backbone_share), name="backbone", part=SODEF.undefended))
        if backbone_classes not in (None, classes):
            stages.insert(0, _Stage("readout", self.projection_share, ("readout",), objectives.no_loss))
        phases += [self._phase(plain, stage) for stage in stages if stage.share]
        return [*phases[:-1], replace(phases[-1], checked=True)]

    @property
    def _as_released(self) -> bool:
        return self.regulariser == "released" and self.field != "none"

    @property
    def _needs_no_regulariser(self) -> bool:
        """The attractor is stable as it is built."""
        return self._as_released and self.field == "attractor"

    @property
    def _follows_readout(self) -> bool:
        """A map that learnt from clean features would undo a backbone's robustness."""
        return self._needs_no_regulariser and not self.finetune

    def _stages(self) -> list[_Stage]:
        free = ("head.project", "head.output") if self.output == "trainable" else ("head.project",)
        if self._as_released:
            first = objectives.without_flow if self.finetune else objectives.without_flow_orthogonally
            regularisers = partial(objectives.regularisers_alone, penalties=self.penalties)
            return [
                _Stage("projection", 0 if self._follows_readout else self.projection_share, free, first),
                _Stage("field", 0 if self._needs_no_regulariser else self.field_share, ("head.flow",), regularisers),
                _Stage("output", self.output_share, ("head.output",), objectives.cross_entropy),
            ]
        first = objectives.cross_entropy if self.regulariser == "equation7" else objectives.without_flow
        jointly = partial(objectives.jointly, regulariser=self.regulariser, penalties=self.penalties)
        if self.regulariser == "gathering" and self.field != "none":
            jointly = partial(objectives.gathering, penalties=self.penalties)
        return [
            _Stage("projection", self.projection_share, free, first),
            _Stage("field", self.field_share, (*free, "head.flow"), jointly),
        ]

    def _phase(self, plain: Phase, stage: _Stage) -> Phase:
        phase, cached = _lasting(plain, stage.share), not (self.finetune and "head.project" in stage.trained)
        if cached:
            schedule = replace(phase.schedule, lr=self.head_lr, muon_lr=0, weight_decay=0)
            phase = replace(phase, schedule=schedule, encoder=lambda model: model.backbone)
        objective = HeadObjective(stage.trained, stage.loss, cached, self._follows_readout)
        return replace(
            phase,
            name=stage.name,
            objective=objective,
            threat=None,
            adjust=objective.adjust,
            checked=False,
            precise=True,
        )

    def unused_settings(self, phases: Sequence[Phase]) -> set[str]:
        unused = {"shared_order"}
        if all(phase.encoder for phase in phases):
            unused |= {"lr", "muon_lr", "weight_decay"}
        if not any(phase.encoder for phase in phases):
            unused.add("head_lr")
        if self.backbone_share and isinstance(phases[0].objective, HeadObjective):
            unused.add("backbone_share")  # the backbone was given
        if self.finetune and self._as_released and not self.projection_share:
            unused.add("finetune")
        if not self._as_released:
            unused.add("output_share")
        if self.field == "none" or self.regulariser not in ("released", "gathering", "equation7"):
            unused.add("penalties")
        if self._needs_no_regulariser:
            unused |= {"penalties", "field_share"}
        if self._follows_readout and sum(isinstance(phase.objective, HeadObjective) for phase in phases) == 1:
            unused.add("projection_share")
        if self.field == "none":
            unused |= {"time", "solver"} if self.regulariser == "none" else {"time", "solver", "regulariser"}
        return unused


def _lasting(plain: Phase, share: float) -> Phase:
    return replace(plain, schedule=replace(plain.schedule, epochs=plain.schedule.epochs * share))
