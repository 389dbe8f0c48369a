"""A source of gradients for the attacks."""

from dataclasses import dataclass, replace

from seawall.attacks.engine import Attack
from seawall.models.surfaces import Surface


@dataclass(frozen=True)
class Guide:
    """A way to get gradients: a surface, and how to read it."""

    name: str
    surface: Surface
    blurred: bool = False
    draws: int = 1
    jitter: float = 0.0
    doubt: str = ""  # why a figure that leans on this guide cannot be trusted

    def fit(self, attack: Attack) -> Attack:
        return replace(attack, draws=self.draws, jitter=self.jitter, blur=attack.blur * self.blurred)
