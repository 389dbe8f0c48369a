"""The audit's own protocol: spend the budget where it can still change the answer."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from seawall.attacks import losses
from seawall.attacks.engine import Attack, Rows
from seawall.attacks.random_search import Square
from seawall.attacks.steps import Cosine, EightBit
from seawall.core.surface import lead, own_surface
from seawall.evaluation.campaign import Campaign, Guide
from seawall.evaluation.diagnosis import OWN, Diagnosis, diagnose, own_guide, stand_in_guide
from seawall.evaluation.effort import ROUGH, Effort, Round
from seawall.evaluation.pairs import Pairs, way_left

SURVEY, PROBES, BLACK_BOX = "untargeted margin", "probes", "black-box search"
SURVEY_BLUR = 1.5
TRIAL_IMAGES = 16
# A model is rough if the targeted attacks break this share of what the survey left.
ROUGH_SHARE = 0.05
CONTROL_IMAGES, CONTROL_QUERIES = 4, 20
# Black-box queries on every standing image, once the gradients are known to fail.
ESCALATED_QUERIES = 20


class Search:
    def __init__(self, campaign: Campaign, effort: Effort) -> None:
        self.campaign, self.effort, self.ledger = campaign, effort, campaign.ledger
        self.survey = Attack(losses.margin, Cosine(1.0), effort.survey_steps, blur=SURVEY_BLUR)
        self.guides = [own_guide(campaign)]

    def run(self) -> None:
        campaign = self.campaign
        with campaign.stage(SURVEY):
            self._open()
        if self._unfinished():
            with campaign.stage(PROBES):
                diagnosis = diagnose(campaign)
            self._choose_guides(diagnosis)
            misled = self._check_gradients(diagnosis)
            self._pursue_targets()
            self._search_black_box(misled)
        with campaign.stage("rounding to 8 bits"):
            self._polish()

    def _unfinished(self) -> bool:
        return bool(self.ledger.open.any()) and not self.campaign.out_of_time()

    def _open(self) -> None:
        """The plain attack comes before any probe: on an undefended model it leaves nothing to probe."""
        images = self.campaign.open_images()
        try:
            self.campaign.run(self.survey, self.guides[0], images)
            if 0 < len(self.campaign.open_images()) <= len(images) / 8:
                Pairs(self.campaign, targets=5).attack(Round(SURVEY, 6, pairs=5, within=1), self.guides[0])
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError):
            return  # the model refuses to be differentiated, which the probes will report

    def _way_left(self, images: Tensor, gap: Tensor | None = None) -> Tensor:
        clean = lead(self.campaign.clean[images], self.ledger.labels[images])
        return way_left(self.ledger.gap[images] if gap is None else gap, clean)

    def _nearest(self, count: int) -> Tensor:
        images = self.campaign.open_images()
        return images[self._way_left(images).argsort(stable=True)[:count]]

    def _trial(self, guide: Guide, images: Tensor, results: dict[Guide, float]) -> None:
        """Score a guide by the share of the clean lead that it leaves. It attacks broken images too, to be fair."""
        ledger = self.ledger
        attack = guide.fit(self.survey)
        outcome = self.campaign.engine().run(attack, guide.surface, Rows(ledger.origin[images], ledger.labels[images]))
        ledger.note(images, *outcome)
        clean = lead(self.campaign.clean[images], ledger.labels[images])
        results[guide] = float((outcome.gap / clean).nan_to_num(1).clamp(0, 1).mean())

    def _choose_guides(self, diagnosis: Diagnosis) -> None:
        campaign, own = self.campaign, self.guides[0]
        # Every other near miss, and so on: the trial needs images that leave room to tell the guides apart.
        images = self._nearest(len(campaign.open_images()))
        images = images[:: min(3, max(1, len(images) // TRIAL_IMAGES))][: max(TRIAL_IMAGES, len(images) // 10)]
        results: dict[Guide, float] = {}
        usable = diagnosis.differentiable and campaign.scores == campaign.subject.scores
        with campaign.stage("compare guides"):
            for guide in [own] * usable + diagnosis.guides + diagnosis.surrogates:
                self._trial(guide, images, results)
            helped = any(
                results[guide] < results.get(own, 1.0) - 0.01 for guide in diagnosis.guides if not guide.jitter
            )
            if not results or (diagnosis.symptoms.keys() - {"damaged"} and not helped and not campaign.randomised):
                self._trial(stand_in_guide(campaign), images, results)
            best = min(results, key=results.__getitem__)
            self._trial(blurred := replace(best, blurred=True), images, results)
        ranked = sorted(results, key=results.__getitem__)
        rivals = [guide for guide in ranked if guide not in (best, blurred) and results[guide] < results[best] + 0.15]
        self.guides = [*(guide for guide in ranked if guide in (best, blurred)), *rivals][: self.effort.guides]
        self.gain = results.get(own, 1.0) - results[best]
        for guide in dict.fromkeys([*self.guides, *diagnosis.surrogates]):
            if guide != own and (guide is self.guides[0] or guide in diagnosis.surrogates or self.effort.restarts):
                with campaign.stage(SURVEY if guide.name == OWN else f"{SURVEY}: {guide.name}"):
                    everyone = guide is self.guides[0] or guide in diagnosis.surrogates
                    chosen = self._nearest(math.ceil(len(campaign.open_images()) * (1 if everyone else 0.4)))
                    campaign.run(self.survey, guide, chosen[~torch.isin(chosen, images)])

    def _check_gradients(self, diagnosis: Diagnosis) -> bool:
        """Report what the probes found, and test the best guide by its results. Returns whether it misleads."""
        record, best = self.campaign.record, self.guides[0]
        symptoms = dict(diagnosis.symptoms)
        if damaged := symptoms.pop("damaged", ""):
            record.find("damaged", f"{damaged} Those entries were taken as zero.")
        if not symptoms and best.name != OWN and self.gain > 0.1 and not self.campaign.subject.offered():
            symptoms["weak"] = "The model's own gradients are a poor guide: another gave far stronger attacks."
        for kind, words in symptoms.items():
            cured = best.name != OWN
            remedy = f"The attacks were guided by {best.name}." if cured else "No better guide was found."
            record.find(kind, f"{words} {remedy}", doubt=not cured)
        if best.doubt and symptoms:
            record.find("guide", best.doubt, doubt=True)
        misled = bool(symptoms) and (best.name == OWN or bool(best.doubt))
        if self._unfinished():
            with self.campaign.stage(PROBES):
                misled |= self._survives_any_change()
                misled |= self._loses_to_black_box()
        return misled

    def _survives_any_change(self) -> bool:
        """Any image can be turned into another, so an attack with no bound that fails is broken."""
        campaign, ledger = self.campaign, self.ledger
        images = campaign.open_images()[:CONTROL_IMAGES]
        count = len(images)
        engine = replace(campaign.engine(), threat=ledger.threat.whole_box(ledger.origin[0].numel()))
        for restart in False, True, True:
            for guide in self.guides:
                attack = Attack(losses.margin, Cosine(0.3, random_start=restart), 20, blur=SURVEY_BLUR)
                rows = Rows(ledger.origin[images], ledger.labels[images])
                images = images[engine.run(guide.fit(attack), guide.surface, rows).gap > 0]
                if not len(images) or campaign.out_of_time():
                    return False
        words = f"{len(images)} of {count} probed images survived an attack that could change them at will."
        campaign.record.find("unbounded", f"{words} The attacks are failing, not the model succeeding.", doubt=True)
        return True

    def _loses_to_black_box(self) -> bool:
        """A short blind search should never get as far as a gradient does."""
        images = self._nearest(CONTROL_IMAGES)
        by_gradient = self.ledger.gap[images]
        blind = self.campaign.run(Attack(losses.margin, Square(), CONTROL_QUERIES), self._blind(), images).gap
        clean = lead(self.campaign.clean[images], self.ledger.labels[images])
        ahead = int((by_gradient.minimum(clean) - blind > 0.05 * clean + self.ledger.depth).sum())
        if beaten := ahead > len(images) / 2:
            words = (
                f"A short black-box search got further than the gradients on {ahead} of {len(images)} probed images."
            )
            self.campaign.record.find("black box", f"{words} Black-box search was given more time.", doubt=True)
        return beaten

    def _blind(self) -> Guide:
        return replace(own_guide(self.campaign), surface=own_surface(self.campaign.scores))

    def _pursue_targets(self) -> None:
        if not self._unfinished():
            return
        with self.campaign.stage(self.effort.rounds[0].name):
            pairs = Pairs(self.campaign, self.effort.targets)
        standing = int(self.ledger.standing.sum())
        broke = self._play(pairs, self.effort.rounds)
        # Where the last attacks broke many, the ranking of the rest says little: attack widely until that stops paying.
        queue = deque((rough, broke, standing) for rough in self.effort.rough)
        while queue:
            rough, broke, standing = queue.popleft()
            if broke >= max(2, ROUGH_SHARE * standing):
                pairs_each, standing = rough.pairs * min(1, 4 * broke / standing), int(self.ledger.standing.sum())
                queue.append((rough, self._play(pairs, [replace(rough, pairs=pairs_each)]), standing))
        for repeat in range(self.effort.most_repeats):
            if not self._play(pairs, self.effort.restarts, repeat):
                break

    def _play(self, pairs: Pairs, rounds: Sequence[Round], turn: int = 0) -> int:
        """Returns how many images the rounds broke. Each turn moves on to the next guide."""
        standing = int(self.ledger.standing.sum())
        for round_ in rounds:
            guides = self.guides
            if round_.name == ROUGH:
                guides = [guide for guide in guides if guide.blurred] or guides
            if self._unfinished():
                with self.campaign.stage(round_.name):
                    pairs.attack(round_, guides[(round_.guide + turn) % len(guides)])
        return standing - int(self.ledger.standing.sum())

    def _search_black_box(self, misled: bool) -> None:
        """Square, from the nearest misses. It goes on, with twice the images and queries, while it breaks any."""
        campaign, effort = self.campaign, self.effort
        before = int(self.ledger.standing.sum())
        if misled and self._unfinished():
            with campaign.stage(BLACK_BOX):
                attack = Attack(losses.margin, Square(), ESCALATED_QUERIES * max(effort.queries, 25))
                campaign.run(attack, self._blind(), campaign.open_images())
        for scale in (1, 2, 4) if effort.queries else ():
            standing = int(self.ledger.standing.sum())
            if not self._unfinished():
                break
            with campaign.stage(BLACK_BOX):
                images = self._nearest(max(2, math.ceil(scale * effort.queried * standing)))
                images = images[self._way_left(images) < 0.1 * scale]
                attack = Attack(losses.margin, Square(area=0.1), scale * effort.queries)
                campaign.run(attack, self._blind(), images, start=self.ledger.point[images])
            if int(self.ledger.standing.sum()) == standing:
                break
        if (broke := before - int(self.ledger.standing.sum())) > max(2, 0.02 * len(self.ledger.labels)):
            words = f"Black-box search broke {broke} images that the gradient attacks missed, so more may be breakable."
            campaign.record.find("black box", words, doubt=True)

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
            point, gap = self.campaign.engine().run(
                attack, guide.surface, Rows(origin, ledger.labels[images], start=start)
            )
            ledger.upgrade(images[gap < 0], point[gap < 0])
