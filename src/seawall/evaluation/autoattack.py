"""The real AutoAttack (Croce and Hein, 2020), standard version, through our ledger."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn

from seawall.attacks.engine import Rows
from seawall.core.errors import import_extra
from seawall.evaluation.campaign import Campaign
from seawall.evaluation.diagnosis import diagnose
from seawall.evaluation.effort import Effort

ATTACKS = {"apgd-ce": "APGD-CE", "apgd-t": "APGD-T", "fab-t": "FAB-T", "square": "Square"}
BATCH_SIZE = 250
PASSES_PER_SURVIVOR = 9_800
FEWEST_CLASSES_FOR_DLR = 4


class _OutOfTime(Exception):
    pass


class _Model(nn.Module):
    """The model's own scores. AutoAttack has no time limit, so the model is where it gets stopped."""

    def __init__(self, campaign: Campaign) -> None:
        super().__init__()
        self.campaign = campaign

    def forward(self, pixels: Tensor) -> Tensor:
        if self.campaign.out_of_time():
            raise _OutOfTime
        subject = self.campaign.subject
        scores = subject.raw(pixels)
        return scores if scores.shape[1] > 1 else subject.rescale(scores)


@dataclass(frozen=True)
class AutoAttack:
    name: ClassVar[str] = "autoattack"
    separately: bool = False  # each attack takes every image, and not only the survivors of the one before
    iterations: int = 100
    queries: int = 5000

    def __call__(self, campaign: Campaign, effort: Effort) -> None:
        ledger, peer = campaign.ledger, self._peer(campaign)
        campaign.passes_per_image = PASSES_PER_SURVIVOR
        for key, name in ATTACKS.items():
            if key == "apgd-t" and campaign.subject.classes < FEWEST_CLASSES_FOR_DLR:
                campaign.record.find("dlr", "APGD-T was left out, because its loss needs four classes.")
                continue
            peer.attacks_to_run = [key]
            attack = partial(self._attack, campaign, peer)
            if self.separately:
                campaign.run_alone(name, attack, ledger.threat)
            elif len(images := campaign.open_images()):
                with campaign.stage(name):
                    ledger.submit(images, attack(Rows(ledger.origin[images], ledger.labels[images])))
        if campaign.subject.offered() or (ledger.open.any() and diagnose(campaign).symptoms.keys() - {"damaged"}):
            words = "This model may mask its gradients, and then AutoAttack overrates it."
            campaign.record.find("protocol", f"{words} Publish the default protocol's figure.", doubt=True)

    def _peer(self, campaign: Campaign) -> Any:
        threat, subject = campaign.ledger.threat, campaign.subject
        peer = import_extra("pyautoattack").AutoAttack(
            _Model(campaign).eval(),
            eps=threat.eps,
            norm=threat.norm.capitalize(),
            seed=campaign.seed,
            device=subject.device,
        )
        peer.apgd_targeted.n_target_classes = peer.fab.n_target_classes = min(9, subject.classes - 1)
        peer.apgd.n_iter = peer.apgd_targeted.n_iter = peer.fab.n_iter = self.iterations
        peer.square.n_queries = self.queries
        return peer

    def _attack(self, campaign: Campaign, peer: Any, rows: Rows) -> Tensor:
        points, size = (
            rows.origin.clone(),
            max(1, (campaign.subject.calling.batch_size or BATCH_SIZE) >> campaign.subject.halvings),
        )
        with suppress(_OutOfTime):
            for first in range(0, len(points), size):
                part = slice(first, first + size)
                points[part] = peer.run_standard_evaluation(points[part].float(), rows.labels[part], batch_size=size)[0]
        # Its points can overshoot the bound by a rounding error.
        threat = campaign.ledger.threat
        outside = ~threat.contains(rows.origin, points)
        points[outside] = threat.project(rows.origin, points)[outside]
        return points
