"""The recipes of adversarial training."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from seawall.defences.adversarial.objectives import Trades
from seawall.runtime.errors import InputError
from seawall.training.objectives import Adversary, CrossEntropy, Objective
from seawall.training.optimiser import Schedule
from seawall.training.recipe import WIDE_EPS, Recipe, Task
from seawall.training.registry import Defence

# Adversarial training underfits, and gains from larger steps than plain training.
ADVERSARIAL_LR, ADVERSARIAL_MUON_LR = 0.015, 0.04
# With a backbone. A lower weight on TRADES's divergence keeps more of its clean accuracy.
BACKBONE_EPOCHS, BACKBONE_BETA = 10, 3.0
# Where a one-step attack is enough. At a wider eps, a model learns to fool it.
ONE_STEP_IMAGES, ONE_STEP_EPS = 20_000, 8 / 255
# With an attack on the label, the usual weight costs much clean accuracy.
ONE_STEP_BETA = 4.0


def _recipe(task: Task, objective: Callable[[Adversary], Objective], epochs: float) -> Recipe:
    if task.paper:
        raise InputError("This recipe is a baseline that the ECOC paper lacks, so it has no --paper settings.")
    threat = task.threat()
    # A trained network is dear to run, and has less to learn.
    steps = 7 if threat.eps >= WIDE_EPS else 2 if task.backbone else 3
    epochs = min(task.epochs(epochs), BACKBONE_EPOCHS) if task.backbone else task.epochs(epochs)
    return Recipe(
        network="resnet" if task.colour else "cnn",
        objective=objective(Adversary(threat, steps, step_size=1.8 / steps)),
        schedule=Schedule(epochs, 128, ADVERSARIAL_LR, ADVERSARIAL_MUON_LR, weight_decay=0.05, checks=8),
        augmentation=task.augmentation(),
    )


def _suits_one_step(task: Task) -> bool:
    """A large colour set is far from fitted, so width and epochs gain more than attack steps do."""
    large = task.colour and task.images >= ONE_STEP_IMAGES and not task.backbone
    return large and task.norm == "linf" and task.threat().eps <= ONE_STEP_EPS


def _one_step_recipe(task: Task, objective: Callable[[Adversary], Objective], epochs: float, width: float) -> Recipe:
    recipe = _recipe(task, objective, epochs)
    return replace(
        recipe,
        network="smooth-resnet",
        width=width,
        objective=objective(Adversary(task.threat(), 1, step_size=1.25)),
        schedule=replace(recipe.schedule, batch_size=256),
    )


def pgd_at(task: Task) -> Recipe:
    """One small network with PGD adversarial training."""
    if _suits_one_step(task):
        return _one_step_recipe(task, CrossEntropy, epochs=20, width=1.0)
    return _recipe(task, CrossEntropy, epochs=8)


def trades(task: Task) -> Recipe:
    """One small network with TRADES."""
    if _suits_one_step(task):
        return _one_step_recipe(task, partial(Trades, beta=ONE_STEP_BETA, label_attack=True), epochs=22, width=1.333)
    return _recipe(task, partial(Trades, beta=BACKBONE_BETA) if task.backbone else Trades, epochs=30)


DEFENCE = Defence(recipes=[pgd_at, trades])
