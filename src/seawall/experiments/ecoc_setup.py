"""The ECOC paper's models and attacks, at each scale."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from seawall.attacks.nearest_error import CarliniWagner
from seawall.auditing.protocols.ecoc_paper import EcocPaper
from seawall.defences.ecoc.recipes import ADVERSARIAL_SCHEDULE
from seawall.experiments.workspace import RATES, ModelSpec, Workspace


@dataclass(frozen=True)
class Size:
    images: int
    attacks: EcocPaper
    effort: str
    training: dict[str, Any]  # in place of the paper's settings
    adversarial: dict[str, Any]  # for Table 4's models, on top of `training`
    on_colour: dict[str, Any] = field(default_factory=dict)  # on top of `adversarial`


OUR_OPTIMISER = {**RATES, "batch_size": 64, "momentum": 0.8, "weight_decay": 0, "checks": 1}
ADVERSARIAL_OPTIMISER = {
    name: getattr(ADVERSARIAL_SCHEDULE, name) for name in ("lr", "muon_lr", "batch_size", "momentum", "weight_decay")
}
SIZES = {
    "paper": Size(2000, EcocPaper(), "standard", {}, {}),
    "large": Size(
        500,
        EcocPaper(50, CarliniWagner(steps=30, searches=3, lr=0.1, first_constant=0.3)),
        "standard",
        {"network": "table5", "width": 1, "epochs": 6, **RATES, "batch_size": 128, "weight_decay": 0.02, "checks": 1},
        {"eps_warmup": 0.5},
    ),
    "small": Size(
        200,
        EcocPaper(20, CarliniWagner(steps=30, searches=3, lr=0.1, first_constant=0.3)),
        "standard",
        {"network": "table5", "width": 0.25, "epochs": 0.7, **OUR_OPTIMISER},
        {"network": "cnn", "epochs": 0.5},
        # The schedule of `ecoc-indadvt`, shortened. Under it, no bit stayed constant on CIFAR-10.
        {"width": 0.5, "epochs": 3, "eps_warmup": 0.5, **ADVERSARIAL_OPTIMISER},
    ),
    "smoke": Size(
        8,
        EcocPaper(2, CarliniWagner(steps=2, searches=1)),
        "quick",
        {"network": "cnn", "width": 0.1, "epochs": 0.15, **OUR_OPTIMISER},
        {},
    ),
}
# At full width, Table 5's network passes the paper's accuracy on CIFAR-10 with the first of these.
LONG_SINGLE = {"epochs": 8, "momentum": 0.9, "weight_decay": 0.02}
LONG_ENSEMBLE = LONG_SINGLE | {"epochs": 4, "batch_size": 128}
WARM_START = {**RATES, "epochs": 1, "batch_size": 128, "weight_decay": 0.02, "checks": 1}
BASELINE = "PGD-trained CNN"


def _by_name(*specs: ModelSpec) -> dict[str, ModelSpec]:
    return {spec.name: spec for spec in specs}


MODELS = _by_name(
    ModelSpec("SIMPLE", "simple"),
    *(ModelSpec(f"ENSEMBLE{members}", "ensemble", {"members": members}) for members in (6, 16)),
    *(
        ModelSpec(f"ECOC({bits},{heads})", "ecoc", {"bits": bits, "heads": heads, "code": "random"})
        for bits in (16, 32, 64)
        for heads in (4, 2, 1)
    ),
)
ADVERSARIAL_MODELS = _by_name(
    *(
        ModelSpec(f"IndAdvT {steps}", "ecoc-indadvt", {"attack_steps": steps, "linear_attack": False})
        for steps in (2, 5)
    ),
    *(ModelSpec(f"RegAdvT {steps}", "ecoc-regadvt", {"attack_steps": steps}) for steps in (2, 5, 10)),
)


def eps(workspace: Workspace) -> float:
    return 0.031 if workspace.colour else 0.06


def _scaled(workspace: Workspace, spec: ModelSpec) -> ModelSpec:
    if workspace.scale == "paper":
        return ModelSpec(spec.name, spec.recipe, spec.settings, paper=True)
    return spec.with_settings(**SIZES[workspace.scale].training, flip=workspace.colour, noise=0)


def model(workspace: Workspace, name: str) -> ModelSpec:
    """Those of Table 4 have the paper's training attack at every scale."""
    if name in MODELS:
        return _scaled(workspace, MODELS[name])
    spec = ADVERSARIAL_MODELS[name].with_settings(
        eps=eps(workspace), bits=16, code="random", step_size=1 / 3, eps_warmup=0
    )
    size = SIZES[workspace.scale]
    return _scaled(workspace, spec).with_settings(**size.adversarial | (size.on_colour if workspace.colour else {}))


