"""The SODEF paper's models and threats, at each scale."""

from dataclasses import dataclass, replace
from typing import Any

from seawall.auditing.protocols.autoattack import AutoAttack
from seawall.auditing.protocols.sodef_paper import SodefPaper
from seawall.experiments.lab import RATES, Lab, Trainee

PLAIN, ROBUST = "plain", "PGD-trained"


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
    "small": Size(
        *(500, "standard", SodefPaper(), AutoAttack(separately=True, iterations=20, queries=500), 100),
        backbone={"network": "cnn", "width": 0.5, "epochs": 2, "batch_size": 128, "checks": 1},
        head={"epochs": 3, "checks": 1},
    ),
    "smoke": Size(
        *(8, "quick", SodefPaper(2), AutoAttack(separately=True, iterations=1, queries=2), 2),
        backbone={"network": "cnn", "width": 0.1, "epochs": 0.3, "batch_size": 64, "checks": 1},
        head={"epochs": 0.3, "checks": 1},
    ),
}
HEADS: dict[str, tuple[str, dict[str, Any]]] = {
    "ODE": ("odenet", {}),
    "TisODE": ("tisode", {}),
    "SODEF": ("sodef", {}),
    "SODEF, equation (7)": ("sodef", {"regulariser": "equation7", "penalties": (1, 0.05, 0.05), "head_lr": 2e-3}),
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


def eps(lab: Lab) -> float:
    """The paper's 0.1 on CIFAR is in normalised units, with a standard deviation of 0.2."""
    return 0.02 if lab.colour else 0.3 if lab.data_name == "mnist" else 0.06


def threat_words(lab: Lab) -> str:
    return f"Linf {eps(lab):g} in pixel units" + ", the paper's 0.1 in normalised units" * lab.colour


def backbone(lab: Lab, kind: str = PLAIN) -> Trainee:
    settings = SIZES[lab.scale].backbone | {"flip": lab.colour}
    if kind == ROBUST:
        return Trainee(f"{kind} backbone", "pgd-at", RATES | settings | {"eps": eps(lab)})
    return Trainee(f"{kind} backbone", "simple", settings)


def model(lab: Lab, name: str, kind: str = PLAIN, frozen: bool = False, **settings: Any) -> Trainee:
    """At the paper's scale, a plain backbone learns along with its head unless it is `frozen`."""
    if name == "no ODE":
        return backbone(lab, kind)
    recipe, own = HEADS[name]
    title = " ".join([name, f"on {kind}", *["frozen"] * frozen, *(f"{k} {v}" for k, v in settings.items())])
    if lab.scale == "paper" and kind == PLAIN and not (frozen or own.get("finetune")):
        return Trainee(title, recipe, own | settings, paper=True)
    trainee = Trainee(title, recipe, SIZES[lab.scale].head | own | settings, backbone=backbone(lab, kind))
    return trainee if lab.scale == "paper" else replace(trainee, name=title.replace(" frozen", ""))


def ablation(lab: Lab, name: str) -> Trainee:
    field, output = ABLATIONS[name]
    head = {"field": field, "output": output, "dimension": len(lab.splits[0].names), "regulariser": "none"}
    if lab.scale == "paper":
        return Trainee(name, "sodef", head, paper=True)
    shares = {"finetune": True, "backbone_share": 0, "projection_share": 0, "field_share": 1}
    return Trainee(name, "sodef", SIZES[lab.scale].backbone | head | shares | {"flip": lab.colour})


def label(lab: Lab, attacked: int, threat: str) -> str:
    words = f"{lab.data_name}, {min(attacked, len(lab.test)):,} attacked test images, {threat}."
    if lab.scale == "paper":
        return f"The paper's settings, with a ResNet-18 trained here in place of its pretrained networks. {words}"
    settings = SIZES[lab.scale].backbone
    return (
        f"Reduced scale ({lab.scale}). {words} Reduced: a {settings['network']} backbone of width "
        f"{settings['width']:g}, trained for {settings['epochs']:g} epochs; short training of the heads."
    )
