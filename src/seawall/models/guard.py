"""Borrowing a user's model: eval mode and frozen weights for a while, then everything as it was."""

import copy
import itertools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from seawall.nets.frozen import frozen
from seawall.nets.grouped import Ensemble
from seawall.nets.normalise import Normalise
from seawall.nets.threaded import member_threads


class ModelGuard(ExitStack):
    """Holds modules until it exits."""

    def __init__(self) -> None:
        super().__init__()
        self.modules: dict[int, nn.Module] = {}

    def take(self, model: Any, device: torch.device | None = None) -> Any:
        """The model to call: itself, or a copy where its weights are on the wrong device or cannot join a graph."""
        if isinstance(model, nn.Module):
            if any(tensor.is_inference() or tensor.device != (device or tensor.device) for tensor in _tensors(model)):
                model = copy.deepcopy(model).to(device)
            self._hold(model)
        return model

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Also hold each module that gets called. A plain function does not say which modules it uses."""
        thread = threading.get_ident()

        def hold(module: nn.Module, inputs: Any) -> None:
            if threading.get_ident() == thread:
                self._hold(module)

        with nn.modules.module.register_module_forward_pre_hook(hold):
            yield

    def tensors(self) -> Iterator[Tensor]:
        modules = self.modules.values()
        return itertools.chain(*(m.parameters(False) for m in modules), *(m.buffers(False) for m in modules))

    def first_weight(self) -> Tensor | None:
        """Parameters come before buffers, and a normalisation's own do not count."""
        own = {id(b) for m in self.modules.values() if isinstance(m, Normalise) for b in m.buffers()}
        return next((tensor for tensor in self.tensors() if id(tensor) not in own and tensor.is_floating_point()), None)

    def _hold(self, model: nn.Module) -> None:
        if id(model) in self.modules:
            return
        # Callbacks run last first, so a parent's `train` comes before its children's, which it would overwrite.
        for module in reversed(list(model.modules())):
            self.callback(_set_mode, module, module.training)
        for module in model.modules():
            if id(module) not in self.modules:
                self.modules[id(module)] = module
                self._freeze(module)
        _set_mode(model, training=False)

    def _freeze(self, module: nn.Module) -> None:
        for name, buffer in module.named_buffers(recurse=False):
            if not buffer.is_inference():
                self.callback(_restore_buffer, module, name, buffer, buffer.clone())
        self.enter_context(frozen([module]))
        if isinstance(module, Ensemble) and module.one_output_each:
            self.enter_context(member_threads(len(module.members)))


def _tensors(model: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(model.parameters(), model.buffers())


def _set_mode(model: nn.Module, training: bool) -> None:
    # A module from torch.export has its mode fixed, and replaces `train` with a function that raises.
    if not any("train" in vars(module) for module in model.modules()):
        model.train(training)
        return
    model.training = training
    for child in model.children():
        _set_mode(child, training)


def _restore_buffer(module: nn.Module, name: str, buffer: Tensor, saved: Tensor) -> None:
    # Writing an unchanged buffer would spoil any graph that the caller still holds.
    if not torch.equal(buffer, saved):
        buffer.detach().copy_(saved)
    setattr(module, name, buffer)
