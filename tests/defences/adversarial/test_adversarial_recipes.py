from dataclasses import replace

import pytest

from seawall.defences.adversarial.recipes import pgd_at, trades
from seawall.training.recipe import Task

PHOTOS = Task("", colour=True, images=49_000, eps=8 / 255)


@pytest.mark.parametrize(("function", "epochs"), [(pgd_at, 24), (trades, 26.4)])
def test_a_large_colour_set_gets_a_wide_network_and_a_one_step_attack(function, epochs):
    recipe = function(PHOTOS)
    assert (recipe.network, recipe.objective.adversary.steps, recipe.schedule.epochs) == ("smooth-resnet", 1, epochs)


@pytest.mark.parametrize("function", [pgd_at, trades])
@pytest.mark.parametrize(
    "change", [{"eps": 16 / 255}, {"images": 5_000}, {"colour": False}, {"norm": "l2", "eps": 0.03}, {"backbone": True}]
)
def test_any_other_task_keeps_several_attack_steps(function, change):
    assert function(replace(PHOTOS, **change)).objective.adversary.steps > 1


def test_trades_attacks_the_label_only_where_it_has_one_step():
    assert trades(PHOTOS).objective.label_attack
    assert not trades(replace(PHOTOS, colour=False)).objective.label_attack
