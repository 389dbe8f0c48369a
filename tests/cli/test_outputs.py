"""The commands lose no file of the user's, and print names as text."""

import csv
import errno
import io
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image

import seawall
from seawall.cli.printing import file_or_stdout, print_table
from seawall.report.tables import Table
from seawall.runtime import storage
from seawall.runtime.outputs import new_file
from seawall.runtime.progress import tell

AUDIT = Path(__file__).parents[1] / "stored/0.1.0/ecoc-indadvt/audit"
AWKWARD = "a\x1b[2J\rb\x9b\u202e"
SPELLED_OUT = r"a\x1b[2J\rb\x9b\u202e"


def test_the_demo_refuses_a_folder_that_merely_has_runs(cli, tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "report.html").write_text("theirs")
    status, _, error = cli("demo", "--out", tmp_path)
    assert (status, "not empty" in error) == (2, True)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["report.html", "runs"]
    assert (tmp_path / "report.html").read_text() == "theirs"


def test_compare_works_again_after_a_full_disk_but_never_replaces_a_finished_folder(cli, tmp_path, monkeypatch):
    def full(path):
        if path.name == "differences.csv":
            raise OSError(errno.ENOSPC, "No space left on device")

    line = "compare", AUDIT, shutil.copytree(AUDIT, tmp_path / "twin"), "--out", tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(storage, "sync", full)
        assert cli(*line)[0] == 1
    assert (tmp_path / "out/models.csv").exists()
    assert cli(*line)[0] == 0
    assert (tmp_path / "out/report.html").exists()
    assert not list(tmp_path.rglob(".*"))
    assert "not empty" in cli(*line)[2]


@pytest.mark.parametrize("command", ["codes", "predict {run} {photos}", "export {run}"])
def test_a_file_is_checked_before_the_work(command, cli, cnn_run, photos, tmp_path):
    def error(out):
        status, _, message = cli(*(word.format(run=cnn_run, photos=photos) for word in command.split()), "--out", out)
        assert (status, message.count("\n")) == (2, 1)
        return message

    (tmp_path / "loop.pt2").symlink_to("loop.pt2")
    (tmp_path / "theirs.pt2").write_text("theirs")
    assert "Cannot write to" in error(tmp_path / "loop.pt2")
    assert "already exists" in error(tmp_path / "theirs.pt2")
    with new_file(tmp_path / "busy.pt2"):
        assert "Another command" in error(tmp_path / "busy.pt2")


def test_a_line_break_in_a_files_name_stays_in_its_row(cli, cnn_run, tmp_path):
    files = [tmp_path / "a\nb.png", tmp_path / "a\rb.png"]
    for file in files:
        Image.new("L", (28, 28)).save(file)
    assert cli("predict", cnn_run, tmp_path, "--out", tmp_path / "out.csv")[0] == 0
    with (tmp_path / "out.csv").open(newline="") as table:
        assert [row["file"] for row in csv.DictReader(table)] == list(map(str, files))


def test_control_characters_never_reach_a_terminal(cli, capsys, monkeypatch):
    assert SPELLED_OUT in cli("recipes", AWKWARD)[2]
    tell(AWKWARD)
    print_table(("name", "n"), [(f"{AWKWARD}\n", "1")], AWKWARD)
    assert capsys.readouterr() == (f"{'name':23}  n\n{SPELLED_OUT}\\n  1\n{SPELLED_OUT}\n\n", f"{SPELLED_OUT}\n")
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdout", terminal)
    with file_or_stdout(None) as write:
        write(AWKWARD)
    assert terminal.getvalue() == SPELLED_OUT


def test_control_characters_never_reach_a_typeset_table():
    table = Table(("name",), [(AWKWARD,)], AWKWARD)
    assert all(line.isprintable() for line in (table.markdown() + table.latex()).split("\n"))


def test_a_second_audit_with_the_same_folder_is_refused_and_spoils_nothing(case, cli, cnn_run, tmp_path):
    refusals = []

    def start_another(model, images, labels, eps):
        refusals.append(cli("audit", cnn_run, "--data", "sample", "--eps", 0, "--out", tmp_path / "audit"))
        return images

    case.audit(attacks=[start_another], effort="quick", out=tmp_path / "audit")
    assert [(status, "Another command" in error) for status, _, error in refusals] == [(2, True)]
    assert seawall.load_audit(tmp_path / "audit").robust.tolist() == case.robust().tolist()


def test_hidden_files_neither_block_an_audit_nor_get_lost(case, tmp_path):
    theirs = {"audit/.DS_Store": "one", "audit/.ipynb_checkpoints/a": "two", "audit.partial/.notes": "three"}
    for name, content in theirs.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    case.audit(eps=0, out=tmp_path / "audit")
    assert [(tmp_path / name.replace(".partial", "")).read_text() for name in theirs] == list(theirs.values())


@pytest.mark.parametrize(
    "command", ["demo", "train simple --data sample", "audit {run} --data sample --eps 0", "compare {audit} {twin}"]
)
def test_a_loop_of_links_as_a_folder_gets_one_message(command, cli, cnn_run, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    places = {"run": cnn_run, "audit": AUDIT, "twin": shutil.copytree(AUDIT, tmp_path / "twin")}
    status, _, error = cli(*(word.format(**places) for word in command.split()), "--out", tmp_path / "loop")
    assert (status, error.count("\n"), "Cannot write to" in error) == (2, 1, True)
