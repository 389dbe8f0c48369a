"""The models of one audit."""

from dataclasses import dataclass, field

from seawall.models.adapter import ModelAdapter
from seawall.models.behaviour import Behaviour


@dataclass(frozen=True)
class Models:
    adapter: ModelAdapter
    behaviour: Behaviour
    surrogates: list[ModelAdapter] = field(default_factory=list)
