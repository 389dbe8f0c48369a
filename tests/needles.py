"""Models with a needle: a counterexample so narrow that no attack finds it, and that changes nothing at the image."""

import torch
from torch import nn

from seawall.proofs.prover import Prover, Rounds
from seawall.threats.linf import Linf

IMAGE = torch.full((1, 1, 4, 4), 0.5)
LABEL = torch.tensor([0])
# The needle stands where the first pixel is 0.57. The wide threat reaches it, and the narrow one does not.
WIDE, NARROW = Linf(0.1), Linf(0.05)
TIP = IMAGE.clone()
TIP[0, 0, 0, 0] = 0.57
BATCH_SIZE = 8


def needle(pixels):
    """(batch, 1): 10 at the tip, and 0 once the first pixel is 0.001 from it."""
    return 10 * (1 - 1000 * (pixels.flatten(1)[:, :1] - 0.57).abs()).relu()


def scores(rival):
    """Class 0 wins until the rival's (batch, 1) score passes 1."""
    return torch.cat([torch.ones_like(rival), rival], 1)


def safe():
    """Class 0 wins on every image."""
    layer = nn.Linear(16, 2)
    layer.weight.data.fill_(0.01)
    layer.bias.data = torch.tensor([1.0, 0.0])
    return nn.Sequential(nn.Flatten(), layer)


def prover_of(model, **options):
    return Prover(model, IMAGE, batch_size=BATCH_SIZE, **options)


def is_proved(prover, threat, label=0):
    """By the cheap bounds or by the search."""
    cheap = prover.bound(IMAGE, torch.tensor([label]), threat)[0]
    return bool((cheap | prover.search(IMAGE[0], label, threat, Rounds(30)).proved)[1 - label])
