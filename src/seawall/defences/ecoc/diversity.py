"""How alike an ECOC ensemble's bits behave: the paper's account of why it resists attacks (section 4.2)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seawall.defences.ecoc.codes import distances
from seawall.runtime.rows import unit

BATCH_SIZE = 50
GRADIENT_IMAGES = 16


def wrong_bits(bits: Callable[[Tensor], Tensor], pixels: Tensor, codewords: Tensor) -> Tensor:
    """(images, bits) of bool."""
    with torch.no_grad():
        return torch.cat([bits(batch) for batch in pixels.split(BATCH_SIZE)]) * codewords <= 0


def hamming_histogram(wrong: Tensor) -> list[int]:
    """How many images have no wrong bit, one wrong bit, and so on."""
    return wrong.sum(1).bincount(minlength=wrong.shape[1] + 1).tolist()


def _mean_of_pairs(matrix: Tensor) -> float | None:
    mean = matrix[~torch.eye(len(matrix), dtype=torch.bool, device=matrix.device)].nanmean()
    return None if mean.isnan() else float(mean)


def error_correlation(wrong: Tensor) -> float | None:
    """The mean correlation between two bits' errors. Bits that never err, or always do, are left out."""
    return _mean_of_pairs(torch.corrcoef(wrong.T.float())) if min(wrong.shape) > 1 else None


def gradient_agreement(members: list[Callable[[Tensor], Tensor]], pixels: Tensor, codewords: Tensor) -> float | None:
    """The mean cosine between the input gradients that would make two bits wrong."""
    pixels, codewords = pixels[:GRADIENT_IMAGES].clone().requires_grad_(), codewords[:GRADIENT_IMAGES]
    gradients: list[Tensor] = []
    with torch.enable_grad():
        for member in members:
            for bit in member(pixels).T:
                margin = (bit * codewords[:, len(gradients)]).sum()
                gradients.append(unit(torch.autograd.grad(margin, pixels, retain_graph=True)[0].float()).flatten())
    stacked = torch.stack(gradients)
    return _mean_of_pairs(stacked @ stacked.T / len(pixels))


def describe(
    members: list[Callable[[Tensor], Tensor]], code: Tensor, clean: Tensor, attacked: Tensor, labels: Tensor
) -> dict[str, Any]:
    def bits(pixels: Tensor) -> Tensor:
        return torch.cat([member(pixels) for member in members], dim=1)

    codewords, reached = code[labels], distances(code.cpu())
    changed = (clean != attacked).flatten(1).any(1)
    wrong = wrong_bits(bits, clean, codewords)
    fooled = wrong_bits(bits, attacked[changed], codewords[changed]) if changed.any() else wrong[:0]
    return {
        "images": len(labels),
        "row_distance": reached.rows,
        "error_threshold": reached.correctable + 1,
        "hamming_clean": hamming_histogram(wrong),
        "hamming_broken": hamming_histogram(fooled),
        "bit_accuracy_clean": (1 - wrong.float().mean(0)).tolist(),
        "bit_accuracy_broken": (1 - fooled.float().mean(0)).tolist() if len(fooled) else [],
        "error_correlation": error_correlation(wrong),
        "gradient_agreement": gradient_agreement(members, clean, codewords),
    }
