"""A run's folder: nothing in it is lost, mixed up or misread."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from training_helpers import assert_same_weights, at_step, interrupted, train

import seawall
from seawall.runtime.manifest import MANIFEST
from seawall.training.runs import read_run

STORED = Path(__file__).parents[1] / "stored"
# What seawall 0.1.0 wrote for `train("pgd-at", bars, epochs=2, settings=EARLIER)`, whole and stopped at step 3.
EARLIER_RUNS, EARLIER = Path(__file__).with_name("runs-0.1.0"), {"width": 0.05, "checks": 8}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def zero_the_tail(path):
    path.write_bytes(path.read_bytes()[:-200] + bytes(200))


def test_an_interrupted_run_resumes_to_the_same_weights(bars, tmp_path):
    with interrupted():
        train("ecoc-indadvt", bars, tmp_path / "run", epochs=2)
    with pytest.raises(seawall.InputError, match="unfinished"):
        seawall.load(tmp_path / "run")
    with pytest.raises(seawall.InputError, match="differs in: eps"):
        train("ecoc-indadvt", bars, tmp_path / "run", epochs=2, eps=0.1)
    with at_step(0, lambda: pytest.fail("it started afresh")):
        resumed = train("ecoc-indadvt", bars, tmp_path / "run", epochs=2)
    assert_same_weights(resumed, train("ecoc-indadvt", bars, epochs=2))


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


def test_a_second_training_with_the_same_folder_is_refused(bars, tmp_path):
    refused = []

    def rival():
        with pytest.raises(seawall.InputError, match="Another command is writing") as error:
            train("ecoc", bars, tmp_path / "run")
        refused.append(error)

    with at_step(0, rival):
        train("simple", bars, tmp_path / "run")
    assert len(refused) == 1
    assert_same_weights(seawall.load(tmp_path / "run"), train("simple", bars))


@pytest.mark.parametrize("kind", ["another tool's", "a finished run's"])
def test_a_foreign_record_in_the_draft_is_left_alone(bars, cnn_run, kind, tmp_path):
    (tmp_path / "run.partial").mkdir()
    record = (cnn_run / "run.json").read_text() if kind == "a finished run's" else '{"mine": 1}'
    (tmp_path / "run.partial/run.json").write_text(record)
    before = contents(tmp_path)
    with pytest.raises(seawall.InputError, match="not empty"):
        train("simple", bars, tmp_path / "run")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("place", ["run", "run.partial"])
def test_dot_files_neither_block_a_run_nor_get_lost(bars, place, tmp_path):
    (tmp_path / place / ".ipynb_checkpoints").mkdir(parents=True)
    (tmp_path / place / ".ipynb_checkpoints/a.ipynb").write_text("notes")
    (tmp_path / place / ".env").write_text("secret")
    with at_step(2, lambda: (tmp_path / place / ".DS_Store").write_text("icons")):
        train("simple", bars, tmp_path / "run")
    found = {path.name: content for path, content in contents(tmp_path / "run").items()}
    assert (found["a.ipynb"], found[".env"], found[".DS_Store"]) == (b"notes", b"secret", b"icons")
    assert read_run(tmp_path / "run").kept


@pytest.mark.parametrize("logs", ["run/logs", "run"])
def test_tensorboard_may_write_inside_the_run_also_across_a_resume(bars, logs, tmp_path):
    with interrupted():
        train("simple", bars, tmp_path / "run", tensorboard=tmp_path / logs)
    train("simple", bars, tmp_path / "run", tensorboard=tmp_path / logs)
    assert len(list((tmp_path / logs).glob("events.*"))) == 2
    assert read_run(tmp_path / "run").kept


@pytest.mark.parametrize("logs", ["run/metrics.jsonl", "file"])
def test_a_tensorboard_folder_that_cannot_work_is_refused_first(bars, logs, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(seawall.InputError, match="another folder"):
        train("simple", bars, tmp_path / "run", tensorboard=tmp_path / logs)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize("name", ["weights.safetensors", "seen.safetensors"])
def test_a_zeroed_tail_fails_its_checksum(bars, name, tmp_path):
    train("simple", bars, tmp_path / "run")
    zero_the_tail(tmp_path / "run" / name)
    for reopen in lambda: seawall.load(tmp_path / "run"), lambda: train("simple", bars, tmp_path / "run"):
        with pytest.raises(seawall.InputError, match=f"{name} is damaged.*checksum"):
            reopen()


def test_a_damaged_checkpoint_is_never_resumed(bars, tmp_path):
    with interrupted():
        train("simple", bars, tmp_path / "run")
    zero_the_tail(tmp_path / "run.partial/checkpoint-0.safetensors")
    with pytest.raises(seawall.InputError, match="has been changed"):
        train("simple", bars, tmp_path / "run")
    (tmp_path / "run.partial" / MANIFEST).unlink()  # as a copy of the visible files would
    with pytest.raises(seawall.InputError, match="fails its checksum"):
        train("simple", bars, tmp_path / "run")


def fields_of(record, path=()):
    for key, value in record.items():
        yield (*path, key)
        if isinstance(value, dict):
            yield from fields_of(value, (*path, key))


@pytest.mark.parametrize("stored", sorted(STORED.glob("*/*/run")), ids=lambda path: "-".join(path.parts[-3:-1]))
def test_a_missing_or_empty_field_gives_a_clear_error_or_changes_nothing(stored, tmp_path):
    run, text = shutil.copytree(stored, tmp_path / "run"), (stored / "run.json").read_text()
    whole = seawall.load(run)
    pixels, refused = torch.rand(3, *whole.about.shape), set()
    for *parents, key in fields_of(json.loads(text)):
        for empty in ..., None, "", [], {}:
            record = part = json.loads(text)
            for parent in parents:
                part = part[parent]
            part[key] = empty
            if empty is ...:
                del part[key]
            (run / "run.json").write_text(json.dumps(record))
            try:
                model = seawall.load(run)
            except seawall.InputError:
                refused.add(key)
            else:
                assert torch.equal(model(pixels), whole(pixels)), (key, empty)
    assert refused >= {"plan", "name", "inputs", "shape", "class_names", "mean", "network", "width", "seed"}


def test_damaged_metrics_are_named(cnn_run, tmp_path):
    run = shutil.copytree(cnn_run, tmp_path / "run")
    (run / "metrics.jsonl").write_text("{}\n")
    with pytest.raises(seawall.InputError, match=r"metrics\.jsonl is damaged"):
        seawall.load(run)


def test_the_stored_run_of_version_2_opens_whole(bars):
    model = seawall.load(STORED / "0.2.0/ecoc-indadvt/run")
    assert (model(bars[0]).argmax(1) == bars[1]).all()
    assert (len(model.about.seen), model.about.plan.settings["eps"]) == (300, 0.05)
    assert "robust_accuracy" in model.about.metrics[-1]


def test_the_command_of_a_finished_run_of_version_1_loads_it(bars, tmp_path):
    run = shutil.copytree(EARLIER_RUNS / "whole", tmp_path / "run")
    before = contents(run)
    assert_same_weights(train("pgd-at", bars, run, epochs=2, settings=EARLIER), seawall.load(run))
    with pytest.raises(seawall.InputError, match="differs in: attack_steps"):
        train("pgd-at", bars, run, epochs=2, settings=EARLIER | {"attack_steps": 1})
    assert contents(run) == before


def test_a_run_of_version_1_on_a_backbone_opens_and_is_repeated_as_the_changelog_says(bars, tmp_path):
    """0.1.0 tuned it from the whole run."""
    run = shutil.copytree(EARLIER_RUNS / "tuned", tmp_path / "run")
    settings = {"checks": 1, "attack_steps": 3, "step_size": 0.6, "lr": 3e-4, "muon_lr": 0, "relative_rates": False}
    again = seawall.train("pgd-at", bars, run, epochs=2, eps=0.05, backbone=EARLIER_RUNS / "whole", settings=settings)
    assert_same_weights(again, seawall.load(run))


def test_an_unfinished_run_of_version_1_resumes(bars, tmp_path):
    shutil.copytree(EARLIER_RUNS / "stopped", tmp_path / "run.partial")
    with at_step(0, lambda: pytest.fail("it started afresh")):
        train("pgd-at", bars, tmp_path / "run", epochs=2, settings=EARLIER)
    resumed, whole = seawall.load(tmp_path / "run"), seawall.load(EARLIER_RUNS / "whole")
    # Another machine rounds differently.
    torch.testing.assert_close(resumed(bars[0]), whole(bars[0]), atol=0.1, rtol=0.05)
    assert len(contents(tmp_path / "run")) == 4
