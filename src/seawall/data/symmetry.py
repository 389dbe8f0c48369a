"""Whether a mirror keeps the classes of some images, judged from the images themselves."""

import torch
from torch import Tensor
from torch.nn import functional

from seawall.data.images import ImageSet
from seawall.runtime.seeds import stream

# With fewer images, a class that faces one way could go unseen.
FEWEST_IMAGES, FEWEST_PER_CLASS, MOST_IMAGES = 500, 20, 4000
SIDE, FILTERS = 32, 64
# In standard deviations: of any one class, and of all classes together.
ONE_CLASS_LIMIT, POOLED_LIMIT = 4.5, 3.0


def is_symmetric(images: ImageSet) -> bool:
    """True where no class can be told from its mirror image. Digits, text and things that face one way can be."""
    sample = images.sample(MOST_IMAGES, seed=0)
    if len(sample) < max(FEWEST_IMAGES, FEWEST_PER_CLASS * len(images.names)):
        return False
    odd = _whitened(torch.cat([_odd_features(sample.batch(rows)[0]) for rows in torch.arange(len(sample)).split(32)]))
    scores = torch.stack([_agreement(odd[sample.labels == label]) for label in sample.labels.unique()])
    return bool(scores.max() < ONE_CLASS_LIMIT and scores.sum() / len(scores) ** 0.5 < POOLED_LIMIT)


def _odd_features(pixels: Tensor) -> Tensor:
    """Features that change their sign in a mirror: what random edge filters see in each quarter, less its twin's."""
    filters = torch.randn(FILTERS, pixels.shape[1], 5, 5, generator=stream(0))
    filters -= 0.8 * filters.mean((2, 3), keepdim=True)
    small = functional.adaptive_avg_pool2d(pixels.float(), SIDE) - 0.5
    seen, mirrored = (
        functional.adaptive_avg_pool2d(functional.conv2d(view, filters, padding=2).relu(), 2)
        for view in (small, small.flip(3))
    )
    return (seen - mirrored).flatten(1)


def _whitened(features: Tensor) -> Tensor:
    """Or the direction of the light would drown every shape."""
    left, sizes, _ = torch.linalg.svd(features, full_matrices=False)
    return functional.normalize(left[:, :FILTERS] * (sizes[:FILTERS] > 1e-3 * sizes[0]), dim=1)


def _agreement(odd: Tensor) -> Tensor:
    """How far the rows point one way, in standard deviations of what random signs would give."""
    products = (odd @ odd.T).fill_diagonal_(0)
    return products.sum() / (2 * products.square().sum()).sqrt().clamp_min(1e-12)
