"""The ECOC paper's ten attacks (Tables 2 and 3). Each attacks every image, and each is judged on the deployed model."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

from torch import Tensor

from seawall.attacks import losses, presets
from seawall.attacks.engine import Attack, Engine, Keep, Loss, Rows
from seawall.attacks.nearest_error import CarliniWagner
from seawall.auditing.checks import WEAK_PROTOCOL, Check
from seawall.auditing.context import AttackContext
from seawall.models.offered import offered_surfaces
from seawall.models.surfaces import LINEAR, Surface, own_surface
from seawall.threats.l2 import L2
from seawall.threats.threat import Threat

CW = "C&W L2"


@dataclass(frozen=True)
class Column:
    """One attack of the paper's tables."""

    attack: Callable[[int], Attack] | None  # from the number of PGD steps; None for Carlini and Wagner's
    linear: bool = False  # it attacks the model without its tanh or softmax


def _pgd(loss: Loss, keep: Keep) -> Callable[[int], Attack]:
    return partial(presets.pgd, loss, size=1 / 3, keep=keep)


TABLE = {
    "FGSM": Column(lambda steps: presets.FGSM),
    "PGD": Column(_pgd(losses.cross_entropy, Keep.LAST)),
    "PGD-es": Column(_pgd(losses.cross_entropy, Keep.LAST_SUCCESS)),
    "PGD-es+": Column(_pgd(losses.cross_entropy, Keep.LAST_SUCCESS), linear=True),
    "PGD-cw": Column(_pgd(losses.confident_margin, Keep.LAST)),
    "PGD-cw+": Column(_pgd(losses.confident_margin, Keep.LAST), linear=True),
    "PGD-cw-es": Column(_pgd(losses.confident_margin, Keep.LAST_SUCCESS)),
    "PGD-cw-es+": Column(_pgd(losses.confident_margin, Keep.LAST_SUCCESS), linear=True),
    CW: Column(None),
    f"{CW}+": Column(None, linear=True),
}
COLUMNS = tuple(TABLE)


def preset(name: str, steps: int = 200, stop_at_success: bool = True) -> Attack:
    """Stopping at the first success gives the same accuracy as the paper's last success, but another point."""
    attack = TABLE[name].attack
    assert attack, "Carlini and Wagner's attack has its own loop"
    return replace(attack(steps), stop_at_success=stop_at_success)


def paper_threshold(channels: int) -> L2:
    return L2(1.5 if channels == 1 else 1.0)


@dataclass(frozen=True)
class EcocPaper:
    name: ClassVar[str] = "ecoc-paper"
    pgd_steps: int = 200
    carlini_wagner: CarliniWagner = field(default_factory=CarliniWagner)
    attacks: tuple[str, ...] = COLUMNS

    def most_passes(self) -> int:
        """For one image."""
        cw_steps = self.carlini_wagner.steps * self.carlini_wagner.searches
        return sum(
            2 * (preset(name, self.pgd_steps).steps if TABLE[name].attack else cw_steps) for name in self.attacks
        )

    def __call__(self, context: AttackContext, effort: str) -> list[Check]:
        adapter, threat = context.adapter, context.threat
        linear = offered_surfaces(adapter, context.report_failure).get(LINEAR)
        # The paper takes a soft vote's summed probabilities as logits, so a defence's scores are not rescaled.
        deployed = own_surface(adapter.raw if linear else adapter.scores)
        bound = threat if isinstance(threat, L2) else paper_threshold(context.origin.shape[1])
        plan = {name: linear if TABLE[name].linear else deployed for name in self.attacks}
        context.progress.expect(replace(self, attacks=tuple(name for name in plan if plan[name])).most_passes())
        for name, surface in plan.items():
            if surface and not TABLE[name].attack:
                context.run_alone(name, partial(self._nearest, context, surface, bound), bound)
            elif surface:
                context.run_alone(name, partial(self._within_threat, context, surface, name), threat)
        if bound is not threat and any(not TABLE[name].attack for name in plan):
            context.log.add_finding(
                "c&w",
                f"C&W ran at the paper's L2 threshold of {bound.eps:g}. Its errors count towards the robust accuracy "
                "only where they also lie within this audit's threat.",
            )
        return [WEAK_PROTOCOL]

    def _within_threat(self, context: AttackContext, surface: Surface, name: str, rows: Rows) -> Tensor:
        return context.run_engine(preset(name, self.pgd_steps), surface, rows).point

    def _nearest(self, context: AttackContext, surface: Surface, bound: Threat, rows: Rows) -> Tensor:
        def work(engine: Engine) -> dict[str, Tensor]:
            return {"point": self.carlini_wagner.run(engine, surface, rows, bound.eps)}

        return context.recorded(CW, work)["point"]
