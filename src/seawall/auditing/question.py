"""Which answers count as errors. By default, every class but an image's label does."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from seawall.models.scores import ERROR, HARMLESS, IGNORED, NO_CLASS, predictions
from seawall.runtime.errors import InputError

Class = int | str
Targets = Class | Mapping[Any, Class | Iterable[Class]] | Tensor


@dataclass(frozen=True)
class Question:
    """What an audit counts as a break. Classes have the model's numbers, and None means no restriction.

    Attributes:
        classes: The classes that the model may answer with. Its other scores are ignored.
        reject: The class that means "don't know", which is no error under attack.
        targets: For each label, the wrong answers that count.
        image_targets: For each audited image, the one wrong answer that counts.
    """

    classes: list[int] | None = None
    reject: int | None = None
    targets: dict[int, list[int]] | None = None
    image_targets: list[int] | None = None

    @property
    def is_plain(self) -> bool:
        """Whether every wrong answer counts."""
        return self == Question()

    @property
    def is_targeted(self) -> bool:
        """Whether only some wrong answers were named."""
        return self.targets is not None or self.image_targets is not None

    def answers(self, scores: Tensor) -> Tensor:
        """The model's class for each row, or -1 for a NaN.

        Args:
            scores: Its scores for all its classes.
        """
        if self.classes is None:
            return predictions(scores)
        allowed = torch.tensor([*self.classes, NO_CLASS], device=scores.device)
        return allowed[predictions(scores[:, allowed[:-1]])]

    def roles(self, labels: Tensor, count: int) -> Tensor | None:
        """What each class counts as for each image: 0 if ignored, 1 if harmless, 2 if an error. None if `is_plain`.

        Args:
            labels: The label of each audited image.
            count: The model's number of classes.
        """
        if self.is_plain:
            return None
        roles = torch.full((len(labels), count), HARMLESS if self.is_targeted else ERROR, dtype=torch.uint8)
        for label, targets in (self.targets or {}).items():
            roles[(labels.cpu() == label).nonzero(), torch.tensor(targets, dtype=torch.long)] = ERROR
        if self.image_targets is not None:
            roles.scatter_(1, torch.tensor(self.image_targets)[:, None], ERROR)
        if self.classes is not None:
            roles[:, ~torch.isin(torch.arange(count), torch.tensor(self.classes))] = IGNORED
        if self.reject is not None:
            roles[:, self.reject] = HARMLESS
        return roles.scatter_(1, labels.cpu()[:, None], HARMLESS).to(labels.device)

    def of_images(self, rows: Tensor) -> Question:
        """The same question, of some of the images.

        Args:
            rows: Their places.
        """
        if self.image_targets is None:
            return self
        return replace(self, image_targets=[self.image_targets[row] for row in rows.tolist()])

    def as_settings(self) -> dict[str, Any]:
        """As an audit's settings hold it, with a hash in place of the targets."""
        targets = (
            hashlib.sha256(json.dumps([self.targets, self.image_targets]).encode()).hexdigest()[:16]
            if self.is_targeted
            else None
        )
        return {"targets": targets, "reject": self.reject, "classes": self.classes}

    def named(self) -> set[int]:
        """Every class that the question names."""
        by_label = (one for label, targets in (self.targets or {}).items() for one in (label, *targets))
        return {*(self.classes or ()), *by_label, *(self.image_targets or ()), *filter(None, [self.reject])}


def no_errors(labels: Tensor, roles: Tensor | None, count: int) -> Tensor:
    """(images, classes) bools: the label, and the other answers that do not count."""
    return torch.arange(count, device=labels.device) == labels[:, None] if roles is None else roles != ERROR


def is_error(answers: Tensor, labels: Tensor, roles: Tensor | None) -> Tensor:
    """One flag for each answer. There may be a row of them for each label. A NaN is always an error."""
    if roles is None:
        return answers != labels.view(-1, *[1] * (answers.ndim - 1))
    counted = roles.gather(1, answers.clamp(min=0).view(len(roles), answers[:1].numel())).view(answers.shape) == ERROR
    return counted | (answers == NO_CLASS)


def ask(
    labels: Tensor,
    number: Callable[[Any], int],
    *,
    targets: Targets | None,
    reject: Class | None,
    classes: Iterable[Class] | None,
) -> Question:
    """The question in a user's terms. `number` gives a class's number from its index or its name."""

    def numbers(given: Any) -> list[int]:
        several = isinstance(given, Iterable) and not isinstance(given, str) and getattr(given, "ndim", 1) > 0
        return sorted(set(map(number, given if several else [given])))

    question = Question(reject=None if reject is None else number(reject))
    if classes is not None:
        allowed = sorted({*numbers(classes), *([] if question.reject is None else [question.reject])})
        if outside := set(labels.tolist()) - set(allowed):
            raise InputError(
                f"Some images have the label {min(outside)}, which is not in classes. Add it, or drop them."
            )
        question = replace(question, classes=allowed)
    if isinstance(targets, Mapping):
        by_label: dict[int, list[int]] = {}
        for key, some in targets.items():
            for label in labels.unique().tolist() if key is None else [number(key)]:
                by_label[label] = sorted({*by_label.get(label, ()), *numbers(some)})
        question = replace(question, targets=dict(sorted(by_label.items())))
    elif isinstance(targets, list | tuple | set):
        raise InputError(
            "A list of targets could be one for each image, or several for all. Give a tensor for the first, and a "
            "dict from a label, or from None for every label, to a list for the second."
        )
    elif getattr(targets, "ndim", 0):
        if (given := torch.as_tensor(targets)).shape != labels.shape:
            raise InputError(
                f"targets needs one class for each of the {len(labels):,} images, not {tuple(given.shape)}."
            )
        question = replace(question, image_targets=list(map(number, given.tolist())))
    elif targets is not None:
        return ask(labels, number, targets={None: targets}, reject=reject, classes=classes)
    aimed = {*(question.image_targets or ()), *(one for some in (question.targets or {}).values() for one in some)}
    if question.reject in aimed:
        raise InputError(f"Class {question.reject} is given as reject, which is no error, so it cannot be a target.")
    if question.classes and (outside := aimed - set(question.classes)):
        raise InputError(f"The target {min(outside)} is not in classes, so the model could never give it.")
    return question
