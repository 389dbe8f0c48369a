"""Parts for a recipe of your own, and the defences' models and objectives as plain PyTorch for your own loop."""

from seawall.data.augment import Augmentation
from seawall.defences.adversarial.objectives import Trades
from seawall.defences.baselines.voting import SoftVoting
from seawall.defences.catalogue import recipe
from seawall.defences.ecoc.model import ECOC, hinge_loss
from seawall.defences.ecoc.objectives import Hinge, IndAdvT, RegAdvT
from seawall.defences.sodef.model import SODEF, ODEHead
from seawall.defences.sodef.stability import equation7, released
from seawall.threats.catalogue import make_threat
from seawall.training.architecture import Architecture
from seawall.training.networks import Networks
from seawall.training.objectives import Adversary, Batch, CrossEntropy, Objective
from seawall.training.optimiser import Schedule
from seawall.training.recipe import Recipe, Task

__all__ = [
    "ECOC",
    "SODEF",
    "Adversary",
    "Architecture",
    "Augmentation",
    "Batch",
    "CrossEntropy",
    "Hinge",
    "IndAdvT",
    "Networks",
    "ODEHead",
    "Objective",
    "Recipe",
    "RegAdvT",
    "Schedule",
    "SoftVoting",
    "Task",
    "Trades",
    "equation7",
    "hinge_loss",
    "make_threat",
    "recipe",
    "released",
]
