import pytest
import torch

import seawall
from seawall.data.images import from_arrays
from seawall.data.sources import load_training
from seawall.data.symmetry import is_symmetric
from seawall.runtime.seeds import stream
from seawall.training.runs import read_run


@pytest.fixture(scope="module")
def facing_left():
    """In colour. Nearly all the shoes of this set face one way."""
    pixels, labels = load_training("sample")[0].sample(1000, seed=0).batch()
    return pixels.expand(-1, 3, -1, -1), labels


def mirrored_at_random(pixels, rows):
    chosen = rows & (torch.rand(len(pixels), generator=stream(0)) < 0.5)
    return torch.where(chosen[:, None, None, None], pixels.flip(3), pixels)


def test_one_class_that_faces_one_way_rules_out_the_mirror(facing_left):
    pixels, labels = facing_left
    assert is_symmetric(from_arrays(mirrored_at_random(pixels, labels >= 0), labels))
    assert not is_symmetric(from_arrays(mirrored_at_random(pixels, labels != 7), labels))


def test_too_few_images_are_never_mirrored(facing_left):
    pixels, labels = facing_left
    assert not is_symmetric(from_arrays(mirrored_at_random(pixels, labels >= 0)[:300], labels[:300]))


@pytest.mark.parametrize("symmetric", [False, True])
def test_training_mirrors_only_symmetric_images(symmetric, facing_left, tmp_path):
    pixels, labels = facing_left
    data = mirrored_at_random(pixels, torch.full_like(labels, symmetric, dtype=torch.bool)), labels
    seawall.train("simple", data, tmp_path / "run", epochs=0.01, settings={"width": 0.1, "checks": 1}, progress=False)
    assert read_run(tmp_path / "run").plan.settings["flip"] is symmetric
