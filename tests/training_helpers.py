"""Tiny training runs."""

from contextlib import contextmanager

import pytest
import torch

import seawall
from seawall.runtime.seeds import stream
from seawall.training import loop

ADVERSARIAL = "certified", "ecoc-certified", "ecoc-indadvt", "ecoc-regadvt", "pgd-at", "trades"


def bright_bars():
    """Three classes that any recipe can learn in a few steps: where a bright bar lies."""
    y = torch.arange(300) % 3
    x = 0.3 * torch.rand(300, 1, 9, 9, generator=stream(0))
    return x + 0.6 * (torch.arange(9) // 3 == y[:, None])[:, None, :, None], y


def few_members(recipe):
    return {"bits": 4} if "ecoc" in recipe else {"members": 2} if recipe == "ensemble" else {}


def train(recipe, data, out=None, epochs=1, settings=None, **options):
    options = {"eps": 0.05 if recipe in ADVERSARIAL else None, "progress": False} | options
    tiny = {"width": 0.1, "checks": 1} | few_members(recipe)
    return seawall.train(recipe, data, out, epochs=epochs, settings=tiny | (settings or {}), **options)


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@contextmanager
def at_step(step, action):
    """Training checkpoints after every step, and calls `action` before this one."""
    advance = loop.Trainer.advance

    def watched(self, mapper):
        if self.position.step == step:
            action()
        return advance(self, mapper)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "CHECKPOINT_SECONDS", 0)
        patch.setattr(loop.Trainer, "advance", watched)
        yield


@contextmanager
def interrupted(step=3):
    def stop():
        raise KeyboardInterrupt

    with at_step(step, stop), pytest.raises(KeyboardInterrupt):
        yield
