"""The baseline of the training benchmarks: ECOC(16,1) as the paper runs it, a plain loop over plain networks."""

import torch
from torch import nn

# The same network, batch size, optimiser and training attack, as settings of our recipes.
AS_THE_PAPER = {"network": "table5", "width": 1, "batch_size": 100, "muon_lr": 0, "lr": 1e-5, "noise": 0}
AS_THE_PAPERS_INDADVT = AS_THE_PAPER | {
    "eps": 0.06,
    "attack_steps": 2,
    "step_size": 1 / 3,
    "linear_attack": False,
    "eps_warmup": 0,
}


def member(channels: int) -> nn.Module:
    """Table 5, for Fashion-MNIST or for CIFAR-10."""
    a, b, c, d = (32, 32, 32, 4) if channels == 1 else (32, 64, 128, 16)
    layers = [(channels, a, 5, 1, 2), (a, a, 5, 1, 2), (a, a, 3, 2, 1)]
    for before, after in (a, b), (b, c):
        layers += [(before, after, 3, 1, 1), (after, after, 3, 1, 1), (after, after, 3, 2, 1)]
    layers += [(c, d, 2, 1, 1), (d, d, 2, 1, 0)]
    body = [part for layer in layers for part in (nn.Conv2d(*layer), nn.ReLU())]
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(16 * d, 1))


class PaperForm(nn.Module):
    def __init__(self, code: torch.Tensor, channels: int = 1) -> None:
        super().__init__()
        self.code = code
        self.members = nn.ModuleList(member(channels) for _ in code.T)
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
