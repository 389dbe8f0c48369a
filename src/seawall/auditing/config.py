"""What an audit runs, and on which models."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from seawall.auditing.protocols.catalogue import Protocol
from seawall.auditing.protocols.outside import OutsideAttack
from seawall.auditing.question import Question
from seawall.runtime.ranks import ALONE, Ranks
from seawall.threats.threat import Threat


@dataclass(frozen=True, kw_only=True)
class AuditConfig:
    threats: list[Threat]  # from the smallest radius up
    bounded: bool = True  # otherwise there is no eps, and the one threat reaches every image
    question: Question = field(default_factory=Question)
    protocol: Protocol
    effort: str
    seed: int
    attacks: dict[str, OutsideAttack] = field(default_factory=dict)  # the user's own, by the name of their stage
    proofs: bool = True
    prove: float = 0.0  # the seconds of proof search for each image, over all the radii
    ranks: Ranks = ALONE
    # Gives a point for each of these images within a threat: the counterexamples of the model's backbone.
    transferred: Callable[[Tensor, Threat], Tensor] | None = None
