"""The manual's examples run, and what a release stored still opens."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from conftest import write_photos

import seawall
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


@pytest.mark.parametrize("page", ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))])
def test_links_lead_to_files(page):
    links = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", (ROOT / page).read_text())
    assert [link for link in links if not ((ROOT / page).parent / link).exists()] == []


@pytest.mark.parametrize(
    "folder", sorted(path.parent for path in ROOT.glob("tests/stored/*/*/audit")), ids=lambda path: path.name
)
def test_a_stored_run_still_gives_its_stored_audit(folder):
    found = seawall.verify(seawall.load_audit(folder / "audit"), seawall.load(folder / "run"))
    assert found.problems == []
    assert found.counterexamples > 0
