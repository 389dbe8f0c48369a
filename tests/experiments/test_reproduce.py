import csv
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from seawall.experiments import ecoc_setup
from seawall.experiments import workspace as workspace_module
from seawall.experiments.reproduce import EXPERIMENTS
from seawall.experiments.workspace import ModelSpec, Workspace
from seawall.runtime.manifest import MANIFEST
from seawall.training.runs import read_run


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("reproduce")


def rows(out, name):
    with (out / f"{name}-smoke-sample.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_each_experiment_writes_labelled_tables_and_a_plot(cli, out, name):
    assert cli("reproduce", name, "--out", out, "--scale", "smoke")[0] == 0
    assert len(rows(out, name)) > 1
    for suffix in "md", "tex":
        assert "Reduced scale (smoke)" in (out / f"{name}-smoke-sample.{suffix}").read_text()
    assert (out / f"{name}-smoke-sample.png").read_bytes().startswith(b"\x89PNG")


def test_a_second_call_trains_and_attacks_nothing(cli, out):
    first = cli("reproduce", "ecoc-table2", "--out", out, "--scale", "smoke")
    assert cli("reproduce", "ecoc-table2", "--out", out, "--scale", "smoke") == (0, first[1], "")
    ours, paper = (row for row in rows(out, "ecoc-table2") if row["model"] == "ECOC(16,1)")
    assert (paper["from"], paper["clean"], paper["PGD-es"]) == ("paper", "85.8", "26.4")
    assert float(ours["audit, Linf"]) <= float(ours["PGD-es"])


def test_the_paper_scale_has_the_papers_settings(out):
    workspace = Workspace(out, "paper", "sample", torch.device("cpu"))
    plans = [workspace.config(spec).recipe for spec in EXPERIMENTS["ecoc-table4"].specs(workspace)]
    assert [recipe.objective.adversary.steps for recipe in plans] == [2, 5, 2, 5, 10]
    for recipe in plans:
        assert (recipe.network, recipe.width, recipe.objective.adversary.step_size) == ("table5", 1, 1 / 3)
        assert (recipe.schedule.epochs, recipe.schedule.batch_size, recipe.schedule.lr) == (60, 100, 1e-5)
    size = ecoc_setup.SIZES["paper"]
    assert (size.images, size.attacks.pgd_steps, size.attacks.carlini_wagner.steps) == (2000, 200, 1000)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_caption_names_the_help_that_indadvt_gets_on_colour(tmp_path, channels):
    pixels = torch.randint(256, (200, 16, 16, channels), dtype=torch.uint8).numpy()
    np.savez(tmp_path / "data.npz", x=pixels, y=np.arange(200) % 10)
    workspace = Workspace(tmp_path, "small", str(tmp_path / "data.npz"), torch.device("cpu"))
    specs = EXPERIMENTS["ecoc-table4"].specs(workspace)
    assert ("stop_at_error and balanced" in ecoc_setup.additions(workspace, specs)) == (channels == 3)
    assert {workspace.config(spec).recipe.eps_warmup for spec in specs} == {0.5 if channels == 3 else 0}


def test_warm_members_start_from_the_tables_single_network_and_are_compared_with_others(cli, out):
    assert cli("reproduce", "ecoc-table2-long", "--out", out, "--scale", "smoke")[0] == 0
    assert "starts as a copy of SIMPLE" in (out / "ecoc-table2-long-smoke-sample.md").read_text()
    assert "Members that start apart" in (out / "ecoc-table2-long-smoke-sample-claims.md").read_text()
    workspace = Workspace(out, "smoke", "sample", torch.device("cpu"))
    single, apart, *warm = (
        read_run(workspace.folder(s)).plan for s in EXPERIMENTS["ecoc-table2-long"].specs(workspace)
    )
    assert apart.backbone is None
    assert [plan.backbone.run for plan in warm] == [single, single]


def test_the_long_tables_have_their_own_widths_and_runs(out):
    workspace = Workspace(out, "small", "sample", torch.device("cpu"))
    tables = [EXPERIMENTS[name].specs(workspace) for name in ("ecoc-table2", "ecoc-table2-long", "ecoc-table3-long")]
    recipes = [workspace.config(specs[1]).recipe for specs in tables]
    assert [(recipe.width, recipe.schedule.epochs) for recipe in recipes] == [(0.25, 0.7), (1, 4), (0.25, 4)]
    single = workspace.config(tables[1][0]).recipe
    assert (single.network, single.width) == ("table5", 1)
    folders = [workspace.folder(spec) for specs in tables for spec in specs]
    assert len(set(folders)) == len(folders)


@pytest.mark.parametrize("name", ["ecoc-figure1", "ecoc-table3-long"])
def test_an_estimate_writes_nothing(cli, tmp_path, name):
    status, printed, _ = cli("reproduce", name, "--out", tmp_path, "--data", "sample", "--estimate")
    assert status == 0
    assert "3 models that have yet to be trained" in printed
    assert not list(tmp_path.iterdir())


def test_every_setting_of_the_papers_scale_has_an_effect(out):
    workspace = Workspace(out, "paper", "sample", torch.device("cpu"))
    specs = {spec.name: spec for experiment in EXPERIMENTS.values() for spec in experiment.specs(workspace)}
    names = {workspace.config(spec).plan.name for spec in specs.values() if not spec.backbone}
    assert names >= {"simple", "ensemble", "ecoc", "pgd-at", "odenet", "tisode", "sodef"}


def test_a_measurement_is_made_again_when_anything_that_decides_it_changes(tmp_path, monkeypatch):
    workspace, counts = Workspace(tmp_path, "smoke", "sample", torch.device("cpu")), iter(range(9))
    spec = ModelSpec("tiny", "simple", {"network": "cnn", "width": 0.1, "epochs": 0.02, "checks": 1})

    def measured(spec=spec, eps=0.1):
        return workspace.measured(spec, "count", lambda model: next(counts), depends_on=eps)

    assert [measured(), measured(), measured(eps=0.2), measured()] == [0, 0, 1, 2]
    workspace.test = replace(workspace.test, labels=workspace.test.labels.flip(0))
    assert measured() == 3
    monkeypatch.setattr(workspace_module, "audit_version", lambda: "another")
    assert measured() == 4
    shutil.rmtree(workspace.folder(spec))
    assert measured(spec.with_settings(lr=0.1)) == 5


def test_an_upgrade_attacks_the_same_runs_afresh(cli, out, monkeypatch):
    line = "reproduce", "sodef-figure1", "--out", out, "--scale", "smoke"
    assert cli(*line)[0] == 0
    monkeypatch.setattr(workspace_module, "audit_version", lambda: "another")
    status, _, told = cli(*line)
    assert (status, "Attacking" in told, "Training" in told) == (0, True, False)


def test_a_folder_that_merely_has_runs_is_refused(cli, tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "ecoc-figure1-smoke-sample.csv").write_text("mine")
    status, _, error = cli("reproduce", "ecoc-figure1", "--out", tmp_path, "--scale", "smoke")
    assert (status, "not empty" in error) == (2, True)
    assert (tmp_path / "ecoc-figure1-smoke-sample.csv").read_text() == "mine"


def test_an_edited_table_is_never_replaced_and_a_folder_without_a_manifest_is_taken_up(cli, out):
    line = "reproduce", "sodef-figure1", "--out", out, "--scale", "smoke"
    assert cli(*line)[0] == 0
    table = out / "sodef-figure1-smoke-sample.md"
    written = table.read_text()
    table.write_text("my notes")
    assert "in the way" in cli(*line)[2]
    assert table.read_text() == "my notes"
    table.write_text(written)
    (out / MANIFEST).unlink()
    shutil.rmtree(out / "measurements")
    assert cli(*line)[0] == 0
