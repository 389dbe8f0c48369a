"""The heads and the objectives as plain PyTorch pieces, for a training loop of your own."""

from seawall.defences.baselines.voting import SoftVoting
from seawall.defences.ecoc.model import ECOC, hinge_loss
from seawall.defences.sodef.model import SODEF, ODEHead
from seawall.defences.sodef.stability import equation7, released
from seawall.threats.catalogue import make_threat
from seawall.training.objectives import Adversary, Batch, CrossEntropy, Hinge, IndAdvT, RegAdvT, Trades

__all__ = [
    "ECOC",
    "SODEF",
    "Adversary",
    "Batch",
    "CrossEntropy",
    "Hinge",
    "IndAdvT",
    "ODEHead",
    "RegAdvT",
    "SoftVoting",
    "Trades",
    "equation7",
    "hinge_loss",
    "make_threat",
    "released",
]
