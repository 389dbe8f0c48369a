"""Networks by name."""

from collections.abc import Callable
from functools import partial

from torch import nn

from seawall.nets.compact import cnn, resnet, smooth_resnet
from seawall.nets.sparse import SparseCNN
from seawall.nets.table5 import Table5
from seawall.runtime.errors import look_up

NETWORKS: dict[str, Callable[[tuple[int, int, int], int, float], nn.Module]] = {
    "table5": Table5,
    "cnn": cnn,
    "resnet": resnet,
    "smooth-resnet": smooth_resnet,
    "sparse-cnn": SparseCNN,
    "strided-sparse-cnn": partial(SparseCNN, strided=True),
}


def make_network(name: str, shape: tuple[int, int, int], outputs: int, width: float, heads: int = 1) -> nn.Module:
    """Only Table 5's network has separate heads. In the others, each output's row of the last layer is its head."""
    build = look_up("network", name, NETWORKS)
    return Table5(shape, outputs, width, heads) if build is Table5 else build(shape, outputs, width)


def initialise(network: nn.Module) -> None:
    """He initialisation. PyTorch's default shrinks the signal at each layer, so Table 5's network starts slowly."""
    if isinstance(network, SparseCNN):
        return  # it has drawn its own weights
    for layer in (module for module in network.modules() if isinstance(module, nn.Conv2d | nn.Linear)):
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
    if isinstance(network, Table5):
        network.start_shallow()
