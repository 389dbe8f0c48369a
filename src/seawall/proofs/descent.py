"""Projected gradient descent on a reduced network, where a step costs a fraction of a pass. It only proposes points."""

import torch
from torch import Tensor

from seawall.proofs.reduced import Objective, ReducedNetwork
from seawall.runtime.rows import per_row, where_rows

# As shares of eps. The counterexamples that other attacks miss are narrow, so the last steps are very small.
STEPS = tuple(0.5 * 0.93**step for step in range(64))
MOMENTUM = 0.4
# The rows take these in turn. A soft gradient sees past the nearest corners, and it hardens as the steps shrink.
SOFTNESS = 0.0, 0.02, 0.0, 0.06


def descend(network: ReducedNetwork, margins: Objective, starts: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Gives each row's lowest margin, and its point. `scales` multiplies each row's steps."""
    threat, origin = network.threat, network.image.expand_as(starts)
    best = points = threat.project(origin, starts.nan_to_num().contiguous())
    lowest, velocity = torch.full_like(margins.bias, torch.inf), torch.zeros_like(points)
    softness = scales.clamp(max=1) * scales.new_tensor(SOFTNESS)[torch.arange(len(scales)) % len(SOFTNESS)]
    for share in (*STEPS, 0.0):
        value, gradient = network.value_and_gradient(margins, points, share * softness)
        best, lowest = where_rows(value < lowest, points, best), torch.fmin(value, lowest)
        direction = threat.direction(velocity.mul_(MOMENTUM).sub_(gradient), points)
        points = threat.project(origin, points.addcmul(direction, per_row(scales, points), value=share * threat.eps))
    return lowest, best
