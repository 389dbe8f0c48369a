"""Random streams."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


def derive_seed(*keys: int) -> int:
    return int(np.random.SeedSequence([key % 2**64 for key in keys]).generate_state(1)[0])


def stream(*keys: int, device: torch.device | None = None) -> torch.Generator:
    """A random stream that depends on its keys alone, so that work can be reordered or resumed."""
    return torch.Generator(device if device and device.type == "cuda" else "cpu").manual_seed(derive_seed(*keys))


@contextmanager
def seeded(*keys: int) -> Iterator[None]:
    """Seed the global streams, which a model may draw from, and give the caller's back afterwards."""
    seed, numpy_state, python_state = derive_seed(*keys), np.random.get_state(), random.getstate()
    devices = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    apple_state = torch.mps.get_rng_state() if torch.backends.mps.is_available() else None
    with torch.random.fork_rng(devices, device_type="cuda"):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[i] for i in devices)):
            generator.manual_seed(seed)
        if apple_state is not None:
            torch.mps.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        try:
            yield
        finally:
            if apple_state is not None:
                torch.mps.set_rng_state(apple_state)
            np.random.set_state(numpy_state)
            random.setstate(python_state)


def _home(generator: torch.Generator | None) -> torch.device | None:
    return generator.device if generator else None


def uniform(like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Noise in [-1, 1], drawn where the generator is."""
    return torch.empty(like.shape, device=_home(generator)).uniform_(-1, 1, generator=generator).to(like)


def normal(like: Tensor, generator: torch.Generator | None) -> Tensor:
    return torch.randn(like.shape, generator=generator, device=_home(generator)).to(like)
