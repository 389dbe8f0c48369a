"""Other people's attacks: they are handed a plain module, and what they return is judged like any other proposal."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from seawall.attacks.engine import Engine, Rows
from seawall.auditing.context import AttackContext
from seawall.models.surfaces import Classifier

# Takes a module, images, their labels and eps. Returns one image for each.
OutsideAttack = Callable[[nn.Module, Tensor, Tensor, float], Any]


class _OutOfTime(Exception):
    pass


class PlainModule(nn.Module):
    """The model from pixels to scores. Outside code knows no time limit, so this is where it gets stopped."""

    def __init__(self, context: AttackContext, scores: Classifier) -> None:
        super().__init__()
        self.context, self.scores = context, scores
        # Some libraries find the device from the first parameter.
        self.on_device = nn.Parameter(context.origin.new_zeros(()), requires_grad=False)
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        if self.context.tick():
            raise _OutOfTime
        return torch.cat([self.scores(batch) for batch in pixels.split(self.context.adapter.batch_size)])


def run_outside(
    context: AttackContext, name: str, attack: Callable[[Tensor, Tensor], Any], rows: Rows, size: int
) -> Tensor:
    """The attack's points, from calls on `size` images each. A resumed audit repeats only an unfinished call."""

    def one_call(origin: Tensor, labels: Tensor) -> Tensor:
        def work(engine: Engine) -> dict[str, Tensor]:
            points = origin
            with suppress(_OutOfTime), torch.enable_grad():
                points = torch.as_tensor(attack(origin.clone(), labels.clone())).detach()
            if points.shape != origin.shape or not points.is_floating_point():
                raise ValueError(
                    f"it returned {points.dtype} {tuple(points.shape)} for images of {tuple(origin.shape)}"
                )
            return {"points": points.to(origin)}

        return context.recorded(f"{name} on {len(origin)}", work)["points"]

    return torch.cat(list(map(one_call, rows.origin.split(size), rows.labels.split(size), strict=True)))


def name_attacks(attacks: Sequence[OutsideAttack]) -> dict[str, OutsideAttack]:
    named = {}
    for number, attack in enumerate(attacks, start=1):
        function = getattr(attack, "func", attack)
        named[f"your attack {number}: {getattr(function, '__name__', type(function).__name__)}"] = attack
    return named


def run_users_attack(context: AttackContext, name: str, attack: OutsideAttack) -> None:
    """It takes the images that stand, the proved ones too. One that raises is dropped with a finding."""
    module, threat = PlainModule(context, context.adapter.scores), context.threat
    images = (context.is_open | (context.wanted & context.ledger.proved(threat))).nonzero()[:, 0]
    if not len(images) or context.out_of_time():
        return
    with context.stage(name), context.tolerating(name):
        for some in context.in_runs(images):
            rows = Rows(context.origin[some], context.labels[some])
            points = run_outside(
                context, name, lambda x, y: attack(module, x, y, threat.eps), rows, context.adapter.batch_size
            )
            if not threat.contains(rows.origin, threat.mend_rounding(rows.origin, points)).all():
                words = (
                    f'Some of the points from "{name}" were outside the threat or outside [0, 1], and did not count.'
                )
                context.log.add_finding(f"outside {name}", words)
            context.submit(some, points)
