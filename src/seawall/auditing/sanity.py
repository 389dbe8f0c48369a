"""Checks on the model's plain behaviour, which no attack needs to run for."""

from torch import Tensor

from seawall.auditing import checks
from seawall.auditing.checks import Check, verdict
from seawall.auditing.evidence import Evidence
from seawall.models.behaviour import Behaviour
from seawall.models.scores import NO_CLASS

# With fewer images, one prediction for all of them, or a low accuracy, may be chance.
ENOUGH_IMAGES = 10
COLLAPSED_SHARE, COLLAPSED_SHARE_OF_OTHERS = 0.98, 0.85


def repeatable(behaviour: Behaviour) -> Check:
    if behaviour.batch_dependent:
        words = (
            "The model's output for an image depends on its batch mates, so its accuracy depends on how images are "
            "batched."
        )
        return verdict(checks.REPEATABLE, False, words)
    if behaviour.randomised:
        return verdict(checks.REPEATABLE, True, "The scores vary at random, and show no trace of earlier calls.")
    return verdict(checks.REPEATABLE, True, "Probed images got the same scores in every call and in another batch.")


def not_collapsed(predicted: Tensor, labels: Tensor, names: list[str]) -> Check:
    """A model has collapsed if it gives one answer to nearly all images, also to those of the other classes."""
    answer = int(predicted.mode().values)
    same, others = predicted == answer, labels != answer
    if len(labels) < ENOUGH_IMAGES or int(others.sum()) < 2 or answer == NO_CLASS:
        return Check(checks.NOT_COLLAPSED, "not applicable", "There are too few images of other classes to tell.")
    share = float(same.double().mean())
    words = f'predicts "{names[answer]}" for {share:.0%} of the images'
    if share >= COLLAPSED_SHARE and same[others].double().mean() >= COLLAPSED_SHARE_OF_OTHERS:
        why = "Its accuracy only measures that class's share of the images, and is not robustness."
        return verdict(checks.NOT_COLLAPSED, False, f"The model has collapsed: it {words}. {why}")
    return verdict(checks.NOT_COLLAPSED, True, f"As its commonest answer, the model {words}.")


def is_near_chance(evidence: Evidence, classes: int) -> bool:
    accuracy, chance = float(evidence.correct.float().mean()), 1 / classes
    return len(evidence.labels) >= ENOUGH_IMAGES and accuracy < chance + min(0.1, 2 * chance)


def notes_on(evidence: Evidence, classes: int) -> list[str]:
    notes, count = [], len(evidence.labels)
    with_nan = evidence.clean_predictions == NO_CLASS
    with_nan[evidence.examples.image[evidence.examples.predictions == NO_CLASS]] = True
    if with_nan.any():
        notes.append(
            f"The model's scores were NaN for {int(with_nan.sum())} of {count} images, clean or perturbed. None of "
            "those counts as robust, or as correct where the clean scores were NaN."
        )
    if is_near_chance(evidence, classes):
        accuracy = float(evidence.correct.float().mean())
        notes.append(
            f"Clean accuracy is {accuracy:.1%}, near chance. Check the preprocessing (the mean and std options, and "
            "the channel order), and that the labels follow the model's class order."
        )
    if evidence.randomised:
        notes.append(
            "The model is randomised: two calls on one image give different scores. Each figure is its expected "
            f"accuracy, from {evidence.draws.shape[2]} fresh draws, and each interval covers the luck of those too."
        )
    return notes
