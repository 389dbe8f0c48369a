"""Networks under attack. Their weights stand still and only the pixels need a gradient, which allows shortcuts."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from seawall.nets import thin
from seawall.nets.spectral import Memo, SpectralConv2d

Forward = Callable[[Tensor], Tensor]


def _shortcut(layer: nn.Module) -> Forward | None:
    if "forward" in vars(layer):
        return None
    if type(layer) is SpectralConv2d:
        return partial(layer.forward, memo=Memo())
    return partial(thin.forward, layer) if type(layer) is nn.Conv2d and thin.suits(layer) else None


def _unless_watched(shortcut: Forward, usual: Forward, input: Tensor) -> Tensor:
    """A torch function mode, by which the audit mends a masked gradient, has to see the layer's real input."""
    return usual(input) if torch.overrides.has_torch_function((input,)) else shortcut(input)


@contextmanager
def frozen(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Covers these modules, and not their children. Afterwards each is as it was."""
    with ExitStack() as undo:
        for module in modules:
            for weight in module.parameters(recurse=False):
                if weight.requires_grad and not weight.is_inference():
                    undo.callback(weight.requires_grad_, True)
                    weight.requires_grad_(False)
            if shortcut := _shortcut(module):
                vars(module)["forward"] = partial(_unless_watched, shortcut, module.forward)
                undo.callback(vars(module).pop, "forward")
        yield
