"""A small network that learns to imitate a model which gives no gradients, so that attacks can transfer from it."""

import torch
from torch import Tensor, nn

from seawall.attacks import losses
from seawall.attacks.engine import Attack, Keep, Rows
from seawall.attacks.steps import Fixed
from seawall.auditing.context import AttackContext
from seawall.models.surfaces import Classifier, own_surface
from seawall.nets.compact import cnn
from seawall.runtime.seeds import uniform

ROUNDS = 4
MOST_QUERIES = 2048  # in each round
QUERY_PIXELS = 2**23
STEPS, BATCH_SIZE = 120, 64
LARGEST_SIDE = 32


class StandIn(nn.Module):
    def __init__(self, shape: torch.Size, classes: int) -> None:
        super().__init__()
        self.size = min(shape[1], LARGEST_SIDE), min(shape[2], LARGEST_SIDE)
        self.network = cnn((shape[0], *self.size), classes, width=0.5)
        self.shortcut = nn.Linear(shape[0] * self.size[0] * self.size[1], classes)
        nn.init.zeros_(self.shortcut.weight)

    def forward(self, pixels: Tensor) -> Tensor:
        centred = 4 * nn.functional.adaptive_avg_pool2d(pixels.float(), self.size) - 2
        scores: Tensor = self.network(centred) + self.shortcut(centred.flatten(1)) / centred[0].numel() ** 0.5
        return scores


def train_stand_in(context: AttackContext) -> Classifier:
    """Query the model around the images. After the first round, the queries are attacks on the stand-in itself."""
    ledger, generator, threat = context.ledger, context.generator, context.ledger.threat
    stand_in = StandIn(ledger.origin.shape[1:], context.adapter.classes).to(ledger.origin.device)
    optimiser = torch.optim.Adam(stand_in.parameters())
    count = max(BATCH_SIZE, min(MOST_QUERIES, QUERY_PIXELS // ledger.origin[0].numel()))
    queries, answers = ledger.origin[:0], context.clean[:0]
    for round_ in range(ROUNDS):
        images = torch.randint(len(ledger.origin), (count,), generator=generator)
        origin = ledger.origin[images]
        points = threat.project(origin, origin + 2 * threat.eps * uniform(origin, generator))
        if round_:
            targets = torch.randint(context.adapter.classes, (count,), generator=generator).to(origin.device)
            rows = Rows(origin, ledger.labels[images], targets, points)
            points = context.engine().run(Attack(losses.margin, Fixed(0.7), 2, Keep.LAST), own_surface(stand_in), rows)[
                0
            ]
        queries = torch.cat([queries, points])
        answers = torch.cat([answers, context.adapter.batched(context.scores, points).nan_to_num(0, 0, 0)])
        centred = answers - answers.mean(1, keepdim=True)
        goals = (centred / centred.std().clamp_min(1e-20)).float()
        for step in range(STEPS):
            if context.out_of_time():
                break
            optimiser.param_groups[0]["lr"] = 5e-3 * (1 - step / STEPS)
            batch = torch.randint(len(queries), (BATCH_SIZE,), generator=generator)
            with torch.enable_grad():
                optimiser.zero_grad()
                (stand_in(queries[batch]) - goals[batch]).square().mean().backward()
            optimiser.step()
    return stand_in.requires_grad_(False)
