"""The manual's examples run, and what a release stored still opens."""

import re
import shlex
import tomllib
from dataclasses import astuple
from pathlib import Path

import pytest
import torch
from conftest import write_photos

import seawall
from seawall.auditing import checks
from seawall.auditing.search.effort import EFFORTS
from seawall.runtime.seeds import seeded

ROOT = Path(__file__).parents[1]
RIVAL = "from torch import nn\n\ndef build():\n    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 7))\n"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_tutorials_commands_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_photos(Path("photos"), dict(zip("abcdefg", (3, 3, 3, 3, 3, 4, 6), strict=True)))
    Path("rival.py").write_text(RIVAL)
    torch.save(seawall.load("rival.py:build").state_dict(), "rival.pt")
    for line in "".join(blocks("docs/tutorial.md", "sh")).splitlines():
        arguments = shlex.split(line)[1:]
        shorter = {"train": ["--epochs", 2], "audit": ["--effort", "quick"]}.get(arguments[0], [])
        assert cli(*arguments, *shorter)[0] == 0, line
    exec(blocks("docs/results.md", "python")[0], {})
    assert all(Path(name).stat().st_size for name in ("model.onnx", "comparison/models.tex", "predictions.csv"))


def test_the_pieces_train_in_a_users_own_loop():
    names = {}
    with seeded(0):
        exec(blocks("docs/training.md", "python")[0], names)
    assert [result.robust_accuracy > 0.9 for result in names["results"]] == [True, True]


def test_the_stored_audit_with_no_eps_opens_whole_and_verifies():
    folder = ROOT / "tests/stored/0.2.0/ecoc-indadvt"
    result = seawall.load_audit(folder / "distances")
    assert (result.eps, result.norm, result.question.targets) == (None, "l1", {0: [1], 1: [2]})
    assert seawall.verify(result, seawall.load(folder / "run")).problems == []


def test_the_example_of_distances_runs(case):
    names = {"seawall": seawall, "model": case.model, "images": case.x[:20], "labels": case.y[:20]}
    exec(blocks("docs/distances.md", "python")[0], names)
    assert names["result"].distance[names["most_fragile"][0]] == 0


def test_the_example_of_a_proof_gives_both_bounds():
    names = {}
    exec(blocks("docs/proofs.md", "python")[0], names)
    assert 0.6 < names["result"].certified_accuracy <= names["result"].robust_accuracy


def test_the_searchs_page_has_each_efforts_budget():
    rows = re.findall(r"^\| `(\w+)` (\|.*) passes \|$", (ROOT / "docs/search.md").read_text(), re.MULTILINE)
    stated = {name: [int(cell.replace(",", "")) for cell in cells.split("|")[1:]] for name, cells in rows}
    assert stated == {name: list(astuple(effort)[:4]) for name, effort in EFFORTS.items()}


def test_the_examples_of_extending_run(cli, tmp_path, monkeypatch):
    """In the page's order. A Python block that starts with a file's name is added to that file."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    names = {"__name__": "__main__"}
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL):
        if language == "sh":
            for line in code.splitlines():
                status, _, error = cli(*shlex.split(line)[1:])
                assert status == 0, error
        elif file := re.match(r"# (\w+\.py)\n", code):
            with Path(file[1]).open("a") as module:
                module.write(code)
        else:
            exec(code, names)
    assert seawall.load("runs/paired").about.plan.settings["pairing"] == 0.2


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_audits_page_explains_each_check_in_order():
    section = (ROOT / "docs/audit.md").read_text().partition("## Checks")[2].partition("\n## ")[0]
    assert re.findall(r"^\| (.+?) \|", section, re.MULTILINE)[1:] == [*checks.ALL, checks.AGREES_AT_ONE_EPS]


def test_the_architecture_page_has_the_layers_and_names_only_files_that_exist():
    page, source = (ROOT / "docs/architecture.md").read_text(), ROOT / "src/seawall"
    rows = re.findall(r"^\| (`.+?) \|", page.partition("## Where to add")[0], re.MULTILINE)
    layers = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]["layers"]
    assert [" | ".join(re.findall(r"`(\w+)", row)) for row in rows] == layers
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", page)
    assert [path for path in paths if not (ROOT / path).exists() and not any(source.rglob(path.rstrip("/")))] == []


@pytest.mark.parametrize(
    "folder", sorted(path.parent for path in ROOT.glob("tests/stored/*/*/audit")), ids=lambda path: path.name
)
def test_a_stored_run_still_gives_its_stored_audit(folder):
    found = seawall.verify(seawall.load_audit(folder / "audit"), seawall.load(folder / "run"))
    assert found.problems == []
    assert found.counterexamples > 0
