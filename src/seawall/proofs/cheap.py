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
INTERVAL_PASSES, DOUBLE_PASSES = 10, 3
# Of the allowance. Intervals that fail on the most promising images are hopeless, and CROWN needs the rest.
INTERVAL_SHARE = 0.05
# In passes, what a proof by intervals earns: enough for them to go on while they prove one image in thirty.
INTERVAL_EARNINGS = 30 * INTERVAL_PASSES
# After a proof, CROWN may spend this many times its cost on the next one.
CROWN_EARNINGS = 5
# In multiplications, what CROWN is charged for an image however small the model is. Python's own time dominates there.
CROWN_OVERHEAD = 3 * 10**8


@dataclass(frozen=True)
class Allowance:
    """What may be spent with no proof to show for it. Infinity tries every bound on every image."""

    per_image: float = 1.5  # in forward passes of the model
    free_multiplications: int = 5 * 10**9  # about 0.2 s on a CPU: CROWN on one image of a small CNN
    crown: bool = True  # whether CROWN follows the intervals


def cheap_proofs(
    graph: Graph, images: Tensor, labels: Tensor, threat: Threat, open_pairs: Tensor, allowance: Allowance
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the indices of some images, and which of their open pairs are proved so far. The first go first."""
    one_pass, device = graph.work[graph.output], graph.device
    order = waiting = open_pairs.any(1).nonzero()[:, 0]
    passes = allowance.per_image * len(images) + allowance.free_multiplications / one_pass
    left = open_pairs.clone()

    folding = graph.classes * sum(graph.nodes[number].work for number in graph.head)
    per_image = INTERVAL_PASSES + DOUBLE_PASSES * folding / one_pass
    credit, values = INTERVAL_SHARE * passes, 4 * (CPU_BATCH_VALUES if device.type == "cpu" else GPU_BATCH_VALUES)
    while len(order) and credit > 0:
        size = max(1, int(min(values // graph.values, credit / per_image)))
        rows, order = order[:size], order[size:]
        batch = images[rows].to(device, torch.float64)
        left[rows] &= ~(interval_margins(graph, batch, labels[rows].to(device), threat) > 0).cpu()
        yield rows, open_pairs[rows] & ~left[rows]
        credit += INTERVAL_EARNINGS * int((~left[rows].any(1)).sum()) - per_image * len(rows)

    credit = passes
    for row in waiting[left[waiting].any(1)].tolist() if allowance.crown else ():
        rivals, cost = left[row].nonzero()[:, 0], per_image + CROWN_OVERHEAD / one_pass
        reducer = Reducer(graph, images[row : row + 1].to(device, torch.float64), threat)
        if cost > credit or DOUBLE_PASSES * reducer.forecast() / one_pass > credit:
            return
        for work in reducer.run(int(labels[row]), rivals.to(device)):
            if (cost := cost + DOUBLE_PASSES * work / one_pass) > credit:
                return
        if reducer.result is not None:
            left[row, rivals] = ~(reducer.result.least > 0).cpu()
            yield torch.tensor([row]), (open_pairs[row] & ~left[row])[None]
        credit = credit - cost if left[row].any() else max(credit, CROWN_EARNINGS * cost)
