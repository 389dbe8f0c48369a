from dataclasses import replace

import pytest

from seawall.defences.adversarial.recipes import pgd_at
from seawall.training.recipe import Task

PHOTOS = Task("", colour=True, images=49_000, eps=8 / 255)


def test_a_large_colour_set_gets_more_epochs_of_a_one_step_attack():
    recipe = pgd_at(PHOTOS)
    assert (recipe.network, recipe.objective.adversary.steps, recipe.schedule.epochs) == ("smooth-resnet", 1, 24)


@pytest.mark.parametrize(
    "change", [{"eps": 16 / 255}, {"images": 5_000}, {"colour": False}, {"norm": "l2", "eps": 0.03}, {"backbone": True}]
)
def test_any_other_task_keeps_several_attack_steps(change):
    assert pgd_at(replace(PHOTOS, **change)).objective.adversary.steps > 1
