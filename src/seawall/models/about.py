"""What seawall knows of a model that it trained or opened. It travels on the module, as `model.about`."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from seawall.data.framing import Framing
from seawall.data.seen import SeenImages
from seawall.models.modes import DROPOUT_SWITCHED_OFF, enter_eval_mode, has_eval_part


@dataclass(frozen=True)
class About:
    source: str = ""  # as a command line would name the model
    shape: tuple[int, int, int] | None = None  # (channels, height, width)
    class_names: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()  # a second name for each class, such as its WordNet ID
    framing: Framing | None = field(default=None, repr=False)  # a published model's own resize and crop
    opened_with: dict[str, Any] = field(default_factory=dict)  # the weights, mean and std that the user gave
    seen: SeenImages | None = field(default=None, repr=False)  # a run's training and validation images
    plan: Any = None  # a run's
    metrics: list[dict[str, Any]] = field(default_factory=list)  # of a run's training
    warnings: tuple[str, ...] = ()  # what went wrong in a run's training, as sentences


def label(model: nn.Module, known: About) -> nn.Module:
    """The model in eval mode, with what is known of it."""
    mixed = has_eval_part(model)
    if enter_eval_mode(model) and mixed and not known.plan:
        known = replace(known, warnings=(*known.warnings, DROPOUT_SWITCHED_OFF))
    for module in model.modules() if known.plan else ():  # training leaves a run's parts in either mode
        module.training = False
    vars(model)["about"] = known
    return model


def about(model: Any) -> About:
    known = getattr(model, "__dict__", {}).get("about")
    return known if isinstance(known, About) else About()
