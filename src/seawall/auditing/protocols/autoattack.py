"""The real AutoAttack (Croce and Hein, 2020), standard version, through our ledger."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from torch import Tensor

from seawall.attacks.engine import Rows
from seawall.auditing import checks, controls
from seawall.auditing.checks import Check, verdict
from seawall.auditing.context import AttackContext
from seawall.auditing.protocols.outside import PlainModule, run_outside
from seawall.auditing.unmasking.diagnosis import choose_probes, examine, own_guide
from seawall.models.offered import offered_surfaces
from seawall.runtime.errors import InputError, import_extra

ATTACKS = {"apgd-ce": "APGD-CE", "apgd-t": "APGD-T", "fab-t": "FAB-T", "square": "Square"}
BATCH_SIZE = 250
PASSES_PER_SURVIVOR = 9_800
FEWEST_CLASSES_FOR_DLR = 4
NORMS = "Linf", "L2", "L1"
USE_THE_DEFAULT = "AutoAttack overrates such a model. Publish the default protocol's figure."


@dataclass(frozen=True)
class AutoAttack:
    name: ClassVar[str] = "autoattack"
    separately: bool = False  # each attack takes every image, and not only the survivors of the one before
    iterations: int = 100
    queries: int = 5000

    def __call__(self, context: AttackContext, effort: str) -> list[Check]:
        peer, broke = self._peer(context), {}
        context.progress.expect(PASSES_PER_SURVIVOR)
        for key, name in ATTACKS.items():
            if key == "apgd-t" and context.adapter.classes < FEWEST_CLASSES_FOR_DLR:
                context.log.add_finding("dlr", "APGD-T was left out, because its loss needs four classes.")
                continue
            peer.attacks_to_run, images = [key], context.open_images()
            attack = partial(self._attack, context, peer)
            if self.separately:
                context.run_alone(name, attack, context.threat)
            elif len(images):
                with context.stage(name):
                    context.submit(images, attack(Rows(context.origin[images], context.labels[images])))
            broke[key] = len(images) - len(context.open_images())
        return _checks(context, broke["square"]) if context.is_unfinished() else []

    def _peer(self, context: AttackContext) -> Any:
        adapter = context.adapter
        if context.threat.title not in NORMS:
            raise InputError(f"AutoAttack has no attacks in the norm {context.threat.title}. Use the default protocol.")
        peer = import_extra("pyautoattack").AutoAttack(
            PlainModule(context, adapter.raw if adapter.outputs > 1 else adapter.scores),
            eps=context.threat.eps,
            norm=context.threat.title,
            seed=context.seed,
            device=adapter.device,
        )
        peer.apgd_targeted.n_target_classes = peer.fab.n_target_classes = min(9, adapter.classes - 1)
        peer.apgd.n_iter = peer.apgd_targeted.n_iter = peer.fab.n_iter = self.iterations
        peer.square.n_queries = self.queries
        return peer

    def _attack(self, context: AttackContext, peer: Any, rows: Rows) -> Tensor:
        def attack(images: Tensor, labels: Tensor) -> Any:
            return peer.run_standard_evaluation(images.float(), labels, batch_size=len(labels))[0]

        size = max(1, (context.adapter.options.batch_size or BATCH_SIZE) >> context.adapter.halvings)
        return run_outside(context, peer.attacks_to_run[0], attack, rows, size)


def _checks(context: AttackContext, broken_by_square: int) -> list[Check]:
    own, adapter = own_guide(context), context.adapter
    _, symptom = examine(context, choose_probes(context), own)
    unsuited = {
        "The model is randomised.": context.behaviour.randomised,
        "The model offers guides of its own, and so may mask its gradients.": offered_surfaces(
            adapter, context.report_failure
        ),
        "The model gives probabilities, which saturate.": adapter.format.probabilities and adapter.outputs > 1,
    }
    reason = next((words for words, applies in unsuited.items() if applies), "")
    by_square = f"Square broke {broken_by_square} images that the gradient attacks had left."
    return [
        verdict(
            checks.FULL_PROTOCOL, not reason, f"{reason} {USE_THE_DEFAULT}" if reason else "AutoAttack suits the model."
        ),
        verdict(checks.GRADIENTS, not symptom, f"{symptom} {USE_THE_DEFAULT}" if symptom else "They pass the probes."),
        controls.large_budget(context, [own]),
        verdict(checks.GRADIENT_FREE, broken_by_square <= max(2, 0.02 * len(context.labels)), by_square),
    ]
