"""What a model holds between calls, saved so that a change can be seen and undone."""

import copy
from collections import deque
from typing import Any

import torch
from torch import Tensor, nn

from seawall.runtime.errors import InputError

# A module's own bookkeeping. Its parameters and buffers are saved apart from its other attributes.
MACHINERY = frozenset(vars(nn.Module())) | {"forward"}


def stateful_error(names: list[str]) -> InputError:
    where = f" ({', '.join(names[:3])})" if names else ""
    return InputError(
        f"The model keeps state between calls, or updates its own weights{where}, so its answer for an image depends "
        "on the calls before. Wrap it so that every call starts from the same state."
    )


def _same_values(tensor: Tensor, saved: Tensor) -> bool:
    if tensor.shape != saved.shape:
        return False
    return torch.equal(tensor, saved) or bool(((tensor == saved) | (tensor.isnan() & saved.isnan())).all())


class _Saved:
    """One attribute: the object that it named, and that object's contents."""

    def __init__(self, value: Any) -> None:
        self.value, self.contents = value, None
        if isinstance(value, Tensor):
            if not (value.is_inference() or value.is_meta or value.is_sparse or nn.parameter.is_lazy(value)):
                self.contents = value.detach().clone()
        elif type(value) in (list, dict, deque):
            self.contents = copy.copy(value)

    def is_intact(self) -> bool:
        if self.contents is None:
            return True
        if isinstance(self.value, Tensor):
            return _same_values(self.value, self.contents)
        now, before = (items.values() if isinstance(items, dict) else items for items in (self.value, self.contents))
        return list(map(id, now)) == list(map(id, before))

    def restored(self) -> Any:
        # Writing an unchanged tensor would spoil any graph that the caller still holds.
        if self.is_intact():
            return self.value
        assert self.contents is not None
        if isinstance(self.value, Tensor):
            self.value.data = self.contents.clone()
        else:
            self.value.clear()
            (self.value.update if isinstance(self.value, dict) else self.value.extend)(self.contents)
        return self.value


class Snapshot:
    """The entries of one namespace, such as a module's buffers or an object's attributes."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self.saved = {name: _Saved(value) for name, value in namespace.items() if name not in MACHINERY}

    def changes(self) -> list[str]:
        now = dict(self.namespace.items())  # TorchScript's namespaces are not whole dictionaries
        added = [name for name in now if name not in self.saved and name not in MACHINERY]
        return added + [
            name for name, saved in self.saved.items() if now.get(name) is not saved.value or not saved.is_intact()
        ]

    def restore(self) -> None:
        for name in self.changes():
            if name in self.saved:
                self.namespace[name] = self.saved[name].restored()
            else:
                del self.namespace[name]
