"""Linear classifiers, whose worst case inside a threat and the [0, 1] box has a closed form."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

import seawall

EPS = {"linf": 0.012, "l2": 0.08, "l1": 0.25, "l0": 1}


@dataclass
class Case:
    model: nn.Module
    x: torch.Tensor
    y: torch.Tensor

    def audit(self, model=None, norm="linf", eps=None, **options):
        eps = EPS[norm] if eps is None else eps
        # Proofs would settle most images of these models, and leave the attacks untested.
        options = {"proofs": "prove" in options, "progress": False} | options
        return seawall.audit(model or self.model, (self.x, self.y), eps, norm, **options)

    def worst_lead(self, norm="linf", eps=None):
        """Each image's smallest possible lead over any other class."""
        eps = EPS[norm] if eps is None else eps
        weight, bias = self.model[1].weight.detach().double(), self.model[1].bias.detach().double()
        if len(weight) == 1:
            weight, bias = torch.cat([0 * weight, weight]), torch.cat([0 * bias, bias])
        x = self.x.flatten(1).double()[:, None]
        slope = weight[self.y][:, None] - weight
        worst = x + best_change(-slope, x, norm, eps, self.x.shape[1])
        leads = (slope * worst).sum(2) + bias[self.y][:, None] - bias
        return leads.scatter(1, self.y[:, None], torch.inf).amin(1)

    def robust(self, norm="linf", eps=None):
        return self.worst_lead(norm, eps) > 0

    def distances(self, model=None, norm="linf", **options):
        options = {"proofs": False, "progress": False} | options
        return seawall.audit(model or self.model, (self.x, self.y), norm=norm, **options)

    def distance(self, norm="linf"):
        """Each image's true distance from an error."""
        low = torch.zeros(len(self.y), 1, 1, dtype=torch.float64)
        high = low + self.x[0].numel()
        for _ in range(34):
            middle = (low + high) / 2
            stands = self.robust(norm, middle.floor() if norm == "l0" else middle)[:, None, None]
            low, high = torch.where(stands, middle, low), torch.where(stands, high, middle)
        return (high.round() if norm == "l0" else high).flatten() * self.robust(norm, 0)


def best_change(slope, x, norm, eps, channels=1):
    def change(scale):
        return (x + scale * slope).clamp(0, 1) - x

    if norm == "linf":
        return (x + eps * slope.sign()).clamp(0, 1) - x
    to_corner = change(1e30)
    if norm == "l1":
        order = slope.abs().argsort(-1, descending=True)
        room = to_corner.abs().gather(-1, order)
        spent = torch.minimum(room, eps - room.cumsum(-1) + room).clamp(min=0)
        return spent.scatter(-1, order, spent) * slope.sign()
    if norm == "l0":
        gains = (to_corner * slope).unflatten(-1, (channels, -1)).sum(-2)
        return to_corner * (gains.argsort(-1, descending=True).argsort(-1) < eps).tile(channels)
    low, high = torch.zeros_like(slope[..., :1]), torch.full_like(slope[..., :1], 1e3)
    for _ in range(36):
        middle = (low + high) / 2
        fits = change(middle).norm(dim=-1, keepdim=True) <= eps
        low, high = torch.where(fits, middle, low), torch.where(fits, high, middle)
    return change(low)


def linear_case(classes=5, count=100, shape=(1, 8, 8), seed=0):
    """8-bit images, a tenth of them mislabelled. About half of the others are robust at EPS."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randint(-20, 276, (count, *shape), generator=generator).clamp(0, 255) / 255
    model = nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), classes)).eval()
    with torch.no_grad():
        model[1].weight.copy_(torch.randn(model[1].weight.shape, generator=generator) * 8 / x[0].numel() ** 0.5)
        model[1].bias.copy_(-model[1].weight.sum(1) / 2)
        scores = model(x)
    y = scores.argmax(1) if classes > 1 else (scores[:, 0] > 0).long()
    y[::10] = (y[::10] + 1) % max(2, classes)
    return Case(model, x, y)


class Wrapped(nn.Module):
    def __init__(self, model, before=None, after=None):
        super().__init__()
        self.model, self.before, self.after = model, before or nn.Identity(), after or nn.Identity()

    def forward(self, x):
        return self.after(self.model(self.before(x)))


def size(change, norm):
    if norm == "l0":
        return (change != 0).any(1).flatten(1).sum(1).double()
    return change.flatten(1).norm(p={"linf": torch.inf, "l2": 2, "l1": 1}[norm], dim=1)


def assert_valid(result, model, x, y):
    """Every claim of a result holds when it is checked from outside."""
    assert size(result.adversarial.double() - x.double(), result.norm).max() <= result.eps + 1e-6
    assert result.adversarial.min() >= 0
    assert result.adversarial.max() <= 1
    assert torch.equal(result.adversarial[result.robust], x[result.robust])
    with torch.no_grad():
        assert torch.equal(model(result.adversarial).argmax(1) == y, result.robust)
    assert result.robust_accuracy == int(result.robust.sum()) / len(y)
    assert result.interval[0] <= result.robust_accuracy <= result.interval[1]


def status(result, name):
    (check,) = (check for check in result.checks if check.name == name)
    return check.status


def opaque(case, one_hot=False):
    """Computed outside torch, so there is nothing to look behind."""
    weight, bias = (part.detach().numpy() for part in case.model[1].parameters())

    def model(x):
        scores = x.detach().numpy().reshape(len(x), -1) @ weight.T + bias
        return np.eye(len(bias), dtype=np.float32)[scores.argmax(1)] if one_hot else scores

    return model
