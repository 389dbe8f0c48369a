import csv

import pytest
import torch

from seawall.experiments import ecoc_setup
from seawall.experiments.lab import Lab
from seawall.experiments.reproduce import EXPERIMENTS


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
    lab = Lab(out, "paper", "sample", torch.device("cpu"))
    plans = [lab.plan(trainee).recipe for trainee in EXPERIMENTS["ecoc-table4"].trainees(lab)]
    assert [recipe.method.attack_steps for recipe in plans] == [2, 5, 2, 5, 10]
    for recipe in plans:
        assert (recipe.architecture.network, recipe.architecture.width, recipe.method.step_size) == ("table5", 1, 1 / 3)
        assert (recipe.schedule.epochs, recipe.schedule.batch_size, recipe.schedule.lr) == (60, 100, 1e-5)
    size = ecoc_setup.SIZES["paper"]
    assert (size.images, size.attacks.pgd_steps, size.attacks.carlini_wagner.steps) == (2000, 200, 1000)


def test_an_estimate_writes_nothing(cli, tmp_path):
    status, printed, _ = cli("reproduce", "ecoc-figure1", "--out", tmp_path, "--data", "sample", "--estimate")
    assert status == 0
    assert "3 models that have yet to be trained" in printed
    assert not list(tmp_path.iterdir())
