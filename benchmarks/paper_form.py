"""The baseline of the training benchmarks: ECOC(16,1) as the paper runs it, a plain loop over plain networks."""

import torch
from torch import nn


def member() -> nn.Module:
    """Table 5, for Fashion-MNIST."""
    layers = [(1, 32, 5, 1, 2), (32, 32, 5, 1, 2), (32, 32, 3, 2, 1)]
    layers += [(32, 32, 3, stride, 1) for stride in (1, 1, 2, 1, 1, 2)] + [(32, 4, 2, 1, 1), (4, 4, 2, 1, 0)]
    body = [part for layer in layers for part in (nn.Conv2d(*layer), nn.ReLU())]
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(64, 1))


class PaperForm(nn.Module):
    def __init__(self, code: torch.Tensor) -> None:
        super().__init__()
        self.code = code
        self.members = nn.ModuleList(member() for _ in code.T)
        self.optimiser = torch.optim.Adam(self.parameters(), lr=1e-5)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return torch.cat([network(pixels) for network in self.members], dim=1).tanh() @ self.code.T

    def step(self, pixels: torch.Tensor, labels: torch.Tensor) -> None:
        self.optimiser.zero_grad()
        bits = torch.cat([network(pixels) for network in self.members], dim=1)
        (1 - bits * self.code[labels]).relu().sum(1).mean().backward()
        self.optimiser.step()

    def indadvt_step(self, pixels: torch.Tensor, labels: torch.Tensor, eps: float, attack_steps: int) -> None:
        """Attack and train member after member."""
        self.optimiser.zero_grad()
        for network, truth in zip(self.members, self.code[labels].T, strict=True):
            point = (pixels + eps * (2 * torch.rand_like(pixels) - 1)).clamp(0, 1)
            for _ in range(attack_steps):
                loss = (1 - network(point.requires_grad_())[:, 0] * truth).relu().sum()
                point = point.detach() + eps / 3 * torch.autograd.grad(loss, point)[0].sign()
                point = point.clamp(pixels - eps, pixels + eps).clamp(0, 1)
            (1 - network(point)[:, 0] * truth).relu().mean().backward()
        self.optimiser.step()
