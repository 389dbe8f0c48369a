"""The audit's own protocol: spend the budget where it can still change the answer."""

from dataclasses import replace

import torch

from seawall.attacks import losses
from seawall.attacks.engine import Attack, Rows
from seawall.attacks.random_search import Square
from seawall.attacks.steps import Cosine, EightBit
from seawall.auditing.context import AttackContext
from seawall.auditing.guide import Guide
from seawall.auditing.search.allocator import allocate, first_attack
from seawall.auditing.search.effort import Effort
from seawall.auditing.unmasking.diagnosis import OWN, Diagnosis, diagnose, own_guide, stand_in_guide
from seawall.models.scores import lead
from seawall.models.surfaces import own_surface

PROBES = "probes"
CONTROL_IMAGES, CONTROL_QUERIES = 4, 20
# Black-box queries on every standing image, once the gradients are known to fail.
ESCALATED_QUERIES = 1200


class Search:
    def __init__(self, context: AttackContext, effort: Effort) -> None:
        self.context, self.effort, self.ledger = context, effort, context.ledger
        self.guides = [own_guide(context)]

    def run(self) -> None:
        context, own = self.context, self.guides[0]
        try:
            first_attack(context, own, self.effort)
        except torch.OutOfMemoryError:
            raise
        except (TypeError, RuntimeError):
            pass  # the probes will report a model that cannot be differentiated
        if self._unfinished():
            with context.stage(PROBES):
                diagnosis = diagnose(context)
                usable = diagnosis.differentiable and context.scores == context.adapter.scores
                guides = [own] * usable + diagnosis.guides + diagnosis.surrogates
                if (
                    diagnosis.symptoms.keys() - {"damaged"}
                    and not context.randomised
                    and all(guide.jitter for guide in diagnosis.guides)
                ):
                    guides.append(stand_in_guide(context))
            self.guides = allocate(context, guides or [own], self.effort)
            if self._check_gradients(diagnosis) and self._unfinished():
                with context.stage("black-box search"):
                    context.run(
                        Attack(losses.margin, Square(), ESCALATED_QUERIES), self._blind(), context.open_images()
                    )
        with context.stage("rounding to 8 bits"):
            self._polish()

    def _unfinished(self) -> bool:
        return bool(self.ledger.open.any()) and not self.context.out_of_time()

    def _check_gradients(self, diagnosis: Diagnosis) -> bool:
        """Report what the probes found, and test the best guide by its results. Returns whether it misleads."""
        record, best = self.context.record, self.guides[0]
        symptoms = dict(diagnosis.symptoms)
        if damaged := symptoms.pop("damaged", ""):
            record.find("damaged", f"{damaged} Those entries were taken as zero.")
        if not symptoms and best.name != OWN and not self.context.adapter.offered():
            symptoms["weak"] = "The model's own gradients are a poor guide: another gave far stronger attacks."
        for kind, words in symptoms.items():
            cured = best.name != OWN
            remedy = f"The attacks were guided by {best.name}." if cured else "No better guide was found."
            record.find(kind, f"{words} {remedy}", doubt=not cured)
        if best.doubt and symptoms:
            record.find("guide", best.doubt, doubt=True)
        misled = bool(symptoms) and (best.name == OWN or bool(best.doubt))
        if self._unfinished():
            with self.context.stage(PROBES):
                misled |= self._survives_any_change()
                misled |= self._loses_to_black_box()
        return misled

    def _survives_any_change(self) -> bool:
        """Any image can be turned into another, so an attack with no bound that fails is broken."""
        context, ledger = self.context, self.ledger
        images = context.open_images()[:CONTROL_IMAGES]
        count = len(images)
        engine = replace(context.engine(), threat=ledger.threat.whole_box(ledger.origin[0].numel()))
        for restart in False, True, True:
            for guide in self.guides:
                attack = Attack(losses.margin, Cosine(0.3, random_start=restart), 20, blur=1.5)
                rows = Rows(ledger.origin[images], ledger.labels[images])
                images = images[engine.run(guide.fit(attack), guide.surface, rows).gap > 0]
                if not len(images) or context.out_of_time():
                    return False
        words = f"{len(images)} of {count} probed images survived an attack that could change them at will."
        context.record.find("unbounded", f"{words} The attacks are failing, not the model succeeding.", doubt=True)
        return True

    def _loses_to_black_box(self) -> bool:
        """A short blind search should never get as far as a gradient does."""
        images = self.context.open_images()[:CONTROL_IMAGES]
        by_gradient = self.ledger.gap[images]
        blind = self.context.run(Attack(losses.margin, Square(), CONTROL_QUERIES), self._blind(), images).gap
        clean = lead(self.context.clean[images], self.ledger.labels[images])
        ahead = int((by_gradient.minimum(clean) - blind > 0.05 * clean + self.ledger.depth).sum())
        if beaten := ahead > len(images) / 2:
            words = (
                f"A short black-box search got further than the gradients on {ahead} of {len(images)} probed images."
            )
            self.context.record.find("black box", f"{words} Black-box search was given more time.", doubt=True)
        return beaten

    def _blind(self) -> Guide:
        return replace(own_guide(self.context), surface=own_surface(self.context.scores))

    def _polish(self) -> None:
        """Push the breaks that need float pixels a little further, on the 8-bit grid."""
        ledger, guide = self.ledger, self.guides[0]
        images = (ledger.wanted & ~ledger.standing & ~ledger.eight_bit).nonzero()[:, 0]
        origin = ledger.origin[images]
        if len(images):
            start = ledger.threat.snap(origin, ledger.point[images])
            possible = ledger.threat.contains(origin, start) & (start != origin).flatten(1).any(1)
            images, origin, start = images[possible], origin[possible], start[possible]
        if len(images):
            attack = guide.fit(Attack(losses.margin, EightBit(Cosine(0.5)), 5, blur=0.3))
            point, gap = self.context.engine().run(
                attack, guide.surface, Rows(origin, ledger.labels[images], start=start)
            )
            ledger.upgrade(images[gap < 0], point[gap < 0])
