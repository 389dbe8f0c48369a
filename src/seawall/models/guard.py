"""Eval mode and frozen weights for a user's model while seawall uses it, and then everything as it was."""

import copy
import itertools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from seawall.models.modes import enter_eval_mode, has_eval_part, is_training, set_mode
from seawall.models.state import Snapshot
from seawall.nets.frozen import frozen
from seawall.nets.grouped import Ensemble
from seawall.nets.normalise import Normalise
from seawall.nets.threaded import member_threads


class ModelGuard(ExitStack):
    """Holds modules until it exits. Weights, buffers and modes are then put back."""

    def __init__(self) -> None:
        super().__init__()
        self.modules: dict[int, nn.Module] = {}
        self._weights: list[Snapshot] = []
        # Other attributes are put back only on request, since a model may keep its own count or log of the calls.
        self._attributes: list[Snapshot] = []
        self._switched_off: list[nn.Module] = []
        self._has_eval_part = False

    def take(self, model: Any, device: torch.device | None = None) -> Any:
        """The model to call: itself, or a copy where its weights are on the wrong device or cannot join a graph."""
        if not isinstance(model, nn.Module):
            self._attributes.append(Snapshot(getattr(getattr(model, "__self__", model), "__dict__", {})))
            return model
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

    @property
    def overrode_dropout(self) -> bool:
        """Whether it switched off a dropout layer that the user may have left on by choice."""
        return self._has_eval_part and bool(self._switched_off)

    def tensors(self) -> Iterator[Tensor]:
        modules = self.modules.values()
        return itertools.chain(*(m.parameters(False) for m in modules), *(m.buffers(False) for m in modules))

    def first_weight(self) -> Tensor | None:
        """Parameters come before buffers, and a normalisation's own do not count."""
        own = {id(b) for m in self.modules.values() if isinstance(m, Normalise) for b in m.buffers()}
        return next((tensor for tensor in self.tensors() if id(tensor) not in own and tensor.is_floating_point()), None)

    def changes(self) -> list[str]:
        """The names of the weights, buffers and other attributes that the model has changed."""
        return [name for snapshot in (*self._weights, *self._attributes) for name in snapshot.changes()]

    def reset(self) -> None:
        """Undo those changes."""
        for snapshot in *self._weights, *self._attributes:
            snapshot.restore()

    def _hold(self, model: nn.Module) -> None:
        if id(model) in self.modules:
            return
        # Callbacks run last first, so a parent's `train` comes before its children's, which it would overwrite.
        for module in reversed(list(model.modules())):
            self.callback(set_mode, module, is_training(module))
        self._has_eval_part |= has_eval_part(model)
        self._switched_off += enter_eval_mode(model)
        for module in model.modules():
            if id(module) not in self.modules:
                self.modules[id(module)] = module
                self._freeze(module)

    def _freeze(self, module: nn.Module) -> None:
        if not isinstance(module, torch.jit.ScriptModule):
            self._attributes.append(Snapshot(vars(module)))
        for tensors in module._parameters, module._buffers:
            if tensors:
                self._weights.append(Snapshot(tensors))
                self.callback(self._weights[-1].restore)
        self.enter_context(frozen([module]))
        if isinstance(module, Ensemble) and module.one_output_each:
            self.enter_context(member_threads(len(module.members)))
        if isinstance(module, nn.RNNBase):
            # cuDNN refuses a backward pass through an RNN in eval mode.
            self.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False


def _tensors(model: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(model.parameters(), model.buffers())
