"""Published models by name, each with the preprocessing and the labels that its library gives it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from seawall.data.classes import IMAGENET_CLASSES
from seawall.data.framing import Framing
from seawall.models.about import About
from seawall.nets.normalise import PerChannel
from seawall.runtime.errors import InputError, import_extra, look_up, unknown

TIMM_SETTINGS = "input_size", "interpolation", "crop_pct", "crop_mode"


@dataclass(frozen=True)
class Foreign:
    """A model, and what its own configuration says of its input."""

    model: nn.Module
    known: About
    mean: PerChannel | None = None
    std: PerChannel | None = None


def is_library(source: str) -> bool:
    return ":" in source and source.partition(":")[0] in LIBRARIES


def library_model(source: str, classes: int | None) -> Foreign:
    """With `classes`, a new network; without, the published one."""
    library, _, name = source.partition(":")
    return look_up("library", library, LIBRARIES)(name, classes)


def _download_failed(source: str, error: Exception) -> InputError:
    return InputError(f"Could not get the published weights of {source} ({error}). Give a weights file instead.")


def torchvision_model(name: str, classes: int | None) -> Foreign:
    from torchvision import models

    look_up("torchvision network", name, dict.fromkeys(models.list_models(models)))
    published = models.get_model_weights(name).DEFAULT
    settings = published.transforms()
    known = About()
    if classes in (None, IMAGENET_CLASSES):
        sizes = {"crop_size": settings.crop_size[0], "resize_size": settings.resize_size[0]}
        framing = Framing("torchvision", sizes | {"interpolation": settings.interpolation.value})
        known = About(shape=framing.shape, class_names=tuple(published.meta["categories"]), framing=framing)
    try:
        options = {"num_classes": classes} if classes else {"weights": published}
        if classes and name in ("inception_v3", "googlenet"):
            # Their published weights, and any that are tuned from those, expect this second normalisation.
            options |= {"transform_input": True, "init_weights": True}
        model = models.get_model(name, **options)
    except OSError as error:
        raise _download_failed(f"torchvision:{name}", error) from None
    return Foreign(model, known, settings.mean, settings.std)


def timm_model(name: str, classes: int | None) -> Foreign:
    timm = import_extra("timm")
    name = name.removeprefix("timm/")
    if not timm.is_model(name):
        raise unknown("timm network", name, timm.list_models())
    try:
        model = timm.create_model(name, pretrained=not classes, num_classes=classes)
    except Exception as error:  # the hub's client has error types of its own
        raise _download_failed(f"timm:{name}", error) from None
    settings, known = model.pretrained_cfg, About()
    if model.num_classes == settings["num_classes"]:
        resolved = timm.data.resolve_model_data_config(model)
        framing = Framing("timm", _plain({key: resolved[key] for key in TIMM_SETTINGS}))
        known = About(shape=settings["input_size"], framing=framing if settings["input_size"][0] == 3 else None)
        if subset := timm.data.infer_imagenet_subset(model):
            info = timm.data.ImageNetInfo(subset)
            names = tuple(description.split(",")[0] for description in info.label_descriptions())
            known = replace(known, class_names=names, aliases=tuple(info.label_names()))
    return Foreign(model, known, settings["mean"], settings["std"])


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    """As a stored audit holds them."""
    return dict(json.loads(json.dumps(settings)))


class Transformers(nn.Module):
    """A `transformers` classifier, from normalised RGB pixels to its logits."""

    def __init__(self, model: nn.Module, order: list[int]) -> None:
        super().__init__()
        self.model, self.order = model, order

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.model(pixel_values=pixels if self.order == [0, 1, 2] else pixels[:, self.order]).logits
        return logits


def hugging_face_model(name: str, classes: int | None) -> Foreign:
    """From the hub, or from a folder. A model that brings code of its own is refused."""
    transformers, source = import_extra("transformers"), str(Path(name).expanduser()) if name.startswith("~") else name
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        if classes:
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
            config.num_labels = classes
            model, loaded = (
                transformers.AutoModelForImageClassification.from_config(config, trust_remote_code=False),
                {},
            )
        else:
            model, loaded = transformers.AutoModelForImageClassification.from_pretrained(
                source, trust_remote_code=False, dtype="float32", output_loading_info=True
            )
    except Exception as error:  # the library and the hub's client have error types of their own
        if "trust_remote_code" in str(error):
            raise InputError(
                f"hf:{name} brings code of its own, which seawall never runs. Wrap it as file.py:function."
            ) from None
        raise InputError(f"Could not open hf:{name}: {' '.join(str(error).split())[:400]}") from None
    if missing := sorted(loaded.get("missing_keys", ())):
        raise InputError(f"hf:{name} is no trained classifier: it has no weights for {missing[0]}.")
    framing = Framing("hf", json.loads(processor.to_json_string()))
    order, mean, std = framing.normalisation()
    names = tuple(str(model.config.id2label[label]) for label in range(model.config.num_labels))
    is_named = len(names) > 1 and names[0] != "LABEL_0"
    known = About(shape=framing.shape, class_names=names if is_named else (), framing=framing)
    return Foreign(Transformers(model, order), known, mean, std)


LIBRARIES: dict[str, Callable[[str, int | None], Foreign]] = {
    "torchvision": torchvision_model,
    "timm": timm_model,
    "hf": hugging_face_model,
}
