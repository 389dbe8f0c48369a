"""A model's description, and the model that it describes."""

import copy
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor, nn

from seawall.defences.baselines.voting import SoftVoting
from seawall.defences.ecoc.code_design import design_code
from seawall.defences.ecoc.code_search import search_code
from seawall.defences.ecoc.codes import read_code
from seawall.defences.ecoc.model import ECOC
from seawall.defences.sodef.model import SODEF
from seawall.models.foreign import is_library, library_model
from seawall.models.surgery import take_apart
from seawall.nets.catalogue import initialise, make_network
from seawall.nets.normalise import AsColour, Normalise
from seawall.runtime.errors import InputError, require_positive, unknown
from seawall.training.heads import Head

KINDS = "single", "voting", "ecoc"


@dataclass(frozen=True)
class Architecture:
    kind: str
    network: str = "table5"  # or an untrained torchvision:NAME or timm:NAME
    width: float = 1.0
    members: int = 1  # of a voting ensemble
    bits: int = 16  # N of ECOC(N, K)
    heads: int = 1  # K of ECOC(N, K): the bits that share one trunk
    code: str = "designed"  # or "random", the paper's search, or the path of a matrix
    standardise: bool = True  # normalise the pixels and use our initialisation; the ECOC paper does neither

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise unknown("kind of model", self.kind, KINDS)
        require_positive(width=self.width, members=self.members, bits=self.bits, heads=self.heads)


@dataclass(frozen=True)
class Inputs:
    """What a model takes and gives."""

    shape: tuple[int, int, int]
    class_names: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]


@lru_cache(maxsize=16)
def _found_code(way: str, classes: int, bits: int, seed: int) -> Tensor:
    return (design_code if way == "designed" else search_code)(classes, bits, seed=seed)


def choose_code(architecture: Architecture, classes: int, seed: int) -> Tensor | None:
    if architecture.kind != "ecoc":
        return None
    if architecture.code in ("designed", "random"):
        return _found_code(architecture.code, classes, architecture.bits, seed).clone()
    code = read_code(Path(architecture.code).expanduser())
    if len(code) != classes:
        raise InputError(f"The code in {architecture.code} has {len(code)} rows, but the data has {classes} classes.")
    return code


def _new_network(architecture: Architecture, inputs: Inputs, outputs: int, heads: int) -> nn.Module:
    if is_library(architecture.network):
        body: nn.Module = nn.Sequential(AsColour(), library_model(architecture.network, outputs).model)
        body = nn.Sequential(*take_apart(body, inputs.shape)[:2])
    else:
        body = make_network(architecture.network, inputs.shape, outputs, architecture.width, heads)
        if architecture.standardise:
            initialise(body)
        for weight in body.parameters():
            if weight.ndim == 4:
                weight.data = weight.data.to(memory_format=torch.channels_last)
    return nn.Sequential(Normalise(inputs.mean, inputs.std) if architecture.standardise else nn.Identity(), body)


def build(
    architecture: Architecture,
    inputs: Inputs,
    code: Tensor | None,
    head: Head | None = None,
    backbone: nn.Module | None = None,
) -> nn.Module:
    """A model from pixels in [0, 1] to class scores. Its weights are new, but for those it copies from `backbone`."""
    classes, heads = len(inputs.class_names), architecture.heads
    given = None if backbone is None else take_apart(backbone, inputs.shape)

    def network(outputs: int, heads: int = 1) -> nn.Module:
        if given is None:
            return _new_network(architecture, inputs, outputs, heads)
        fits = code is None and given.classes == outputs
        last = copy.deepcopy(given.last) if fits else nn.Linear(given.features, outputs)
        return nn.Sequential(copy.deepcopy(given.body), last).requires_grad_()

    # Under `vmap`, BatchNorm fails in bfloat16, and another library's layers may not work at all.
    alike = given is None and architecture.network in ("table5", "cnn")
    if code is not None:
        if code.shape[1] % heads:
            raise InputError(f"ECOC({code.shape[1]}, {heads}) cannot be built: heads must divide the number of bits.")
        return ECOC([network(heads, heads) for _ in range(code.shape[1] // heads)], code, alike)
    if architecture.kind == "voting":
        return SoftVoting([network(classes) for _ in range(architecture.members)], alike)
    if head is None:
        return network(classes)
    parts = given or take_apart(network(classes), inputs.shape)
    readout = parts.last if parts.classes == classes else nn.Linear(parts.features, classes)
    return SODEF(parts.body, readout, head.build(parts.features, classes))
