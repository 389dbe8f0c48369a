"""The SODEF paper's models and threats, at each scale."""

from dataclasses import dataclass
from typing import Any

from seawall.auditing.protocols.autoattack import AutoAttack
from seawall.auditing.protocols.sodef_paper import SodefPaper
from seawall.experiments.workspace import RATES, ModelSpec, Workspace

PLAIN, ROBUST = "plain", "PGD-trained"
LEARNT = "SODEF, learnt with its backbone"


@dataclass(frozen=True)
class Size:
    images: int
    effort: str
    attacks: SodefPaper
    autoattack: AutoAttack
    autoattack_images: int
    backbone: dict[str, Any]
    head: dict[str, Any]


PUBLISHED_BACKBONE = {"network": "torchvision:resnet18", "epochs": 150, "lr": 1e-3, "muon_lr": 0, "batch_size": 128}
SIZES = {
    "paper": Size(10_000, "standard", SodefPaper(), AutoAttack(separately=True), 10_000, PUBLISHED_BACKBONE, {}),
    "large": Size(
        2_000,
        "standard",
        SodefPaper(),
        AutoAttack(separately=True),
        500,
        PUBLISHED_BACKBONE | {"epochs": 15},
        {"epochs": 15},
    ),
    "small": Size(
        images=500,
        effort="standard",
        attacks=SodefPaper(),
        autoattack=AutoAttack(separately=True, iterations=20, queries=500),
        autoattack_images=100,
        backbone={"network": "cnn", "width": 0.5, "epochs": 2, "batch_size": 128, "checks": 1},
        head={"epochs": 3, "checks": 1},
    ),
    "smoke": Size(
        images=8,
        effort="quick",
        attacks=SodefPaper(2),
        autoattack=AutoAttack(separately=True, iterations=1, queries=2),
        autoattack_images=2,
        backbone={"network": "cnn", "width": 0.1, "epochs": 0.3, "batch_size": 64, "checks": 1},
        head={"epochs": 0.3, "checks": 1},
    ),
}
HEADS: dict[str, tuple[str, dict[str, Any]]] = {
    "ODE": ("odenet", {}),
    "TisODE": ("tisode", {}),
    "SODEF": ("sodef", {}),
    "SODEF, equation (7)": (
        "sodef",
        {"field": "sine", "regulariser": "equation7", "penalties": (1, 0.05, 0.05), "head_lr": 2e-3},
    ),
    "SODEF, fine-tuned": ("sodef", {"finetune": True}),
    "V alone": ("sodef", {"field": "none", "regulariser": "none"}),
}
# Tables 4 and 6: the field and the last layer.
ABLATIONS = {
    "linear SODEF": ("stable-linear", "max-distance"),
    "Net1": ("stable-linear", "orthogonal"),
    "Net2": ("stable-linear", "trainable"),
    "Net3": ("linear", "max-distance"),
    "NetA": ("none", "trainable"),
    "NetB": ("none", "max-distance"),
}


def eps(workspace: Workspace) -> float:
    """The paper's 0.1 on CIFAR is in normalised units, with a standard deviation of 0.2."""
    return 0.02 if workspace.colour else 0.3 if workspace.data_name == "mnist" else 0.06


def threat_words(workspace: Workspace) -> str:
    words = f"Linf {eps(workspace):g} in pixel units"
    return f"{words}, the paper's 0.1 in normalised units" if workspace.colour else words


def backbone(workspace: Workspace, kind: str = PLAIN) -> ModelSpec:
    settings = SIZES[workspace.scale].backbone | {"flip": workspace.colour}
    if kind == ROBUST:
        return ModelSpec(f"{kind} backbone", "pgd-at", RATES | settings | {"eps": eps(workspace)})
    return ModelSpec(f"{kind} backbone", "simple", settings)


def model(workspace: Workspace, name: str, kind: str = PLAIN, frozen: bool = False, **settings: Any) -> ModelSpec:
    """At the paper's scale, a plain backbone learns along with its head unless it is `frozen`."""
    if name == "no ODE":
        return backbone(workspace, kind)
    recipe, own = HEADS[name]
    # Below the paper's scale every backbone is frozen, so the experiments share their runs.
    where = f"on {kind} frozen" if frozen and workspace.scale == "paper" else f"on {kind}"
    title = " ".join([name, where, *(f"{key} {value}" for key, value in settings.items())])
    if workspace.scale == "paper" and kind == PLAIN and not (frozen or own.get("finetune")):
        return ModelSpec(title, recipe, own | settings, paper=True)
    return ModelSpec(title, recipe, SIZES[workspace.scale].head | own | settings, backbone=backbone(workspace, kind))


def learnt(workspace: Workspace) -> ModelSpec:
    """The paper's sine field, which learns together with a new backbone. The gain under its attacks grows with T."""
    head = {
        "field": "bistable-sine",
        "regulariser": "gathering",
        "penalties": (0.002, 1, 1),
        "dimension": max(16, len(workspace.splits[0].names)),
    }
    shares = {
        "finetune": True,
        "backbone_share": 0,
        "field_share": 0.8,
        "time": 1 if workspace.scale == "smoke" else 10,
    }
    network = {"network": "resnet", "width": 1} if workspace.scale == "small" else {}
    return ModelSpec(
        LEARNT, "sodef", SIZES[workspace.scale].backbone | network | head | shares | {"flip": workspace.colour}
    )


def ablation(workspace: Workspace, name: str) -> ModelSpec:
    field, output = ABLATIONS[name]
    head = {"field": field, "output": output, "dimension": len(workspace.splits[0].names), "regulariser": "none"}
    if workspace.scale == "paper":
        return ModelSpec(name, "sodef", head, paper=True)
    shares = {"finetune": True, "backbone_share": 0, "projection_share": 0, "field_share": 1}
    return ModelSpec(name, "sodef", SIZES[workspace.scale].backbone | head | shares | {"flip": workspace.colour})


def label(workspace: Workspace, attacked: int, threat: str) -> str:
    words = f"{workspace.data_name}, {min(attacked, len(workspace.test)):,} attacked test images, {threat}."
    if workspace.scale == "paper":
        return f"The paper's settings, with a ResNet-18 trained here in place of its pretrained networks. {words}"
    settings = SIZES[workspace.scale].backbone
    return (
        f"Reduced scale ({workspace.scale}). {words} Reduced: a {settings['network']} backbone of width "
        f"{settings.get('width', 1):g}, trained for {settings['epochs']:g} epochs; short training of the heads."
    )
