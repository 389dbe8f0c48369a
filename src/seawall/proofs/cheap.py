"""The cheap bounds: intervals and then CROWN, each for as long as its proofs pay for it.

Work is counted and never timed, so the same images always get the same answer.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from seawall.proofs.crown import Reducer
from seawall.proofs.graph import Graph
from seawall.proofs.intervals import interval_margins
from seawall.proofs.reduced import CPU_BATCH_VALUES, GPU_BATCH_VALUES
from seawall.threats.threat import Threat

# Measured on a CPU, in the time of float32 passes: one image's intervals, and one pass's work in float64.
INTERVAL_PASSES, DOUBLE_PASSES = 12, 3


@dataclass(frozen=True)
class Allowance:
    """In forward passes of the model. Infinity tries every bound on every image."""

    per_image: float = 6.0
    per_proof: float = 300.0  # earned by each image that is proved: about what attacking it would have cost
    free_multiplications: int = 2 * 10**9  # about 50 ms, which even the smallest audit can spare
    crown: bool = True  # whether CROWN follows the intervals


def cheap_proofs(
    graph: Graph, images: Tensor, labels: Tensor, threat: Threat, open_pairs: Tensor, allowance: Allowance
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the indices of some images, and which of their open pairs are proved so far."""
    one_pass, device = graph.work[graph.output], graph.device
    waiting = open_pairs.any(1).nonzero()[:, 0]
    # Each method has its own half, so that hopeless intervals do not use up CROWN's chance.
    share = (allowance.per_image * len(images) + allowance.free_multiplications / one_pass) / 2
    margins = torch.where(open_pairs, -torch.inf, torch.inf)

    folding = graph.classes * sum(graph.nodes[number].work for number in graph.head)
    per_image = INTERVAL_PASSES + DOUBLE_PASSES * folding / one_pass
    credit, values = share, 8 * (CPU_BATCH_VALUES if device.type == "cpu" else GPU_BATCH_VALUES)
    # Images often come sorted by class, so a fixed shuffle makes the first batches a fair sample.
    order = waiting[torch.randperm(len(waiting), generator=torch.Generator().manual_seed(0))]
    while len(order) and credit > 0:
        size = max(1, int(min(values // graph.values, credit / per_image)))
        rows, order = order[:size], order[size:]
        batch = images[rows].to(device, torch.float64)
        found = interval_margins(graph, batch, labels[rows].to(device), threat)
        margins[rows] = torch.fmax(margins[rows], found.float().cpu())
        yield rows, open_pairs[rows] & (margins[rows] > 0)
        credit += allowance.per_proof * int((margins[rows] > 0).all(1).sum()) - per_image * len(rows)

    if not allowance.crown:
        return
    credit = share
    for row in waiting[margins[waiting].amin(1).argsort(descending=True, stable=True)].tolist():
        if not len(rivals := (margins[row] <= 0).nonzero()[:, 0]):
            continue
        if (credit := credit - per_image) < 0:
            return
        reducer = Reducer(graph, images[row : row + 1].to(device, torch.float64), threat)
        for work in reducer.run(int(labels[row]), rivals.to(device)):
            credit -= DOUBLE_PASSES * work / one_pass
            if credit < 0:
                return
        if reducer.result is not None:
            margins[row, rivals] = torch.fmax(margins[row, rivals], reducer.result.least.float().cpu())
            yield torch.tensor([row]), (open_pairs[row] & (margins[row] > 0))[None]
            credit += allowance.per_proof * bool((margins[row] > 0).all())
