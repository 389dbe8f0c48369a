"""From a recipe, some images and a user's settings to the configuration of one run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from seawall.data.images import ImageSet
from seawall.data.symmetry import is_symmetric
from seawall.models.libraries import is_library
from seawall.runtime.errors import InputError, unknown
from seawall.runtime.ranks import ALONE, Ranks
from seawall.runtime.seeds import seeded
from seawall.runtime.user_code import import_function, name_of
from seawall.threats.catalogue import parse_eps
from seawall.training.backbones import Backbone
from seawall.training.networks import Inputs, NetworkFunction, Networks, takes_width
from seawall.training.phase import Phase, batches_of
from seawall.training.plan import Plan, digest_of_part
from seawall.training.recipe import Recipe, RecipeFunction, Task, phases_of
from seawall.training.registry import Registry, recipe_name
from seawall.training.settings import require_at_most, settings_of, threat_of, with_settings

IMAGES_FOR_MEAN = 200


@dataclass(frozen=True)
class RunConfig:
    plan: Plan
    recipe: Recipe
    network: str | NetworkFunction  # the recipe's, with a defence's network as its function
    backbone: nn.Module | None

    def build(self) -> nn.Module:
        """The model before training."""
        recipe = self.recipe
        with seeded(self.plan.seed):
            networks = Networks(self.plan.inputs, self.network, recipe.width, recipe.standardise, self.backbone)
            return recipe.architecture.build(networks)

    def phases(self) -> list[Phase]:
        plan = self.plan
        return phases_of(self.recipe, len(plan.inputs.class_names), plan.backbone.classes if plan.backbone else None)


def open_recipe(recipe: str | RecipeFunction, registry: Registry) -> str | RecipeFunction:
    """The name of one of seawall's recipes, or the user's function."""
    if isinstance(recipe, str) and ":" in recipe:
        return import_function(recipe)
    if not callable(recipe) and not (isinstance(recipe, str) and recipe in registry.recipes):
        if isinstance(recipe, Recipe):
            raise InputError("Give a function that takes a pieces.Task and returns this recipe.")
        raise unknown("recipe", recipe, [*registry.recipes, "file.py:function"])
    return recipe


def open_network(network: str | NetworkFunction) -> str | NetworkFunction:
    """A network as a user gave it, and never as a file stores it: this imports their code."""
    if isinstance(network, nn.Module):
        raise InputError("network takes a function (shape, outputs) that builds a module. Give a module as backbone.")
    if callable(network):
        return network
    return import_function(str(network)) if ":" in str(network) and not is_library(network) else str(network)


def make_recipe(source: str | RecipeFunction, task: Task, registry: Registry) -> Recipe:
    if isinstance(source, str):
        return registry.recipe(source, task)
    try:
        recipe = source(task)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The recipe {name_of(source)}(task) failed with {type(error).__name__}: {error}") from error
    if not isinstance(recipe, Recipe):
        raise InputError(f"The recipe {name_of(source)} must return a pieces.Recipe, not {type(recipe).__name__}.")
    return recipe


def effective_settings(
    recipe: Recipe, classes: int, backbone_classes: int | None, registry: Registry
) -> dict[str, Any]:
    """The settings that would change this run, with their values."""
    phases = phases_of(recipe, classes, backbone_classes)
    unused = recipe.architecture.unused_settings(phases)
    if backbone_classes is not None:
        unused |= {"network", "width", "standardise"}
    if not takes_width(registry.network(recipe.network)):
        unused.add("width")
    if not any(phase.threat for phase in phases):
        unused.add("eps_warmup")
    if not any(phase.objective is recipe.objective for phase in phases):
        unused |= settings_of(recipe.objective).keys()
    if all(phase.precise for phase in phases):
        unused.add("precision")
    if all(phase.encoder for phase in phases):
        unused |= settings_of(recipe.augmentation).keys()
    return {key: value for key, value in _all_settings(recipe).items() if key not in unused}


def _all_settings(recipe: Recipe, with_derived: bool = False) -> dict[str, Any]:
    return {"network": name_of(recipe.network)} | settings_of(recipe, with_derived)


def configure(
    source: str | RecipeFunction,
    images: ImageSet,
    registry: Registry,
    *,
    data_name: str = "",
    paper: bool = False,
    settings: Mapping[str, Any] | None = None,
    seed: int = 0,
    backbone: Backbone | None = None,
    ranks: Ranks = ALONE,
) -> RunConfig:
    """`source` is what `open_recipe` returned, and `data_name` is empty for a user's own images."""
    settings = dict(settings or {})
    task = Task(
        data=data_name,
        colour=images.shape[0] > 1,
        classes=len(images.names),
        images=len(images),
        paper=paper,
        eps=parse_eps(settings["eps"]) if "eps" in settings else None,
        norm=str(settings.get("norm", "linf")).lower(),
        backbone=backbone is not None,
        symmetric=images.shape[0] > 1 and is_symmetric(images),
    )
    name = source if isinstance(source, str) else recipe_name(source)
    recipe = make_recipe(source, task, registry)
    if not threat_of(recipe.objective):
        if task.eps:
            raise InputError("This recipe trains without adversarial examples, so it takes no eps.")
        settings.pop("eps", None)  # an eps of 0 asks for what the recipe does
    recipe = _changed(recipe, settings)
    effective = effective_settings(recipe, task.classes, backbone.record.classes if backbone else None, registry)
    for key in settings:
        if key in settings_of(recipe).keys() - effective.keys() or (key == "network" and backbone):
            reason = "its backbone and its other settings" if backbone else "its other settings"
            raise InputError(f"The setting '{key}' would have no effect on {name}, given {reason}. Leave it out.")
        if key not in effective:
            raise unknown(f"{name} setting", key, effective)
    require_at_most(max(32, *images.shape[1:]), shift=recipe.augmentation.shift)

    def resolve() -> dict[str, Any]:
        return settings_of(replace(recipe, architecture=recipe.architecture.resolved(task.classes, seed)), True)

    # Every value goes through its stored form, so that loading the run builds the very same model.
    recipe = with_settings(recipe, ranks.decide(resolve))
    digests = _code_digests(source, recipe, backbone, registry)
    plan = Plan(
        name=name,
        architecture=recipe.architecture.kind,
        settings=_all_settings(recipe, with_derived=True),
        inputs=_inputs(images),
        data_digest=images.digest(),
        seed=seed,
        backbone=backbone.record if backbone else None,
        task=task,
        code_digests=digests,
        needs=_needs(digests, network_was_set="network" in settings),
    )
    return RunConfig(ranks.share(plan), recipe, registry.network(recipe.network), backbone.model if backbone else None)


