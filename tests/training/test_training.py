import json
import shutil

import pytest
import torch
from torch import nn

import seawall
from seawall.api.catalogue import RECIPES
from seawall.data.sources import load_training
from seawall.defences.ecoc.model import ECOC
from seawall.runtime.seeds import seeded, stream
from seawall.threats.catalogue import make_threat
from seawall.training import loop
from seawall.training.objectives import Adversary, Batch, IndAdvT, RegAdvT
from seawall.training.optimiser import orthogonalise
from seawall.training.runs import read_run
from seawall.training.validation import Check, best_check, diagnose

TINY = {"width": 0.1, "bits": 4, "members": 2, "checks": 1}


@pytest.fixture(scope="module")
def bars():
    """Three classes that any recipe can learn in a few steps: where a bright bar lies."""
    y = torch.arange(300) % 3
    x = 0.3 * torch.rand(300, 1, 9, 9, generator=stream(0))
    return x + 0.6 * (torch.arange(9) // 3 == y[:, None])[:, None, :, None], y


def train(recipe, data, out=None, epochs=1, settings=None, **options):
    adversarial = recipe in ("ecoc-indadvt", "ecoc-regadvt", "pgd-at", "trades")
    options = {"eps": 0.05 if adversarial else None, "progress": False} | options
    return seawall.train(recipe, data, out, epochs=epochs, settings=TINY | (settings or {}), **options)


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_learns_and_loads_again(recipe, bars, tmp_path):
    model = train(recipe, bars, tmp_path / "run", epochs=3, settings={"batch_size": 32, "width": 0.25})
    loaded = seawall.load(tmp_path / "run")
    assert not any(module.training for module in loaded.modules())
    assert torch.equal(loaded(bars[0]), model(bars[0]))
    assert (loaded(bars[0]).argmax(1) == bars[1]).float().mean() > 0.95


def test_paper_selects_the_published_settings(tmp_path):
    seawall.train("ecoc", "sample", tmp_path / "run", epochs=0.001, paper=True, settings={"width": 0.1}, progress=False)
    recipe = read_run(tmp_path / "run").plan.recipe
    assert (recipe.schedule.batch_size, recipe.schedule.lr, recipe.schedule.muon_lr) == (100, 1e-5, 0)
    assert (recipe.architecture.network, recipe.architecture.code, recipe.augmentation.flip) == (
        "table5",
        "random",
        True,
    )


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
    train("ecoc", bars, tmp_path / "run", settings={"code": str(tmp_path / "code.csv")})
    (tmp_path / "code.csv").unlink()
    assert torch.equal(seawall.load(tmp_path / "run").code, 2 * torch.eye(3) - 1)


def test_validation_images_come_from_the_training_set_and_are_not_trained_on():
    training, validation = load_training("sample")
    assert (len(training), len(validation)) == (5880, 120)
    assert not {bytes(x.numpy()) for x in training.pixels} & {bytes(x.numpy()) for x in validation.pixels}


def test_an_interrupted_run_resumes_to_the_same_weights(bars, tmp_path, monkeypatch):
    unbroken, advance = train("ecoc-indadvt", bars, epochs=2), loop.Trainer.advance

    def interrupted(self, mapper):
        if self.position.step == 3:
            raise KeyboardInterrupt
        return advance(self, mapper)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "CHECKPOINT_SECONDS", 0)
        patch.setattr(loop.Trainer, "advance", interrupted)
        with pytest.raises(KeyboardInterrupt):
            train("ecoc-indadvt", bars, tmp_path / "run", epochs=2)
    with pytest.raises(seawall.InputError, match="unfinished"):
        seawall.load(tmp_path / "run")
    with pytest.raises(seawall.InputError, match="differs in: eps"):
        train("ecoc-indadvt", bars, tmp_path / "run", epochs=2, eps=0.1)
    assert_same_weights(train("ecoc-indadvt", bars, tmp_path / "run", epochs=2), unbroken)


def test_a_finished_run_is_reused_and_never_overwritten(bars, tmp_path):
    train("simple", bars, tmp_path / "run")
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "run").iterdir()}
    train("simple", bars, tmp_path / "run")
    with pytest.raises(seawall.InputError, match="differs in: data"):
        train("simple", (1 - bars[0], bars[1]), tmp_path / "run")
    with pytest.raises(seawall.InputError, match="not empty"):
        train("simple", bars, tmp_path)
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "run").iterdir()} == before


