"""The ECOC paper's baselines."""

from dataclasses import replace

from seawall.defences.baselines.voting import VotingEnsemble
from seawall.training.objectives import CrossEntropy
from seawall.training.optimiser import CONSTANT, Curve, Schedule
from seawall.training.recipe import Recipe, Task
from seawall.training.registry import Defence


def published_schedule(epochs: float, lr: float, curve: Curve = CONSTANT) -> Schedule:
    """The form of every schedule in the ECOC paper."""
    return Schedule(epochs, 100, lr, curve=curve, shared_order=True, checks=20)


def simple(task: Task) -> Recipe:
    """One network of the ECOC paper's Table 5, with no defence."""
    if task.paper:
        schedule = published_schedule(400, 1e-3) if task.colour else published_schedule(15, 1e-4)
    else:
        schedule = Schedule(task.epochs(12 if task.colour else 3), 64, 3e-3, muon_lr=0.02, weight_decay=0.02)
    return Recipe(
        network="table5",
        standardise=not task.paper,
        objective=CrossEntropy(),
        schedule=schedule,
        augmentation=task.augmentation(),
    )


def ensemble(task: Task) -> Recipe:
    """Six networks of the ECOC paper's Table 5, combined by soft voting."""
    return replace(simple(task), architecture=VotingEnsemble(members=6))


DEFENCE = Defence(recipes=[simple, ensemble], architectures=[VotingEnsemble])