def trained_longer(workspace: Workspace, name: str, width: float) -> ModelSpec:
    """Only the small scale has models that are too weak, so the others keep theirs."""
    spec = model(workspace, name)
    if workspace.scale != "small":
        return spec
    schedule = LONG_SINGLE if spec.recipe == "simple" else LONG_ENSEMBLE
    return replace(spec, variant=f"long {width:g}").with_settings(**schedule, width=width)


def warm_started(workspace: Workspace, name: str, start: ModelSpec) -> ModelSpec:
    """An ensemble whose members all start as copies of one trained network."""
    short = {"epochs": start.settings["epochs"]} if workspace.scale == "smoke" else {}
    spec = replace(MODELS[name], name=f"{name}, warm start", backbone=start, variant=start.variant)
    return spec.with_settings(**WARM_START | short, flip=workspace.colour)


def baseline(workspace: Workspace, rival: ModelSpec) -> ModelSpec:
    """A PGD-trained CNN that gets as long to train as its rival took. At the large scale, its default is less work."""
    if workspace.scale == "large":
        return ModelSpec(BASELINE, "pgd-at", {"eps": eps(workspace)})
    settings = {
        "network": "cnn",
        "width": 0.1 if workspace.scale == "smoke" else 0.5,
        "eps": eps(workspace),
        "flip": workspace.colour,
    }
    rates = {name: rival.settings.get(name, rate) for name, rate in RATES.items()}
    spec = ModelSpec(f"{BASELINE}, time of {rival.name}", "pgd-at", settings | rates | {"checks": 2})
    return workspace.with_time_budget(spec, workspace.seconds(rival))


def label(
    workspace: Workspace, example: ModelSpec, attacked: int, fewer_models: bool, paper_attacks: bool = True
) -> str:
    """What the figures were measured on, and what this scale reduces."""
    words = f"{workspace.data_name}, {attacked:,} attacked test images, Linf {eps(workspace):g} in pixel units."
    if workspace.scale == "paper":
        return f"The paper's settings. {words}"
    recipe, attacks = workspace.config(example).recipe, SIZES[workspace.scale].attacks
    fewer = "fewer models; " if fewer_models else ""
    steps = (
        f"; {attacks.pgd_steps} PGD steps; C&W with {attacks.carlini_wagner.searches} searches of "
        f"{attacks.carlini_wagner.steps} steps"
    )
    return (
        f"Reduced scale ({workspace.scale}). {words} Reduced: {fewer}{recipe.network} networks of width "
        f"{recipe.width:g}; {recipe.schedule.epochs:g} epochs with Muon{steps if paper_attacks else ''}."
    )


def additions(workspace: Workspace, specs: Iterable[ModelSpec]) -> str:
    """A sentence for a caption, where IndAdvT has help that its rival lacks."""
    settings = [workspace.config(spec).plan.settings for spec in specs if spec.recipe == "ecoc-indadvt"]
    used = [name for name in ("stop_at_error", "balanced") if any(one.get(name) for one in settings)]
    return f" IndAdvT has our {' and '.join(used)}, which RegAdvT and the paper lack." if used else ""
