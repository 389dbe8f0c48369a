"""The heads and the objectives as plain PyTorch pieces, for a training loop of your own."""

from seawall.defences.ecoc import ECOC, hinge_loss
from seawall.defences.sodef import SODEF, ODEHead
from seawall.defences.stability import equation7, released
from seawall.defences.voting import SoftVoting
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
