"""The real AutoAttack (Croce and Hein, 2020), standard version, through our ledger."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn

from seawall.attacks.engine import Rows
from seawall.auditing.context import AttackContext
from seawall.auditing.search.effort import Effort
from seawall.auditing.unmasking.diagnosis import diagnose
from seawall.runtime.errors import import_extra

ATTACKS = {"apgd-ce": "APGD-CE", "apgd-t": "APGD-T", "fab-t": "FAB-T", "square": "Square"}
BATCH_SIZE = 250
PASSES_PER_SURVIVOR = 9_800
FEWEST_CLASSES_FOR_DLR = 4


class _OutOfTime(Exception):
    pass


class _Model(nn.Module):
    """The model's own scores. AutoAttack has no time limit, so the model is where it gets stopped."""

    def __init__(self, context: AttackContext) -> None:
        super().__init__()
        self.context = context

    def forward(self, pixels: Tensor) -> Tensor:
        if self.context.out_of_time():
            raise _OutOfTime
        adapter = self.context.adapter
        scores = adapter.raw(pixels)
        return scores if scores.shape[1] > 1 else adapter.rescale(scores)


@dataclass(frozen=True)
class AutoAttack:
    name: ClassVar[str] = "autoattack"
    separately: bool = False  # each attack takes every image, and not only the survivors of the one before
    iterations: int = 100
    queries: int = 5000

    def __call__(self, context: AttackContext, effort: Effort) -> None:
        ledger, peer = context.ledger, self._peer(context)
        context.passes_per_image = PASSES_PER_SURVIVOR
        for key, name in ATTACKS.items():
            if key == "apgd-t" and context.adapter.classes < FEWEST_CLASSES_FOR_DLR:
                context.record.find("dlr", "APGD-T was left out, because its loss needs four classes.")
                continue
            peer.attacks_to_run = [key]
            attack = partial(self._attack, context, peer)
            if self.separately:
                context.run_alone(name, attack, ledger.threat)
            elif len(images := context.open_images()):
                with context.stage(name):
                    ledger.submit(images, attack(Rows(ledger.origin[images], ledger.labels[images])))
        if context.adapter.offered() or (ledger.open.any() and diagnose(context).symptoms.keys() - {"damaged"}):
            words = "This model may mask its gradients, and then AutoAttack overrates it."
            context.record.find("protocol", f"{words} Publish the default protocol's figure.", doubt=True)

    def _peer(self, context: AttackContext) -> Any:
        threat, adapter = context.ledger.threat, context.adapter
        peer = import_extra("pyautoattack").AutoAttack(
            _Model(context).eval(),
            eps=threat.eps,
            norm=threat.norm.capitalize(),
            seed=context.seed,
            device=adapter.device,
        )
        peer.apgd_targeted.n_target_classes = peer.fab.n_target_classes = min(9, adapter.classes - 1)
        peer.apgd.n_iter = peer.apgd_targeted.n_iter = peer.fab.n_iter = self.iterations
        peer.square.n_queries = self.queries
        return peer

    def _attack(self, context: AttackContext, peer: Any, rows: Rows) -> Tensor:
        points, size = (
            rows.origin.clone(),
            max(1, (context.adapter.calling.batch_size or BATCH_SIZE) >> context.adapter.halvings),
        )
        with suppress(_OutOfTime):
            for first in range(0, len(points), size):
                part = slice(first, first + size)
                points[part] = peer.run_standard_evaluation(points[part].float(), rows.labels[part], batch_size=size)[0]
        # Its points can overshoot the bound by a rounding error.
        threat = context.ledger.threat
        outside = ~threat.contains(rows.origin, points)
        points[outside] = threat.project(rows.origin, points)[outside]
        return points
