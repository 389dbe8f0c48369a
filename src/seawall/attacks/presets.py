"""Published attacks, as settings of the engine."""

from seawall.attacks import losses
from seawall.attacks.engine import Attack, Keep, Loss
from seawall.attacks.random_search import Square
from seawall.attacks.steps import Automatic, Fixed

FGSM = Attack(losses.cross_entropy, Fixed(1.0), steps=1, keep=Keep.LAST)


def pgd(loss: Loss, steps: int, size: float, keep: Keep = Keep.CLOSEST) -> Attack:
    """Madry et al., 2018. `Keep.LAST` is the plain form, and `Keep.LAST_SUCCESS` the ECOC paper's `es`."""
    return Attack(loss, Fixed(size, random_start=True), steps, keep)


def apgd(loss: Loss, steps: int) -> Attack:
    return Attack(loss, Automatic(random_start=True), steps)


def square(queries: int) -> Attack:
    """With AutoAttack's schedule of window sizes."""
    return Attack(losses.margin, Square(horizon=max(10_000, queries)), queries)
