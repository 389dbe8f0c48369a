"""No command loses a user's file, and none is blocked by its own remains."""

import errno
import multiprocessing
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import pytest

from seawall.runtime.errors import InputError
from seawall.runtime.manifest import MANIFEST
from seawall.runtime.outputs import DraftFolder, draft_folder, new_file, output_folder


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
    (tmp_path / "run/empty").mkdir(parents=True)
    make_run(tmp_path / "run", lambda: put(tmp_path, strays))
    after = contents(tmp_path)
    assert sorted(after.values()) == sorted([*strays.values(), *RUN.values()])
    assert all(after[f"run/{name}"] == f"run/{name}" for name in STRAYS)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert (tmp_path / "run/empty").is_dir()


def interrupt():
    raise KeyboardInterrupt


def test_a_users_edit_is_never_replaced_or_removed(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        make_run(tmp_path / "run", interrupt)
    put(tmp_path, {"run.partial/run.json": "edited"})
    with pytest.raises(InputError, match=r"run\.json is in the way"):
        make_run(tmp_path / "run", pytest.fail)
    (tmp_path / "run.partial/run.json").rename(tmp_path / "run.partial/mine.json")
    make_run(tmp_path / "run", lambda: put(tmp_path, {"run.partial/checkpoint-0": "edited too"}))
    assert contents(tmp_path) == RUN | {"run/mine.json": "edited", "run/checkpoint-0": "edited too"}


def test_a_file_that_appears_during_the_work_is_kept_and_so_is_the_work(tmp_path):
    with pytest.raises(InputError, match="weights is in the way"):
        make_run(tmp_path / "run", lambda: put(tmp_path, {"run/weights": "theirs"}))
    assert contents(tmp_path).items() >= {("run/weights", "theirs"), ("run.partial/weights", "trained")}
    with new_file(tmp_path / "a.csv") as write:
        put(tmp_path, {"a.csv": "theirs"})
        with pytest.raises(InputError, match="already exists"):
            write("ours")
    assert (tmp_path / "a.csv").read_text() == "theirs"


def test_a_folder_is_entered_again_only_by_its_own_kind(tmp_path):
    for text in "first", "second":
        with tables_folder(tmp_path / "out") as out:
            out.write("a.csv", text)
            make_run(tmp_path / "out/run")
        put(tmp_path, {"out/notes.txt": "theirs"})
    assert (tmp_path / "out/a.csv").read_text() == "second"
    for guard in run_folder, lambda path: output_folder(path, "images", files=()):
        with pytest.raises(InputError, match="holds seawall's tables"):
            enter(guard, tmp_path / "out")
    put(tmp_path, {"out/index.csv": "theirs"})
    with pytest.raises(InputError, match=r"index\.csv is in the way"):
        enter(tables_folder, tmp_path / "out")


def test_a_draft_from_before_manifests_is_taken_over_by_its_owner(tmp_path):
    put(tmp_path, {"run.partial/run.json": "begun", "run.partial/checkpoint-3": "old"})
    with pytest.raises(InputError, match="not empty"):
        enter(partial(run_folder, adopt=lambda folder: None), tmp_path / "run")
    enter(partial(run_folder, adopt=lambda folder: {"run.json": False, "checkpoint-3": True}), tmp_path / "run")
    make_run(tmp_path / "run")
    assert contents(tmp_path) == RUN


def test_what_another_rank_wrote_is_seawalls_too(tmp_path):
    with run_folder(tmp_path / "run") as first:
        other = DraftFolder(first.destination, finished=False)
        for name in "checkpoint-1", "checkpoint-2":
            other.write(name, "theirs", scratch=True)
        first.write("checkpoint-1", "replaced", scratch=True)
        first.write("run.json", "done")
        first.publish()
    assert contents(tmp_path) == {"run/run.json": "done"}


@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize("place", ["loop", "loop/out", "file/out", "x" * 300, "run.partial", "run.partial/a", "run/a"])
def test_a_place_that_cannot_work_is_refused_at_the_start(guard, place, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    put(tmp_path, {"file": "theirs"})
    with pytest.raises(KeyboardInterrupt):
        make_run(tmp_path / "run", interrupt)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"Cannot write to|unfinished run"):
        enter(guard, tmp_path / place)
    assert contents(tmp_path) == before


def in_a_child(job, on_event):
    """Its exit status. `on_event` sees each use of the file system before it happens."""
    if (child := os.fork()) == 0:
        status = 1
        try:
            sys.addaudithook(lambda event, arguments: event in FILE_EVENTS and on_event(event, arguments))
            job()
            status = 0
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "fcntl.flock"}


def needs_space(event, arguments):
    return event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))


def die(event, arguments):
    os._exit(9)


def fill_disk(event, arguments):
    if needs_space(event, arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def from_step(step, fault):
    steps = count()
    return lambda *event: next(steps) >= step and fault(*event)


def write_all(root):
    make_run(root / "run")
    with tables_folder(root / "tables") as out:
        out.write("a.csv", "a")
        out.write("b.csv", "b")
    if not (root / "code.csv").exists():
        with new_file(root / "code.csv") as write:
            write("code")


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("fault", [die, fill_disk])
def test_after_a_kill_or_a_full_disk_at_any_step_the_same_command_works(fault, tmp_path):
    for step in count():
        root = tmp_path / str(step)
        put(root, {"run/.DS_Store": "theirs"})
        if in_a_child(partial(write_all, root), from_step(step, fault)) == 0:
            break
        if (root / "run/run.json").exists():
            assert contents(root).items() >= RUN.items()
        write_all(root)
        left = {name: text for name, text in contents(root).items() if not name.endswith("-files")}
        left.pop(".code.csv.seawall-lock", None)  # killed after its last write, so there was nothing to repeat
        assert left == RUN | {"run/.DS_Store": "theirs", "tables/a.csv": "a", "tables/b.csv": "b", "code.csv": "code"}
    assert step > 50


def test_a_manifest_that_was_cut_off_still_serves(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        make_run(tmp_path / "run", interrupt)
    with (tmp_path / "run.partial" / MANIFEST).open("a") as file:
        file.write('\n{"file": "weig')
    make_run(tmp_path / "run")
    assert contents(tmp_path) == RUN


@pytest.mark.filterwarnings("ignore:.*fork")
def test_on_a_read_only_disk_only_a_finished_folder_opens(tmp_path):
    def refused():
        for guard in GUARDS:
            with pytest.raises(InputError, match="Cannot write to"):
                enter(guard, tmp_path / "new")

    put(tmp_path, RUN)
    assert in_a_child(lambda: make_run(tmp_path / "run", pytest.fail), fill_disk) == 0
    assert in_a_child(refused, fill_disk) == 0


def test_another_process_holds_the_lock_only_while_it_lives(tmp_path):
    context = multiprocessing.get_context("fork")
    holding = context.Event()
    child = context.Process(target=make_run, args=(tmp_path / "run", lambda: (holding.set(), time.sleep(60))))
    child.start()
    try:
        assert holding.wait(30)
        with pytest.raises(InputError, match="Another command is writing"):
            make_run(tmp_path / "run")
    finally:
        child.kill()
        child.join()
    make_run(tmp_path / "run")
    assert contents(tmp_path) == RUN