def test_a_damaged_or_newer_run_gets_a_clear_error(cnn_run, tmp_path):
    run = shutil.copytree(cnn_run, tmp_path / "run")
    (run / "weights.safetensors").write_bytes((run / "weights.safetensors").read_bytes()[:500])
    with pytest.raises(seawall.InputError, match="not a whole safetensors file"):
        seawall.load(run)
    (run / "run.json").write_text(json.dumps(json.loads((run / "run.json").read_text()) | {"version": 99}))
    with pytest.raises(seawall.InputError, match="Upgrade seawall"):
        seawall.load(run)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bitz": 8}, "Did you mean 'bits'"),
        ({"bits": "8.5"}, "whole number"),
        ({"heads": 3}, "must divide"),
        ({"lr": "-1"}, "positive"),
        ({"eps": 0.1}, "takes no eps"),
    ],
)
def test_a_wrong_setting_is_named(bars, settings, message, tmp_path):
    with pytest.raises(seawall.InputError, match=message):
        train("ecoc", bars, tmp_path / "run", settings=settings)
    assert not list(tmp_path.iterdir())


def test_a_non_finite_loss_stops_training(bars):
    with pytest.raises(seawall.TrainingError, match="Lower the learning rate"):
        train("simple", bars, epochs=5, settings={"lr": 1e30})


def linear_ecoc(heads):
    with seeded(0):
        networks = [nn.Sequential(nn.Flatten(), nn.Linear(9, heads)) for _ in range(4 // heads)]
        batch = Batch(0.2 + 0.6 * torch.rand(8, 1, 3, 3), torch.arange(8) % 4, stream(0))
    return ECOC(networks, seawall.design_code(4, 4)), batch


@pytest.mark.parametrize("heads", [1, 2])
def test_indadvt_trains_each_bit_on_its_own_worst_case(heads):
    model, batch = linear_ecoc(heads)
    objective = IndAdvT(Adversary(make_threat("linf", 0.1), steps=1, step_size=2))
    for member in objective.learners(model):
        worst = member(batch.pixels) * member.columns[batch.labels] - 0.1 * member.network[1].weight.abs().sum(1)
        torch.testing.assert_close(sum(objective.losses(member, batch)), (1 - worst).relu().sum(1).mean())


@pytest.mark.parametrize("linear_attack", [True, False])
def test_screening_changes_neither_indadvts_loss_nor_its_gradient(linear_attack):
    model, _ = linear_ecoc(1)
    member, x = model.members[0], torch.rand(64, 1, 3, 3, generator=stream(0))
    member.network[1].weight.detach().mul_(20)
    objective, found = IndAdvT(Adversary(make_threat("linf", 0.1), 2, 0.5), linear_attack), []
    for last_loss in 0, 1:
        loss = sum(objective.losses(member, Batch(x, torch.arange(64) % 4, stream(1), last_loss=last_loss)))
        found.append((loss, torch.autograd.grad(loss, list(member.parameters()))))
    torch.testing.assert_close(*found)


def test_regadvt_trains_all_members_on_one_perturbation_against_the_decoder():
    model, batch = linear_ecoc(1)
    seen = {}
    for member in model.members:
        member.register_forward_hook(lambda module, inputs, _: seen.update({module: inputs[0]}))
    list(RegAdvT(Adversary(make_threat("linf", 0.1), steps=3, step_size=1)).losses(model, batch))
    first, *others = seen.values()
    assert all(torch.equal(first, other) for other in others)
    before, after = (
        nn.functional.cross_entropy(model(x), batch.labels, reduction="none") for x in (batch.pixels, first)
    )
    assert (after > before).all()


def test_adversarial_training_is_more_robust_than_plain_training(cnn):
    plain = seawall.train("simple", "sample", epochs=2, settings={"network": "cnn", "width": 0.25}, progress=False)
    assert cnn.audit(eps=0.06).robust_accuracy > cnn.audit(plain, eps=0.06).robust_accuracy + 0.1


def test_catastrophic_overfitting_and_collapse_are_reported_and_the_best_checkpoint_kept():
    healthy = Check(100, 1.0, 0.8, 0.1, 0, 0.6)
    overfitted, collapsed = Check(200, 0.2, 0.9, 0.1, 0, 0.05), Check(200, 2.3, 0.7, 1.0, 0, 0.7)
    assert diagnose([healthy]) == []
    for last, word in (overfitted, "Catastrophic overfitting"), (collapsed, "collapsed"):
        assert best_check([healthy, last]) is healthy
        assert word in diagnose([healthy, last])[0]


def test_the_most_robust_weights_are_the_ones_returned(bars, monkeypatch):
    weights = []

    def validate(model, images, threat, step, loss, learnt):
        weights.append({name: value.clone() for name, value in model.state_dict().items()})
        return Check(step, loss, 0.9, 0.4, 0, [0.2, 0.7, 0.3][len(weights) - 1])

    monkeypatch.setattr(loop, "validate", validate)
    model = train("pgd-at", bars, epochs=3, settings={"checks": 3})
    torch.testing.assert_close(model.state_dict(), weights[1], rtol=0, atol=0)


def test_muon_brings_singular_values_near_one():
    values = torch.linalg.svdvals(orthogonalise(torch.randn(2, 40, 8, generator=stream(0))))
    assert 0.6 < values.min() < values.max() < 1.25
