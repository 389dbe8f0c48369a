"""No command loses a user's file, and none is blocked by its own remains."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from seawall.runtime.errors import InputError
from seawall.runtime.outputs import draft_folder, new_file, output_folder


def run_folder(path, **options):
    return draft_folder(path, "run", record="run.json", files=("run.json", "weights", "checkpoint-*"), **options)


def tables_folder(path):
    return output_folder(path, "tables", files=("*.csv",))


GUARDS = run_folder, tables_folder, new_file


def make_run(path, during=lambda: None):
    with run_folder(path) as out:
        if not out.finished:
            out.write("run.json", "begun")
            out.write("checkpoint-0", "early", scratch=True)
            out.write("checkpoint-0", "late", scratch=True)
            during()
            out.write("weights", "trained")
            out.write("run.json", "done")
            out.publish()


def enter(guard, path):
    with guard(path):
        pass


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}


RUN = {"run/run.json": "done", "run/weights": "trained"}


def test_a_run_is_seen_whole_or_not_at_all(tmp_path):
    def look():
        assert not (tmp_path / "run").exists()
        assert (tmp_path / "run.partial/checkpoint-0").read_text() == "late"

    make_run(tmp_path / "run", look)
    assert contents(tmp_path) == RUN
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["run", "run.json", "weights"]
    make_run(tmp_path / "run", pytest.fail)


@pytest.mark.parametrize("guard", GUARDS)
def test_work_that_writes_nothing_leaves_nothing(guard, tmp_path):
    enter(guard, tmp_path / "new/out")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("second", GUARDS)
@pytest.mark.parametrize("first", GUARDS)
def test_a_second_command_is_refused(first, second, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    with first(tmp_path / "out"), ThreadPoolExecutor(1) as pool:
        with pytest.raises(InputError, match="out"):
            pool.submit(enter, second, tmp_path / "link/out").result()
        with pytest.raises(InputError, match="Another command is writing"):
            enter(first, tmp_path / "link/out")
    enter(second, tmp_path / "out")


@pytest.mark.parametrize(
    "theirs",
    [{"run.partial/run.json": "theirs"}, {"run.partial/notes.txt": "theirs"}, {"run/a/b.txt": "theirs"}, {"run": "x"}],
)
def test_a_folder_of_the_users_is_refused_and_untouched(theirs, tmp_path):
    put(tmp_path, theirs)
    with pytest.raises(InputError, match="already exists"):
        make_run(tmp_path / "run", pytest.fail)
    assert contents(tmp_path) == theirs


STRAYS = ".DS_Store", "Thumbs.db", ".ipynb_checkpoints/a.ipynb", "logs/one/events.out.tfevents.1", ".run.json.draft"


@pytest.mark.parametrize("early", [True, False])
def test_stray_files_neither_block_nor_get_lost(early, tmp_path):
    strays = {f"{folder}/{name}": f"{folder}/{name}" for folder in ("run", "run.partial") for name in STRAYS}
    put(tmp_path, strays if early else {})
    make_run(tmp_path / "run", lambda: put(tmp_path, strays))
    after = contents(tmp_path)
    assert sorted(after.values()) == sorted([*strays.values(), *RUN.values()])
    assert all(after[f"run/{name}"] == f"run/{name}" for name in STRAYS)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
