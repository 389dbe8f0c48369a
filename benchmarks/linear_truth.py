"""The audit against the truth on linear models: the search with labels alone, and the interval of a randomised model.

The models are the tests' own, so run it as `PYTHONPATH=tests python benchmarks/linear_truth.py`.
"""

import itertools

import torch
from oracle import linear_case, opaque
from torch.special import ndtr

from seawall.auditing.statistics import expected_accuracy
from seawall.runtime.seeds import stream

TRIALS = 2000


def coverage():
    """Each trial draws new images, and new noise on their scores, for each image or for each call."""
    leads, generator = linear_case(2, count=4000).worst_lead().float(), stream(1)
    for images, spread, shared in itertools.product((20, 100, 1000), (0.1, 5), (False, True)):
        truth, covered = float(ndtr(leads / spread).mean()), 0
        for _ in range(TRIALS):
            sample = leads[torch.randint(len(leads), (images, 1), generator=generator)]
            noise = spread * torch.randn(1 if shared else images, 800 if shared else 200, generator=generator)
            low, high = expected_accuracy(sample + noise > 0)[1]
            covered += low <= truth <= high
        drawn = "each call" if shared else "each image"
        print(f"{images} images, noise {spread} for {drawn}: covered {covered / TRIALS:.1%}", flush=True)


def labels_alone():
    for (classes, shape), norm in itertools.product(
        [(5, (1, 8, 8)), (10, (1, 28, 28)), (10, (3, 32, 32))], ("linf", "l2")
    ):
        case = linear_case(classes, count=200, shape=shape, seed=11)
        # Longer images have more room in Linf, so its eps shrinks to leave about half of them robust.
        eps = 0.1 / case.x[0].numel() ** 0.5 if norm == "linf" else 0.08
        result = case.audit(opaque(case, one_hot=True), norm, eps, effort="thorough")
        print(
            f"{shape}, {classes} classes, {norm}: clean {result.clean_accuracy:.1%}, truth "
            f"{case.robust(norm, eps).float().mean():.1%}, found {result.robust_accuracy:.1%}, "
            f"reliable {result.reliable}",
            flush=True,
        )


if __name__ == "__main__":
    labels_alone()
    coverage()
