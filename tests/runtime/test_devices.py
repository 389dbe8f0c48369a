"""Several ranks, and the forms that a GPU uses."""

import os
import re
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from training_helpers import few_members

import seawall
from seawall.attacks import engine, losses, presets
from seawall.attacks.engine import Attack, Engine, Keep, Rows
from seawall.attacks.nearest_error import CarliniWagner
from seawall.attacks.steps import Cosine
from seawall.auditing import runner
from seawall.defences.catalogue import registry
from seawall.models.surfaces import own_surface
from seawall.nets import grouped
from seawall.runtime import devices
from seawall.runtime.devices import STEPS_BETWEEN_READS
from seawall.runtime.ranks import launch, together
from seawall.threats.catalogue import make_threat
from seawall.training import loop
from seawall.training.recipe import Task
from seawall.training.runs import read_run

# Adam alone, since Muon magnifies the rounding errors of a sum in another order.
SMALL = {"network": "cnn", "width": 0.15, "muon_lr": 0, "batch_size": 33, "checks": 1}
JOBS = {
    "members": ("ecoc-indadvt", {}),
    "lone": ("simple", {}),
    "tuned head": ("sodef", {"finetune": True, "backbone_share": 0.5, "projection_share": 0.5}),
}


def train(recipe, settings, out=None, **options):
    settings = SMALL | few_members(recipe) | settings
    return seawall.train(recipe, "sample", out, epochs=0.06, settings=settings, progress=False, **options)


def audit(run, out):
    return seawall.audit(seawall.load(run), "sample", 0.1, effort="quick", n=64, out=out, progress=False)


def work_then_die(folder, run):
    runner.LARGEST_BLOCK = 32
    for name, job in JOBS.items():
        train(*job, folder / name)
    train("trades", {}, folder / "trades")
    audit(run, folder / "audit")
    advance, loop.CHECKPOINT_SECONDS = loop.Trainer.advance, 0

    def dying(self, mapper):
        if self.position.step == 5 and self.ranks.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        advance(self, mapper)

    loop.Trainer.advance = dying
    train(*JOBS["members"], folder / "died")


@pytest.fixture(scope="module")
def by_two(cnn_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.raises(seawall.TrainingError, match=r"has stopped.*Repeat the command"):
        launch(partial(work_then_die, folder, cnn_run), 2)
    return folder


@pytest.mark.parametrize("name", JOBS)
def test_two_ranks_train_the_model_that_one_does(by_two, name, sample):
    torch.testing.assert_close(seawall.load(by_two / name)(sample[0]), train(*JOBS[name])(sample[0]), atol=2e-3, rtol=0)


def test_one_rank_resumes_what_two_began(by_two):
    assert (by_two / "died.partial/checkpoint-0.safetensors").exists()
    resumed = train(*JOBS["members"], by_two / "died")
    torch.testing.assert_close(resumed.state_dict(), seawall.load(by_two / "members").state_dict(), atol=1e-5, rtol=0)


def test_two_ranks_give_the_audit_that_one_does(by_two, cnn_run, monkeypatch):
    monkeypatch.setattr(runner, "LARGEST_BLOCK", 32)
    two, one = seawall.load_audit(by_two / "audit"), audit(cnn_run, None)
    assert torch.equal(two.robust, one.robust)
    assert seawall.verify(two, seawall.load(cnn_run)).problems == []


def test_bad_input_on_several_ranks_is_one_message(cli, tmp_path):
    status, _, error = cli("train", "ecco", "--data", "sample", "--out", tmp_path / "run", "--devices", 2)
    assert (status, error.count("Did you mean 'ecoc'")) == (2, 1)


def test_torchrun_starts_the_command_line(cnn_run, tmp_path):
    line = "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1", "-m"
    job = "seawall", "--", "audit", cnn_run, "--data", "sample", "--eps", 0.1, "--n", 64, "--out", tmp_path / "audit"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    printed = subprocess.check_output([sys.executable, *line, *map(str, job)], text=True, env=environment)
    assert printed.count("64 images") == 1


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("ecoc", {"network": "table5", "heads": 2, "noise": 0, "muon_lr": 0.002, "average": 0.3}),
        ("ensemble", {"network": "cnn"}),
        ("ecoc-indadvt", {"step_size": 2}),
        ("ecoc-indadvt", {"step_size": 2, "balanced": True}),
    ],
)
def test_a_stack_of_members_trains_and_runs_as_a_loop_does(recipe, settings, sample, monkeypatch):
    x = sample[0][:20].clone().requires_grad_()
    looped = train(recipe, settings)
    expected = looped(x), torch.autograd.grad(looped(x).square().sum(), x)
    monkeypatch.setattr(grouped, "GROUPING_DEVICES", {"cpu"})
    torch.testing.assert_close(
        (looped(x), torch.autograd.grad(looped(x).square().sum(), x)), expected, atol=1e-3, rtol=1e-3
    )
    # A stack draws its attack's random starts from another stream.
    torch.testing.assert_close(train(recipe, settings)(x), expected[0], atol=0.3 if "advt" in recipe else 0.02, rtol=0)


