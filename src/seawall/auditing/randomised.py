"""The audit of a model that draws random numbers. Its figure is the expected accuracy under attack.

One lucky draw is no break. So every image is attacked to the end, each keeps the point at which the model is least
often right, and the figure comes from draws that the search never saw.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from seawall.attacks import losses
from seawall.attacks.engine import Attack, Keep, Outcome, keep_nearest
from seawall.attacks.steps import Cosine
from seawall.auditing.context import AttackContext
from seawall.auditing.evidence import Examples, perturbed
from seawall.auditing.guide import Guide
from seawall.auditing.journal import Journal
from seawall.auditing.models import Models
from seawall.auditing.question import Question, is_error
from seawall.models.behaviour import Behaviour
from seawall.models.scores import lead
from seawall.runtime.seeds import seeded
from seawall.threats.threat import Threat

GRADIENT_DRAWS, CHOOSING_DRAWS, FRESH_DRAWS = 8, 32, 200
# One draw for a whole batch says as little of all its images as of one.
SHARED_DRAW_FACTOR = 4
# The chance of a right answer is smoothed over this share of a typical lead, so that it has a gradient.
SOFTNESS = 0.1
TRIAL_IMAGES = 16


def _draw_count(behaviour: Behaviour, count: int) -> int:
    return count * SHARED_DRAW_FACTOR if behaviour.draws_for_batch else count


@dataclass(frozen=True, kw_only=True)
class RandomisedContext(AttackContext):
    """Every image stays open. The gap of its nearest miss is the smoothed share of draws that get it right there."""

    @property
    def is_open(self) -> Tensor:
        return self.wanted

    @property
    def softness(self) -> float:
        return SOFTNESS * float(self.clean_gap.abs().nan_to_num(0).mean().clamp_min(1e-12))

    def scores_in_draws(self, points: Tensor) -> Tensor:
        """(draws, points, classes). Every call makes the same draws, so that two points compare well."""

        def draw(number: int, pixels: Tensor) -> Tensor:
            with seeded(self.seed, number):
                return self.adapter.batched(self.scores, pixels)

        draws = range(_draw_count(self.behaviour, CHOOSING_DRAWS))
        return torch.stack([self.journal.call("draw", partial(draw, number), points) for number in draws])

    def leads(self, images: Tensor, points: Tensor) -> Tensor:
        return self._leads_in_draws(images, points).mean(0)

    def submit(self, images: Tensor, points: Tensor) -> None:
        if not len(images):
            return
        origin = self.origin[images]
        points = self.threat.or_origin(origin, self.threat.mend_rounding(origin, points))
        chance = (self._leads_in_draws(images, points) / self.softness).double().sigmoid().nan_to_num(0).mean(0)
        self.state.attacked[images] = True
        keep_nearest(self.nearest.point, self.nearest.gap, images, points, chance.to(self.nearest.gap))

    def submit_close_calls(self) -> None:
        """There are none: `draw_afresh` judges every image."""

    def _leads_in_draws(self, images: Tensor, points: Tensor) -> Tensor:
        return torch.stack(
            [lead(self.ledger.fold(scores, images), self.labels[images]) for scores in self.scores_in_draws(points)]
        )

    def _note(self, images: Tensor, outcome: Outcome) -> None:
        self.submit(images, outcome.point)


def attack_expectation(context: RandomisedContext, guides: Sequence[Guide], steps: int, targets: int) -> list[Guide]:
    """Gradients are averaged over draws (Athalye et al., 2018). Returns the guides, the best first."""
    images, softness = context.open_images(), context.softness

    def still_right(scores: Tensor, labels: Tensor, aims: Tensor | None) -> Tensor:
        """Pushes on the draws that are still right, and lets go of those that are safely wrong."""
        return functional.logsigmoid(-lead(scores, labels, aims) / softness)

    def chance_of_error(scores: Tensor, labels: Tensor, aims: Tensor | None) -> Tensor:
        return torch.sigmoid(-lead(scores, labels, aims) / (3 * softness))

    def trial(guide: Guide) -> float:
        some = images[:TRIAL_IMAGES]
        return float(context.leads(some, context.run(untargeted, guide, some).point).nan_to_num(0).mean())

    untargeted = Attack(still_right, Cosine(1.0), steps, Keep.LAST, blur=1.5)
    with context.stage("compare guides"):
        ranked = sorted(guides, key=trial)
    with context.stage("untargeted, over draws"):
        context.run(untargeted, ranked[0], images)
    with context.stage("targeted, over draws"):
        both = sum(
            context.scores_in_draws(points[images]).mean(0) for points in (context.origin, context.nearest.point)
        )
        for aims in context.rivals(torch.as_tensor(both), images, targets):
            context.run(Attack(losses.margin, Cosine(1.0), steps, Keep.LAST, blur=1.5), ranked[0], images, aims)
    with context.stage("refine, over draws"):
        for loss in still_right, chance_of_error:
            context.run(
                Attack(loss, Cosine(0.5), steps, Keep.LAST), ranked[0], images, start=context.nearest.point[images]
            )
    return ranked


def draw_afresh(models: Models, question: Question, journal: Journal, points: Tensor, keys: tuple[int, ...]) -> Tensor:
    """The deployed model's class for each point, as (points, draws). Equal keys give equal draws."""

    def draw(number: int, pixels: Tensor) -> Tensor:
        with seeded(*keys, number):
            return question.answers(models.adapter.deployed(pixels))

    draws = range(_draw_count(models.behaviour, FRESH_DRAWS))
    return torch.stack([journal.call("fresh draw", partial(draw, number), points) for number in draws], dim=1)


def as_asked(drawn: Tensor, clean: Tensor, labels: Tensor, roles: Tensor | None) -> Tensor:
    """Draws under attack. An answer that is no error is replaced by the same draw's on the clean image."""
    return drawn if roles is None else torch.where(is_error(drawn, labels, roles), drawn, clean)


def commonest(drawn: Tensor, labels: Tensor) -> Tensor:
    """The label where most draws give it, and otherwise the commonest of the other answers."""
    drawn, labels = drawn.cpu(), labels.cpu()
    others = [row[row != label] for row, label in zip(drawn, labels, strict=True)]
    answers = [
        label if 2 * len(wrong) < drawn.shape[1] else wrong.mode().values
        for wrong, label in zip(others, labels, strict=True)
    ]
    return torch.stack(answers)


def worst_points(origin: Tensor, threat: Threat, points: Tensor) -> tuple[Tensor, Tensor]:
    """The perturbations to store, and the images that they give back."""
    perturbations = threat.or_origin(origin, points) - origin
    return perturbations, perturbed(origin, perturbations, origin.new_zeros(len(origin), dtype=torch.bool))


def as_examples(perturbations: Tensor, drawn: Tensor, labels: Tensor) -> Examples:
    images = torch.arange(len(labels))
    return Examples(images, perturbations.cpu(), commonest(drawn, labels), torch.zeros_like(images, dtype=torch.bool))
