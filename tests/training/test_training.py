import json

import pytest
import torch
from conftest import run_within_3_gigabytes, write_photos
from torch import nn
from training_helpers import assert_same_weights, train

import seawall
from seawall.data.images import ImageSet
from seawall.data.sources import load_training
from seawall.defences.catalogue import registry
from seawall.runtime.seeds import stream
from seawall.training import parallel, phase
from seawall.training.optimiser import orthogonalise
from seawall.training.runs import read_run


@pytest.mark.parametrize("recipe", registry().recipes)
def test_each_recipe_learns_and_loads_again(recipe, bars, tmp_path):
    model = train(recipe, bars, tmp_path / "run", epochs=3, settings={"batch_size": 32, "width": 0.25})
    loaded = seawall.load(tmp_path / "run")
    assert not any(module.training for module in loaded.modules())
    assert torch.equal(loaded(bars[0]), model(bars[0]))
    assert (loaded(bars[0]).argmax(1) == bars[1]).float().mean() > 0.95


def test_paper_selects_the_published_settings(tmp_path):
    seawall.train("ecoc", "sample", tmp_path / "run", epochs=0.001, paper=True, settings={"width": 0.1}, progress=False)
    settings = read_run(tmp_path / "run").plan.settings
    published = {"batch_size": 100, "lr": 1e-5, "muon_lr": 0, "network": "table5", "code": "random", "flip": True}
    assert {key: settings[key] for key in published} == published


def test_training_depends_on_its_seed_alone(bars):
    state = torch.get_rng_state()
    first = train("ecoc-indadvt", bars)
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(3)
    assert_same_weights(train("ecoc-indadvt", bars), first)
    assert not torch.equal(train("ecoc-indadvt", bars, seed=1)(bars[0]), first(bars[0]))


def test_members_train_to_the_same_weights_on_two_threads(bars):
    threads, models = torch.get_num_threads(), []
    try:
        for count in 1, 2:
            torch.set_num_threads(count)
            models.append(train("ecoc-indadvt", bars))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*(model.state_dict() for model in models))


def test_metrics_are_written_as_json_lines_and_for_tensorboard(bars, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train("pgd-at", bars, tmp_path / "run", tensorboard=tmp_path / "board")
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    logged = EventAccumulator(str(tmp_path / "board")).Reload().Scalars("training/loss")
    assert [event.value for event in logged] == pytest.approx([line["loss"] for line in lines if "loss" in line])
    assert "robust_accuracy" in lines[-1]


def test_a_users_own_code_is_used_and_stored(bars, tmp_path):
    (tmp_path / "code.csv").write_text("1,0,0\n0,1,0\n0,0,1\n")
    train("ecoc", bars, tmp_path / "run", settings={"bits": 3, "code": str(tmp_path / "code.csv")})
    (tmp_path / "code.csv").unlink()
    assert torch.equal(seawall.load(tmp_path / "run").code, 2 * torch.eye(3) - 1)


def test_validation_images_come_from_the_training_set_and_are_not_trained_on():
    training, validation = load_training("sample")
    assert (len(training), len(validation)) == (5880, 120)
    assert not {bytes(x.numpy()) for x in training.pixels} & {bytes(x.numpy()) for x in validation.pixels}


def test_a_non_finite_loss_stops_training(bars):
    with pytest.raises(seawall.TrainingError, match="Lower the learning rate"):
        train("simple", bars, epochs=5, settings={"lr": 1e30})


def test_adversarial_training_is_more_robust_than_plain_training(cnn):
    plain = seawall.train("simple", "sample", epochs=2, settings={"network": "cnn", "width": 0.25}, progress=False)
    assert cnn.audit(eps=0.06).robust_accuracy > cnn.audit(plain, eps=0.06).robust_accuracy + 0.1


def test_muon_brings_singular_values_near_one():
    values = torch.linalg.svdvals(orthogonalise(torch.randn(2, 40, 8, generator=stream(0))))
    assert 0.6 < values.min() < values.max() < 1.25


def test_large_images_never_become_floats_many_at_once(monkeypatch):
    """With limits as small for these images as the real ones are for images of 1024 x 1024."""
    x, y = torch.randint(256, (258, 3, 16, 16), dtype=torch.uint8, generator=stream(0)), torch.arange(258) % 2
    monkeypatch.setattr(phase, "MOST_VALUES", 2 * 768)
    monkeypatch.setattr(parallel, "LARGEST_BATCH", 10 * 768)
    monkeypatch.setattr(parallel, "LARGEST_PIECE", 768)
    converted, forwarded, batch = [], [], ImageSet.batch

    def counted(self, rows=slice(None)):
        converted.append(len(self.labels[rows]) * (self.pixels.ndim == 4))
        return batch(self, rows)

    monkeypatch.setattr(ImageSet, "batch", counted)
    with nn.modules.module.register_module_forward_pre_hook(
        lambda module, inputs: forwarded.append(len(inputs[0])) if isinstance(module, nn.Conv2d) else None
    ):
        train("sodef", (x, y), epochs=0.3, eps=0.05, settings={"attack_steps": 1})
    assert set(converted) <= {0, 1, 2, 32}
    assert max(forwarded) == 2


def test_258_images_of_1024_pixels_train_within_3_gigabytes(tmp_path):
    write_photos(tmp_path / "photos/train", {"cat": 129, "dog": 129})
    options = "--size", "1024", "--epochs", "0.01", "--set", "network=cnn", "--set", "width=0.1", "--set", "checks=1"
    run_within_3_gigabytes(tmp_path, "train", "simple", "--data", "photos", "--out", "run", *options)
    assert read_run(tmp_path / "run").plan.inputs.shape == (3, 1024, 1024)
