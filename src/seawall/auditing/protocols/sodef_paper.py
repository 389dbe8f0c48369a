"""The SODEF paper's two attacks: FGSM, and PGD with no random start. Each attacks every image."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from torch import Tensor

from seawall.attacks import losses, presets
from seawall.attacks.engine import Attack, Keep, Rows
from seawall.attacks.steps import Fixed
from seawall.auditing.checks import WEAK_PROTOCOL, Check
from seawall.auditing.context import AttackContext
from seawall.models.surfaces import own_surface


def paper_pgd(channels: int, steps: int = 20) -> Attack:
    """The paper's step of 0.1 is a third of its eps on MNIST, and the whole of it on CIFAR."""
    return Attack(losses.cross_entropy, Fixed(1 / 3 if channels == 1 else 1), steps, Keep.LAST)


@dataclass(frozen=True)
class SodefPaper:
    name: ClassVar[str] = "sodef-paper"
    pgd_steps: int = 20

    def __call__(self, context: AttackContext, effort: str) -> list[Check]:
        context.progress.expect(2 * self.pgd_steps)
        for name, attack in ("FGSM", presets.FGSM), ("PGD", paper_pgd(context.origin.shape[1], self.pgd_steps)):
            context.run_alone(name, partial(_attack, context, attack), context.threat)
        return [WEAK_PROTOCOL]


def _attack(context: AttackContext, attack: Attack, rows: Rows) -> Tensor:
    return context.run_engine(attack, own_surface(context.adapter.scores), rows).point