def test_an_audit_is_as_strong_on_grouped_members(ecoc_run, cnn, monkeypatch):
    looped = cnn.audit(seawall.load(ecoc_run), eps=0.06, effort="quick")
    monkeypatch.setattr(grouped, "GROUPING_DEVICES", {"cpu"})
    stacked = cnn.audit(seawall.load(ecoc_run), eps=0.06, effort="quick")
    assert stacked.robust.sum() <= looped.robust.sum()
    assert stacked.reliable


UNREAD = STEPS_BETWEEN_READS - 1
BLIND_ATTACKS = {
    "training": presets.pgd(losses.cross_entropy, 20, 0.25, Keep.LAST),
    "early stop": presets.pgd(losses.cross_entropy, UNREAD, 0.25, Keep.LAST_SUCCESS),
    "audit": Attack(losses.margin, Cosine(1.0), UNREAD, blur=0.5),
    "apgd": presets.apgd(losses.dlr, UNREAD),
    "square": presets.square(UNREAD),
    "c&w": CarliniWagner(UNREAD, searches=1),
}


@pytest.mark.parametrize("norm", ["linf", "l2", "l1", "l0"])
@pytest.mark.parametrize("name", BLIND_ATTACKS)
def test_an_attack_step_reads_nothing_from_its_device(cnn, name, norm):
    """A meta tensor has no values, so it raises wherever a GPU would make the host wait."""
    surface, rows = own_surface(cnn.model.to("meta")), Rows(cnn.x.to("meta"), cnn.y.to("meta"))
    attack, runner = BLIND_ATTACKS[name], Engine(make_threat(norm, 2 if norm == "l0" else 0.1))
    point = attack.run(runner, surface, rows) if name == "c&w" else runner.run(attack, surface, rows).point
    assert point.shape == cnn.x.shape


def test_an_audit_is_as_strong_when_it_reads_as_seldom_as_on_a_gpu(cnn, monkeypatch):
    eager = cnn.audit(eps=0.1, effort="quick")
    monkeypatch.setattr(engine, "may_read", lambda _, step: devices.may_read(torch.device("cuda"), step))
    seldom = cnn.audit(eps=0.1, effort="quick")
    assert seldom.passes > eager.passes
    assert seldom.robust.sum() <= eager.robust.sum()
    assert seawall.verify(seldom, cnn.model).problems == []


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("recipe", ["ecoc", "ecoc-indadvt", "trades", "sodef"])
def test_a_gpu_trains_a_model_whose_audit_the_cpu_confirms(recipe):
    model = seawall.train(recipe, "sample", epochs=2, device="cuda", progress=False)
    on_gpu, on_cpu = (seawall.audit(model, "sample", 0.06, n=100, device=device) for device in ("cuda", "cpu"))
    assert on_gpu.clean_accuracy > 0.6
    assert on_gpu.robust_accuracy == pytest.approx(on_cpu.robust_accuracy, abs=0.021)


def test_the_device_is_shown_and_recorded(cli, tmp_path):
    line = "--data", "sample", "--device", "cpu"
    assert "Training on cpu" in cli("train", "pgd-at", *line, "--epochs", 0.02, "--out", tmp_path / "run")[2]
    assert " on cpu." in cli("audit", tmp_path / "run", *line, "--eps", 0, "--n", 5, "--out", tmp_path / "audit")[1]
    assert (
        read_run(tmp_path / "run").device
        == seawall.load_audit(tmp_path / "audit").provenance.versions["device"]
        == "cpu"
    )


def test_a_mac_gets_its_gpu_and_keeps_float64_off_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: torch.ones(1))
    assert (devices.choose_device().type, devices.with_float64(devices.choose_device()).type) == ("mps", "cpu")


def test_the_papers_settings_train_in_float32():
    assert [registry().recipe("ecoc", Task(paper=paper)).schedule.precision for paper in (True, False)] == [
        "float32",
        "auto",
    ]


def test_an_error_between_ranks_shows_its_cause(monkeypatch):
    for name, value in {"is_initialized": True, "get_rank": 0, "get_world_size": 2}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    with pytest.raises(seawall.TrainingError, match="NCCL error: invalid usage"), together(True):
        raise torch.distributed.DistBackendError("NCCL error: invalid usage")


def test_nothing_calls_what_windows_lacks():
    sources = "".join(file.read_text() for file in Path(seawall.__file__).parent.rglob("*.py"))
    assert not re.search(r"os\.(uname|fork|getuid)|import (fcntl|resource|pwd)|is_mount|non_blocking", sources)