def _changed(recipe: Recipe, settings: Mapping[str, Any]) -> Recipe:
    changed = with_settings(recipe, {key: value for key, value in settings.items() if key != "network"})
    return replace(changed, network=open_network(settings["network"])) if "network" in settings else changed


def _code_digests(
    source: str | RecipeFunction, recipe: Recipe, backbone: Backbone | None, registry: Registry
) -> dict[str, str]:
    parts: dict[str, Any] = {}
    if not isinstance(source, str):
        # What the function returned, since that alone reaches the run.
        parts["recipe"] = recipe.objective, recipe.schedule, recipe.augmentation, recipe.architecture.kind
    if registry.architectures.get(recipe.architecture.kind) is not type(recipe.architecture):
        parts["architecture"] = recipe.architecture
    if not isinstance(recipe.network, str) and backbone is None:
        parts["network"] = recipe.network
    if backbone and backbone.code is not None:
        parts["backbone"] = backbone.code
    return {name: digest_of_part(name, part) for name, part in parts.items()}


def _needs(digests: Mapping[str, str], network_was_set: bool) -> tuple[str, ...]:
    """The objective is not among them: a trained model runs without it."""
    given_as = {"architecture": "recipe", "network": "network" if network_was_set else "recipe", "backbone": "backbone"}
    return tuple(dict.fromkeys(given_as[part] for part in digests if part in given_as))


def _inputs(images: ImageSet) -> Inputs:
    sample = images.sample(IMAGES_FOR_MEAN, seed=0)
    sums, squares = torch.zeros(2, images.shape[0], dtype=torch.float64)
    for pixels, _ in batches_of(sample, IMAGES_FOR_MEAN):
        sums += pixels.sum((0, 2, 3), dtype=torch.float64)
        squares += pixels.double().square().sum((0, 2, 3))
    count = len(sample) * images.shape[1] * images.shape[2]
    mean, std = sums / count, ((squares - sums**2 / count) / max(1, count - 1)).clamp_min(1e-4).sqrt()
    # Rounded, so that the plan is the same on every machine.
    means, stds = (tuple(round(value, 3) for value in values.tolist()) for values in (mean, std))
    return Inputs(images.shape, images.names, means, stds)
