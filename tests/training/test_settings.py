import pytest
import torch
from training_helpers import ADVERSARIAL, train

import seawall
from seawall.defences.catalogue import registry
from seawall.training.config import effective_settings
from seawall.training.recipe import Task


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("ecoc", {"bitz": 8}, "Did you mean 'bits'"),
        ("ecoc", {"bits": "8.5"}, "whole number"),
        ("ecoc", {"heads": 3}, "must divide"),
        ("ecoc", {"lr": "-1"}, "positive"),
        ("ecoc", {"noise": "nan"}, "must be a number"),
        ("ecoc", {"eps": 0.1}, "takes no eps"),
        ("ecoc", {"codewords": '["01"]'}, "Unknown ecoc setting"),
        ("simple", {"network": "resnt"}, "Did you mean 'resnet'"),
        # Settings that would have no effect.
        ("pgd-at", {"bits": 4}, "Unknown pgd-at setting 'bits'"),
        ("pgd-at", {"beta": 1}, "Unknown pgd-at setting 'beta'"),
        ("ecoc", {"members": 3}, "Unknown ecoc setting 'members'"),
        ("ecoc", {"attack_steps": 3}, "Unknown ecoc setting 'attack_steps'"),
        ("ecoc", {"eps_warmup": 0.5}, "'eps_warmup' would have no effect"),
        ("ecoc-regadvt", {"shared_order": True}, "'shared_order' would have no effect"),
        ("simple", {"network": "torchvision:squeezenet1_1"}, "'width' would have no effect"),
        ("odenet", {"penalties": "[1, 1, 1]"}, "'penalties' would have no effect"),
        ("sodef", {"field_share": 2}, "'field_share' would have no effect"),
        ("sodef", {"field": "none", "time": 2}, "'time' would have no effect"),
        ("sodef", {"backbone_share": 0, "eps": 0.1}, "'eps' would have no effect"),
        # Sizes that would hang, or fill the memory.
        ("ensemble", {"members": 1_000_000}, "limit of 1,024"),
        ("ensemble", {"members": 1000, "width": 30}, "parameters, which is past the limit"),
        ("ecoc", {"bits": 1_000_000}, "1,024"),
        ("simple", {"width": 900}, "parameters, which is past the limit"),
        ("simple", {"width": 1e30}, "past the limit"),
        ("simple", {"checks": 10**9}, "past the limit"),
        ("simple", {"shift": 10**6}, "past the limit"),
        ("pgd-at", {"attack_steps": 10**9}, "past the limit"),
        ("sodef", {"dimension": 10**6}, "past the limit"),
        ("sodef", {"time": 1e9}, "past the limit"),
    ],
)
def test_a_wrong_setting_is_named_before_anything_is_written(bars, recipe, settings, message, tmp_path):
    with pytest.raises(seawall.InputError, match=message):
        train(recipe, bars, tmp_path / "run", settings=settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("recipe", "key", "value"),
    [
        ("simple", "network", "cnn"),
        ("ecoc", "width", 2),
        ("simple", "standardise", False),
        ("sodef", "backbone_share", 2),
        ("sodef", "lr", 0.1),
        ("sodef", "flip", True),
    ],
)
def test_a_setting_that_a_backbone_overrules_is_refused(cnn_run, sample, recipe, key, value):
    with pytest.raises(seawall.InputError, match=f"'{key}' would have no effect"):
        seawall.train(recipe, sample, backbone=cnn_run, settings={key: value})


def test_a_recipe_lists_only_its_own_settings(cli):
    def listed(recipe):
        return {line.split()[0] for line in cli("recipes", recipe)[1].splitlines()[2:]}

    assert listed("trades") - listed("pgd-at") == {"beta", "label_attack"}
    assert listed("pgd-at") - listed("simple") == {"eps", "norm", "attack_steps", "step_size", "eps_warmup"}
    assert listed("ecoc") - listed("simple") == {"bits", "heads", "code", "shared_order"}
    assert listed("sodef") - listed("odenet") == {"output_share"}


OTHER_VALUES = {
    "network": "resnet",
    "width": 0.3,
    "curve": [[0, 1], [1, 1]],
    "average": 0.9,
    "shift": 1,
    "precision": "bfloat16",
    "checks": 2,
    "norm": "l2",
    "field": "linear",
    "output": "orthogonal",
    "solver": "euler",
    "regulariser": "equation7",
    "penalties": [1, 0.1, 3],
    "epochs": 0.5,
    "eps_warmup": 1,
    "noise": 0.1,
    "backbone_share": 2,
    "projection_share": 2,
    "field_share": 2,
    "output_share": 2,
}


@pytest.mark.parametrize("recipe", ["trades", "ensemble", "sodef"])
def test_every_listed_setting_changes_the_weights(recipe, bars):
    """But `checks`, which changes only how often they are looked at."""
    task = Task("", classes=3, images=270, eps=0.05 if recipe in ADVERSARIAL else None)
    listed = effective_settings(registry().recipe(recipe, task), 3, None, registry())
    base = {"network": "cnn", "width": 0.2, "epochs": 0.3}
    if recipe == "sodef":
        base |= {"dimension": 8, "time": 1.0}
    expected, idle = train(recipe, bars, epochs=None, settings=base)(bars[0]), []
    for key, value in (listed | base).items():
        other = not value if isinstance(value, bool) else OTHER_VALUES.get(key) or type(value)(value / 2 + 0.007)
        eps = {"eps": other} if key == "eps" else {}
        if torch.equal(train(recipe, bars, epochs=None, settings=base | {key: other}, **eps)(bars[0]), expected):
            idle.append(key)
    assert set(idle) <= {"checks"}
