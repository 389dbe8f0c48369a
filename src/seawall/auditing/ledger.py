"""The audit's record of each image. It alone declares a break."""

from dataclasses import dataclass

import torch
from torch import Tensor

from seawall.attacks.engine import keep_nearest
from seawall.models.scores import lead, predictions
from seawall.models.surfaces import Classifier
from seawall.threats.threat import Threat


@dataclass
class Ledger:
    """A break is a finite point, inside the threat, that the deployed model misclassifies."""

    threat: Threat
    judge: Classifier
    origin: Tensor
    labels: Tensor
    correct: Tensor  # whether the model gets the clean image right
    standing: Tensor  # correct, and not broken
    wanted: Tensor  # images to attack; the others are settled by another radius
    point: Tensor  # the counterexample, or the nearest miss so far
    gap: Tensor  # how far the true class leads at that point, as the search measured it
    predicted: Tensor  # the deployed model's class at the counterexample, or at the clean image
    eight_bit: Tensor  # whether the counterexample survives a PNG file
    depth: float  # how far a point must be past the boundary before the search leaves its image

    @classmethod
    def start(
        cls, threat: Threat, judge: Classifier, origin: Tensor, labels: Tensor, predicted: Tensor, depth: float
    ) -> "Ledger":
        correct = predicted == labels
        flags = correct, correct.clone(), correct.clone()
        gap = origin.new_full((len(labels),), torch.inf)
        blank = torch.zeros_like(correct)
        return cls(threat, judge, origin, labels, *flags, origin.clone(), gap, predicted.clone(), blank, depth)

    def shrink(self, threat: Threat) -> None:
        """Move to a smaller radius. What survived the larger one stands, and so does any break that still fits."""
        self.threat = threat
        self.wanted = self.correct & ~self.standing & ~threat.contains(self.origin, self.point)
        self.standing |= self.wanted
        self.point[self.wanted], self.gap[self.wanted] = self.origin[self.wanted], torch.inf

    @property
    def open(self) -> Tensor:
        """Whether each image still needs attacking."""
        return self.standing & self.wanted

    def note(self, images: Tensor, points: Tensor, gaps: Tensor) -> None:
        """Keep each image's nearest miss, and judge those that the search believes are breaks."""
        improved = keep_nearest(self.point, self.gap, images, points, torch.where(self.open[images], gaps, torch.inf))
        hopeful = improved[self.gap[improved] < -self.depth]
        self.gap[hopeful[~self.submit(hopeful, self.point[hopeful])]] = torch.inf

    def submit(self, images: Tensor, points: Tensor) -> Tensor:
        """Judge one point for each image, in its 8-bit form where that works too. Returns which ones broke."""
        broke = self.upgrade(images, self.threat.snap(self.origin[images], points))
        rest = (~broke).nonzero()[:, 0]
        broke[rest] = self._judge(images[rest], points[rest], eight_bit=False)
        return broke

    def upgrade(self, images: Tensor, points: Tensor) -> Tensor:
        """Judge points that are 8-bit images."""
        return self._judge(images, points, eight_bit=True)

    def judge_afresh(self) -> None:
        """Replace every verdict by one new pass over all images in order, for a model whose verdicts vary.

        The search picks lucky draws and lucky batches, so what it saw would understate the accuracy.
        """
        predicted = predictions(self.judge(self.point))
        rows = self.wanted & self.threat.contains(self.origin, self.point)
        self.standing[rows], self.predicted[rows] = (predicted == self.labels)[rows], predicted[rows]

    def _judge(self, images: Tensor, points: Tensor, eight_bit: bool) -> Tensor:
        broke = self.threat.contains(self.origin[images], points) if len(images) else self.standing[images]
        if broke.any():
            rows = broke.nonzero()[:, 0]
            scores, labels = self.judge(points[rows]), self.labels[images[rows]]
            predicted = predictions(scores)
            # The 8-bit form is optional, so it is taken only where rounding cannot undo it.
            wrong = (predicted != labels) & ~(eight_bit & (lead(scores, labels) > -self.depth))
            broke[rows] = wrong
            fallen = images[broke]
            self.standing[fallen], self.eight_bit[fallen] = False, eight_bit
            self.point[fallen], self.predicted[fallen] = points[broke], predicted[wrong]
        return broke
