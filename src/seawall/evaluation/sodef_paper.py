"""The SODEF paper's two attacks: FGSM, and PGD with no random start. Each attacks every image."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from torch import Tensor

from seawall.attacks import losses, presets
from seawall.attacks.engine import Attack, Keep, Rows
from seawall.attacks.steps import Fixed
from seawall.core.surface import own_surface
from seawall.evaluation.campaign import Campaign
from seawall.evaluation.effort import Effort


def paper_pgd(channels: int, steps: int = 20) -> Attack:
    """The paper's step of 0.1 is a third of its eps on MNIST, and the whole of it on CIFAR."""
    return Attack(losses.cross_entropy, Fixed(1 / 3 if channels == 1 else 1), steps, Keep.LAST)


@dataclass(frozen=True)
class SodefPaper:
    name: ClassVar[str] = "sodef-paper"
    pgd_steps: int = 20

    def __call__(self, campaign: Campaign, effort: Effort) -> None:
        campaign.passes_per_image = 2 * self.pgd_steps
        for name, attack in ("FGSM", presets.FGSM), ("PGD", paper_pgd(campaign.ledger.origin.shape[1], self.pgd_steps)):
            campaign.run_alone(name, partial(_climb, campaign, attack), campaign.ledger.threat)


def _climb(campaign: Campaign, attack: Attack, rows: Rows) -> Tensor:
    return campaign.engine().run(attack, own_surface(campaign.subject.scores), rows).point
