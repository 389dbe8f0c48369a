"""The layers of a stored run's model. Nothing that a file names is imported: the user gives their own code again."""

from dataclasses import dataclass

from torch import nn

from seawall.models.libraries import is_library, library_model
from seawall.nets.enlarge import enlarged
from seawall.nets.normalise import Normalise
from seawall.runtime.errors import InputError, look_up
from seawall.runtime.progress import tell
from seawall.runtime.seeds import seeded
from seawall.training.networks import NetworkFunction, Networks
from seawall.training.plan import BackboneRecord, Plan, digest_of_part
from seawall.training.recipe import Recipe
from seawall.training.registry import Registry
from seawall.training.settings import convert, settings_of, with_settings


@dataclass(frozen=True)
class UserCode:
    recipe: Recipe | None = None
    network: str | NetworkFunction | None = None
    backbone: nn.Module | None = None  # without the normalisation that seawall gave it


NO_CODE = UserCode()


def rebuild(plan: Plan, registry: Registry, code: UserCode = NO_CODE) -> nn.Module:
    """With untrained weights."""
    if code.recipe and "architecture" in plan.code_digests:
        architecture = code.recipe.architecture
    else:
        architecture = look_up("architecture", plan.architecture, registry.architectures)()
    for key in "network", "width", "standardise", *settings_of(architecture, with_derived=True):
        if key not in plan.settings:
            raise InputError(f"The run's record has no setting '{key}'. It is damaged, or its recipe has changed.")
    architecture = with_settings(architecture, plan.settings)
    network = registry.network(str(plan.settings["network"]))
    if "network" in plan.code_digests:
        network = code.network or (code.recipe.network if code.recipe else network)
    for name, part in {"architecture": architecture, "network": network, "backbone": code.backbone}.items():
        if name in plan.code_digests and digest_of_part(name, part) != plan.code_digests[name]:
            tell(f"Warning: the code of the {name}, or the version of Python, has changed since the run was trained.")
    with seeded(0):
        networks = Networks(
            plan.inputs,
            network,
            width=convert("width", plan.settings["width"], float),
            standardise=convert("standardise", plan.settings["standardise"], bool),
            backbone=rebuild_backbone(plan.backbone, registry, code.backbone) if plan.backbone else None,
        )
        return architecture.build(networks)


def rebuild_backbone(record: BackboneRecord, registry: Registry, code: nn.Module | None = None) -> nn.Module:
    if record.run:
        return rebuild(record.run, registry)
    model = library_model(record.source, record.classes).model if is_library(record.source) else code
    if model is None:
        raise InputError("The run's record does not say what its backbone is. It is damaged.")
    normalised = nn.Sequential(Normalise(record.mean, record.std), model) if record.mean else model
    return enlarged(normalised, record.enlarged_to)
