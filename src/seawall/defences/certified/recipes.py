"""The recipe that trains for proofs."""

from seawall.defences.certified.objectives import WorstCaseCrossEntropy
from seawall.runtime.errors import InputError
from seawall.training.optimiser import SparseSchedule
from seawall.training.recipe import Recipe, Task
from seawall.training.registry import Defence


def certified(task: Task) -> Recipe:
    """One network, trained so that the audit can prove it robust."""
    if task.paper:
        raise InputError("Neither paper trains for proofs, so this recipe has no --paper settings.")
    return Recipe(
        network="sparse-cnn",
        objective=WorstCaseCrossEntropy(task.threat()),
        eps_warmup=0.4,
        schedule=SparseSchedule(task.epochs(18), 128, 0.015, muon_lr=0.025, weight_decay=0.005, shrinkage=0.12),
        augmentation=task.augmentation(),
    )


DEFENCE = Defence(recipes=[certified])
