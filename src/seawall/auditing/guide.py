"""A guide is a source of gradients for the attacks. It may propose points, but only the deployed model judges them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from seawall.attacks.engine import Attack
from seawall.models.scores import class_score, predictions, without_class
from seawall.models.surfaces import Classifier, Scores, Surface
from seawall.runtime.rows import where_rows


@dataclass(frozen=True)
class Guide:
    name: str
    surface: Surface
    blurred: bool = False  # whether an attack's `blur` takes effect
    draws: int = 1  # passes to average at each point
    jitter: float = 0.0  # noise added to each draw, as a share of eps

    def fit(self, attack: Attack) -> Attack:
        return replace(attack, draws=self.draws, jitter=self.jitter, blur=attack.blur if self.blurred else 0.0)


@dataclass(frozen=True)
class Transfer:
    """Follow one surface, and put every point on the way to the judge, whether or not the surface was fooled."""

    surface: Surface
    judge: Classifier

    def __call__(self, pixels: Tensor, labels: Tensor) -> Scores:
        with torch.no_grad():
            deployed = self.judge(pixels.detach())
        return Scores(self.surface(pixels, labels).guide, deployed)


@dataclass(frozen=True)
class Graded:
    """For a model whose scores show no progress until they flip: the guide's scores, with the model's winner on top.

    The further the guide has overshot an answer that the model still gives, the smaller that answer's lead.
    """

    surface: Surface
    scale: float  # a typical lead in the guide's scores

    def __call__(self, pixels: Tensor, labels: Tensor) -> Scores:
        guide, deployed = self.surface(pixels, labels)
        scores, winner = guide.detach(), predictions(deployed).clamp(min=0)
        rival = without_class(scores, winner).amax(1)
        ahead, least = class_score(scores, winner) - rival, 0.02 * self.scale
        ahead = torch.where(ahead > least, ahead, least**2 / (2 * least - ahead).clamp(max=20 * least))
        graded = scores.scatter(1, winner[:, None], (rival + ahead)[:, None])
        return Scores(guide, where_rows(deployed.isnan().any(1), deployed.detach().to(graded), graded))

    def scores(self, pixels: Tensor) -> Tensor:
        return self(pixels, pixels.new_zeros(len(pixels), dtype=torch.long)).deployed
