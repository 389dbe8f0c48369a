"""Enlarging as a layer, so that attacks and eps stay on the images as they are given."""

from torch import Tensor, nn
from torch.nn import functional


class Enlarge(nn.Module):
    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()
        self.size = size

    def forward(self, pixels: Tensor) -> Tensor:
        return functional.interpolate(pixels, self.size, mode="bilinear")


def enlarged(model: nn.Module, size: tuple[int, int] | None) -> nn.Module:
    return nn.Sequential(Enlarge(size), model) if size else model
