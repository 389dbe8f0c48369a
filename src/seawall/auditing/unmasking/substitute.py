"""Substitutes: small models that learn from a model's answers, so that attacks can transfer from them.

The queries lie on the substitutes' own decision boundaries, where an answer says most. That works with labels alone.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from seawall.auditing.context import AttackContext
from seawall.models.scores import lead, predictions, without_class
from seawall.models.surfaces import Classifier
from seawall.nets.compact import cnn
from seawall.runtime.rows import lengths, per_row
from seawall.runtime.seeds import seeded, uniform

LARGEST_SIDE, MOST_CLASSES = 32, 100
FEWEST_QUERIES, MOST_QUERY_PIXELS = 1024, 2**22  # in each round
# A linear fit needs queries that differ in every direction. A network is better off close to the images.
LINEAR_NOISE = 0.3
LINEAR_STEPS = 60
NETWORK_ROUNDS, NETWORK_STEPS, BATCH_SIZE = 4, 120, 64

Loss = Callable[[Tensor, Tensor], Tensor]


class Substitute(nn.Module):
    """A linear map of the pixels, with or without a small network beside it. Large images are pooled first."""

    def __init__(self, shape: torch.Size, classes: int, deep: bool) -> None:
        super().__init__()
        self.size = min(shape[1], LARGEST_SIDE), min(shape[2], LARGEST_SIDE)
        self.network = cnn((shape[0], *self.size), classes, width=0.5) if deep else None
        self.linear = nn.Linear(shape[0] * self.size[0] * self.size[1], classes)
        nn.init.zeros_(self.linear.weight)

    def features(self, pixels: Tensor) -> Tensor:
        return 4 * functional.adaptive_avg_pool2d(pixels.float(), self.size) - 2

    def head(self, features: Tensor) -> Tensor:
        scores: Tensor = self.linear(features.flatten(1) / features[0].numel() ** 0.5)
        return scores if self.network is None else scores + self.network(features)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.features(pixels)).to(pixels.dtype)


def train_substitutes(context: AttackContext, labels_only: bool, rounds: int) -> dict[str, Classifier]:
    """`rounds` of queries fit the linear one. Scores say far more than labels, and need only two."""
    with seeded(context.seed):
        linear, network = (Substitute(context.origin.shape[1:], context.clean.shape[1], deep) for deep in (False, True))
    substitutes = {"a substitute network": _train(context, network, labels_only, NETWORK_ROUNDS)}
    if context.clean.shape[1] <= MOST_CLASSES:
        substitutes["a linear substitute"] = _train(context, linear, labels_only, rounds if labels_only else 2)
    return substitutes


def _train(context: AttackContext, substitute: Substitute, labels_only: bool, rounds: int) -> Classifier:
    substitute.to(context.origin.device)
    unknowns = substitute.linear.weight.numel() if labels_only else 2 * substitute.linear.in_features
    count = max(BATCH_SIZE, min(max(FEWEST_QUERIES, unknowns // 2), MOST_QUERY_PIXELS // context.adapter.pixels))
    features, answers = substitute.features(context.origin), context.clean.nan_to_num(0, 0, 0)
    for number in range(rounds):
        if context.tick():
            break
        points = _queries(context, substitute, count, aimed=number > 0)
        features = torch.cat([features, substitute.features(points)])
        answers = torch.cat([answers, context.scores_at(points).nan_to_num(0, 0, 0)])
        centred = answers - answers.mean(1, keepdim=True)
        goals = predictions(answers) if labels_only else (centred / centred.std().clamp_min(1e-20)).float()
        fit = _fit_linear if substitute.network is None else _fit_network
        with torch.enable_grad():
            fit(
                context,
                substitute.requires_grad_(),
                features,
                goals,
                functional.cross_entropy if labels_only else functional.mse_loss,
            )
        substitute.requires_grad_(False)
    return substitute


def _queries(context: AttackContext, substitute: Substitute, count: int, aimed: bool) -> Tensor:
    generator, threat = context.generator, context.threat
    origin, other = (
        context.origin[torch.randint(len(context.origin), (count,), generator=generator)] for _ in range(2)
    )
    if substitute.network is None:
        noise = functional.interpolate(uniform(substitute.features(origin), generator), origin.shape[2:]).to(origin)
        points = (origin + LINEAR_NOISE * noise).clamp(0, 1)
    else:
        points = threat.project(origin, origin + 2 * threat.eps * uniform(origin, generator))
    if not aimed:
        return points.lerp(other, per_row(torch.rand(count, generator=generator).to(points) / 2, points))
    scores = substitute(points)
    labels, rivals = scores.argmax(1), without_class(scores, scores.argmax(1))
    # Mostly the nearest rivals, and now and then any.
    targets = (rivals + scores.std() * torch.randn(scores.shape, generator=generator).to(scores)).argmax(1)
    for _ in range(3):  # Newton steps to the boundary
        with torch.enable_grad():
            margin = lead(substitute(points.requires_grad_()), labels, targets)
            (gradient,) = torch.autograd.grad(margin.sum(), points)
        step = per_row(margin.detach() / lengths(gradient).square().clamp_min(1e-20), gradient) * gradient
        points = (points.detach() - step).clamp(0, 1)
    return points


def _fit_linear(context: AttackContext, substitute: Substitute, features: Tensor, goals: Tensor, loss: Loss) -> None:
    optimiser = torch.optim.LBFGS(
        substitute.parameters(), max_iter=LINEAR_STEPS, history_size=20, tolerance_grad=0, line_search_fn="strong_wolfe"
    )
    # Centred, which the bias absorbs, and which speeds the fit.
    mean = features.flatten(1).mean(0) / features[0].numel() ** 0.5
    inputs, layer = features.flatten(1) / features[0].numel() ** 0.5 - mean, substitute.linear
    layer.bias.data += layer.weight.data @ mean

    def objective() -> Tensor:
        optimiser.zero_grad()
        # Labels alone leave the scale open, and a slight decay settles it.
        value = len(goals) * loss(layer(inputs), goals) + 1e-3 / layer.in_features * layer.weight.square().sum()
        value.backward()
        return value

    optimiser.step(objective)
    layer.bias.data -= layer.weight.data @ mean


def _fit_network(context: AttackContext, substitute: Substitute, features: Tensor, goals: Tensor, loss: Loss) -> None:
    optimiser = torch.optim.Adam(substitute.parameters())
    for step in range(NETWORK_STEPS):
        optimiser.param_groups[0]["lr"] = 5e-3 * (1 - step / NETWORK_STEPS)
        batch = torch.randint(len(features), (BATCH_SIZE,), generator=context.generator)
        optimiser.zero_grad()
        loss(substitute.head(features[batch]), goals[batch]).backward()
        optimiser.step()
