"""Kills, full disks and full devices lose nothing."""

import errno
import os
import resource
import signal
import subprocess
import sys
import time

import pytest
import torch
from oracle import Wrapped

import seawall
from seawall.auditing import runner
from seawall.training import loop, objectives

# Checkpoints after each step, so that a kill is likely to land in the middle of one.
EAGER = """
import signal, sys
from seawall.cli.app import main
from seawall.auditing import runner
from seawall.training import loop
loop.CHECKPOINT_SECONDS, runner.LARGEST_BLOCK = 0, 32
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits none
main(sys.argv[1:])
"""


def stop_once(pattern, folder, how, *arguments):
    process = subprocess.Popen([sys.executable, "-c", EAGER, *map(str, arguments)], stderr=subprocess.DEVNULL)
    while not any(folder.glob(pattern)):
        assert process.poll() is None
        time.sleep(0.002)
    process.send_signal(how)
    assert process.wait() != 0


def test_a_killed_run_ends_as_an_unbroken_one(cli, tmp_path):
    line = "train", "sodef", "--data", "sample", "--epochs", 2, "--set", "width=0.1", "--set", "average=0.5"
    line += "--set", "field=sine", "--out"  # which has a phase of its own
    stop_once("*/checkpoint-0*", tmp_path, signal.SIGINT, *line, tmp_path / "run")
    stop_once("*/checkpoint-2*", tmp_path, signal.SIGKILL, *line, tmp_path / "run")
    assert cli(*line, tmp_path / "run")[0] == cli(*line, tmp_path / "unbroken")[0] == 0
    for name in "weights.safetensors", "metrics.jsonl":
        assert (tmp_path / "run" / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()
    assert len(list((tmp_path / "run").iterdir())) == len(list((tmp_path / "unbroken").iterdir()))


def test_a_killed_audit_ends_as_an_unbroken_one(cli, cnn_run, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "LARGEST_BLOCK", 32)
    line = "audit", cnn_run, "--data", "sample", "--n", 160, "--effort", "quick", "--out"
    stop_once("*/block-1*", tmp_path, signal.SIGKILL, *line, tmp_path / "audit", "--eps", 0.1)
    assert "differs in: eps" in cli(*line, tmp_path / "audit", "--eps", 0.2)[2]
    for name in "audit", "unbroken":
        assert cli(*line, tmp_path / name, "--eps", 0.1)[0] == 0
    resumed, unbroken = (seawall.load_audit(tmp_path / name) for name in ("audit", "unbroken"))
    assert torch.equal(resumed.adversarial, unbroken.adversarial)
    assert resumed.passes == unbroken.passes


def test_a_killed_experiment_resumes(cli, tmp_path):
    line = "reproduce", "sodef-table3", "--scale", "smoke", "--out"
    stop_once("killed/runs/*sodef*/checkpoint-*", tmp_path, signal.SIGKILL, *line, tmp_path / "killed")
    resumed, unbroken = (cli(*line, tmp_path / name)[1].rpartition("Tables")[0] for name in ("killed", "unbroken"))
    assert resumed == unbroken != ""


def test_a_full_disk_leaves_the_last_checkpoint_whole(sample, tmp_path, monkeypatch):
    def train(name):
        return seawall.train("simple", sample, tmp_path / name, epochs=4, settings={"network": "cnn", "width": 0.2})

    limits, advance = resource.getrlimit(resource.RLIMIT_FSIZE), loop.Trainer.advance

    def filling(self, mapper):
        if self.position.step == 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        advance(self, mapper)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "CHECKPOINT_SECONDS", 0)
        patch.setattr(loop.Trainer, "advance", filling)
        try:
            with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
                train("run")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / "run.partial/checkpoint-0.safetensors").exists()
    torch.testing.assert_close(train("run").state_dict(), train("unbroken").state_dict(), rtol=0, atol=0)


def within(rows):
    def check(x):
        if len(x) > rows:
            raise torch.OutOfMemoryError
        return x

    return check


def test_an_audit_halves_its_batch_when_memory_runs_out(case):
    small = Wrapped(case.model, before=lambda x: within(7 if x.requires_grad else 20)(x))
    result = case.audit(small)
    assert torch.equal(result.robust, case.robust())
    assert result.findings == []


def test_training_halves_its_batch_and_takes_the_same_steps(sample, monkeypatch):
    options = {"epochs": 3, "settings": {"network": "cnn", "width": 0.2, "muon_lr": 0}, "progress": False}
    whole, losses = seawall.train("simple", sample, **options), objectives.CrossEntropy.losses

    def cramped(self, learner, batch):
        within(20)(batch.pixels)
        return losses(self, learner, batch)

    monkeypatch.setattr(objectives.CrossEntropy, "losses", cramped)
    torch.testing.assert_close(
        seawall.train("simple", sample, **options)(sample[0]), whole(sample[0]), atol=1e-3, rtol=0
    )
