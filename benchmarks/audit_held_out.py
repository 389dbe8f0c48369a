"""Six models on which the audit was not tuned. They share no network and no training code with seawall."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

BATCH = 64


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Dense(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, super().forward(x)], dim=1)


class Transformer(nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.patches, self.places = nn.Conv2d(1, width, 7, 7), nn.Parameter(0.2 * torch.randn(16, width))
        layer = partial(nn.TransformerEncoderLayer, width, 3, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True)
        self.layers, self.head = nn.Sequential(layer(), layer(), nn.LayerNorm(width)), nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(self.patches(2 * x - 1).flatten(2).mT + self.places).mean(1))


class Recurrent(nn.Module):
    """Reads two rows of the image at each step."""

    def __init__(self) -> None:
        super().__init__()
        self.reader, self.head = nn.GRU(56, 64, batch_first=True), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.reader(x.reshape(-1, 14, 56))[0][:, -1])


def depthwise(width: int = 48) -> nn.Module:
    def layer(inputs: int, size: int, **options: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, width, size, **options), nn.BatchNorm2d(width), nn.SiLU())

    blocks = [Residual(layer(width, 3, padding=1, groups=width), layer(width, 1)) for _ in range(2)]
    return nn.Sequential(layer(3, 4, stride=4), *blocks, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(16 * width, 10))


def dense(growth: int = 16) -> nn.Module:
    widths = [growth * count for count in (2, 3, 4)]
    blocks = [Dense(nn.GroupNorm(4, width), nn.ELU(), nn.Conv2d(width, growth, 3, padding=1)) for width in widths]
    head = nn.ELU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16 * 5 * growth, 100)
    return nn.Sequential(nn.Conv2d(3, widths[0], 4, 4), *blocks, *head)


def lenet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 5), nn.Tanh(), nn.AvgPool2d(2), nn.Conv2d(8, 16, 5), nn.Tanh(), nn.AvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(256, 84), nn.Tanh(), nn.Linear(84, 10)),
    )


def perceptron() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(64, 256), nn.LeakyReLU(), nn.Linear(256, 256), nn.LeakyReLU(), nn.Linear(256, 10)
    )


# Takes the model, the clean images, the attacked ones and the labels.
Loss = Callable[[nn.Module, Tensor, Tensor, Tensor], Tensor]


def on_attacked(loss: Callable[[Tensor, Tensor], Tensor]) -> Loss:
    return lambda model, _, attacked, labels: loss(model(attacked), labels)


def trades(model: nn.Module, clean: Tensor, attacked: Tensor, labels: Tensor) -> Tensor:
    """TRADES' loss, at the points of the same attack as the others use."""
    natural, moved = model(clean).log_softmax(1), model(attacked).log_softmax(1)
    divergence = functional.kl_div(moved, natural, reduction="batchmean", log_target=True)
    return functional.nll_loss(natural, labels) + 3 * divergence


def logit_pairing(model: nn.Module, clean: Tensor, attacked: Tensor, labels: Tensor) -> Tensor:
    moved = model(attacked)
    return functional.cross_entropy(moved, labels) + 0.5 * functional.mse_loss(moved, model(clean))


def squared_error(scores: Tensor, labels: Tensor) -> Tensor:
    return functional.mse_loss(scores, functional.one_hot(labels, scores.shape[1]).float())


@dataclass(frozen=True)
class HeldOut:
    build: Callable[[], nn.Module]
    loss: Loss
    data: str
    images: int
    threats: dict[str, float]  # it is trained at the Linf radius
    steps: int
    attack_steps: int

    def trained(self, x: Tensor, y: Tensor) -> nn.Module:
        torch.manual_seed(0)
        model = self.build()
        optimiser = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=self.steps)
        for step in range(self.steps):
            rows = torch.randint(len(y), (BATCH,))
            attacked = self._attacked(model, x[rows], y[rows], self.threats["linf"] * min(1, 3 * step / self.steps))
            optimiser.zero_grad()
            self.loss(model, x[rows], attacked, y[rows]).backward()
            optimiser.step()
            schedule.step()
        return model

    def _attacked(self, model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
        low, high = (x - eps).clamp(min=0), (x + eps).clamp(max=1)
        point = low.lerp(high, torch.rand_like(x))
        for _ in range(self.attack_steps):
            (gradient,) = torch.autograd.grad(functional.cross_entropy(model(point.requires_grad_()), y), point)
            point = (point.detach() + 1.25 * eps / self.attack_steps**0.5 * gradient.sign()).clamp(low, high)
        return point


SMOOTHED = on_attacked(partial(functional.cross_entropy, label_smoothing=0.2))
HINGE, PLAIN = on_attacked(functional.multi_margin_loss), on_attacked(functional.cross_entropy)
HELD_OUT = {
    "ViT, GELU, label smoothing": HeldOut(
        Transformer, SMOOTHED, "fashion-mnist", 150, {"linf": 0.1, "l2": 1.0}, 1500, 2
    ),
    "depthwise, SiLU, TRADES": HeldOut(depthwise, trades, "cifar10", 200, {"linf": 4 / 255, "l2": 0.5}, 1200, 1),
    "DenseNet, ELU": HeldOut(dense, PLAIN, "cifar100", 300, {"linf": 2 / 255, "l2": 0.25}, 1800, 1),
    "LeNet, tanh, hinge": HeldOut(lenet, HINGE, "mnist", 200, {"linf": 0.2, "l2": 1.5}, 2000, 3),
    "GRU, logit pairing": HeldOut(Recurrent, logit_pairing, "mnist", 200, {"linf": 0.15, "l2": 1.0}, 1800, 3),
    "MLP, leaky ReLU, squared error": HeldOut(
        perceptron, on_attacked(squared_error), "digits", 300, {"linf": 0.15, "l2": 0.6}, 3000, 3
    ),
}
