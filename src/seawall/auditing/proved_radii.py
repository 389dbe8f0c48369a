"""Each image's proved radius, in an audit with no eps: a bisection below its nearest counterexample."""

from dataclasses import replace

import torch
from torch import Tensor

from seawall.auditing import proving
from seawall.auditing.context import AttackContext
from seawall.auditing.distances import at_radius
from seawall.proofs.cheap import Allowance

# The radii that are tried, as shares of the counterexample's distance.
SHARES = torch.tensor([0.02, 0.05, 0.1, 0.15, 0.2, 0.26, 0.33, 0.41, 0.5, 0.6, 0.7, 0.8, 0.88, 0.95, 0.995]).double()
# Radii are rounded down to this many in each doubling, so that images share a batch.
PER_DOUBLING = 24
# These go first, and the others try only the shares around theirs. Where none of them has a proof, that is the end.
PILOT_IMAGES = 5
# A search gets this many tries, each this share of the way from an image's proved radius to where it last failed.
SEARCHES, REACH = 3, 0.25


def prove_radii(context: AttackContext, seconds: float) -> None:
    images = (context.ledger.upper > 0).nonzero()[:, 0]
    if not len(images) or context.prover is None:
        return
    is_pilot = torch.arange(len(images), device=images.device) % -(-len(images) // PILOT_IMAGES) == 0
    reached = _bisect(context, images[is_pilot], 0, len(SHARES))
    if reached.any():
        _bisect(context, images[~is_pilot], max(0, int(reached.min()) - 2), min(len(SHARES), int(reached.max()) + 1))
    for image in images.split(1) if seconds else ():
        low, high = float(context.ledger.lower[image]), float(_reach(context)[image])
        for _ in range(SEARCHES):
            within = at_radius(context, context.threat.fitted(low + REACH * (high - low)))
            if within.is_open[image]:
                proving.prove_by_search(
                    replace(within, wanted=torch.zeros_like(context.wanted)), seconds / SEARCHES, image
                )
            low, high = (
                (within.threat.eps, high) if context.ledger.proved(within.threat)[image] else (low, within.threat.eps)
            )


def _reach(context: AttackContext) -> Tensor:
    return context.ledger.upper.clamp(max=context.threat.eps)


def _bisect(context: AttackContext, images: Tensor, first: int, end: int) -> Tensor:
    """How many of the shares each image reaches. The search is among those from `first`, unless that one fails."""
    low, high = torch.zeros_like(images), torch.full_like(images, end)
    while (left := (low < high).nonzero()[:, 0]).numel():
        rung = torch.where(high > first, (low.clamp(min=first) + high) // 2, (low + high) // 2)[left]
        holds = _try(context, images[left], SHARES.to(images.device)[rung] * _reach(context)[images[left]])
        low[left], high[left] = torch.where(holds, rung + 1, low[left]), torch.where(holds, high[left], rung)
    return low


def _try(context: AttackContext, images: Tensor, radii: Tensor) -> Tensor:
    """Whether the cheap bounds prove each image at about its radius."""
    rounded = 2 ** ((PER_DOUBLING * radii.log2()).floor() / PER_DOUBLING)
    threats = [context.threat.fitted(radius) for radius in rounded.tolist()]
    holds = torch.zeros_like(images, dtype=torch.bool)
    for threat in dict.fromkeys(threats):
        rows = torch.tensor([other == threat for other in threats], device=images.device)
        some = images[rows][context.ledger.undecided(threat)[images[rows]]]
        allowance = Allowance(free_multiplications=len(some) * Allowance().free_multiplications)
        proving.prove_cheaply(replace(context, threat=threat, largest_radius=False), some, allowance)
        holds[rows] = context.ledger.proved(threat)[images[rows]]
    return holds
