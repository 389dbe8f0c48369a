"""A stored record is read whole, or gets one clear error."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

import seawall
from seawall.runtime.errors import InputError
from seawall.runtime.records import Format


@dataclass(frozen=True)
class Part:
    names: tuple[str, ...]
    share: float = 0.5


@dataclass(frozen=True)
class Record:
    title: str
    count: int
    sound: bool
    part: Part
    limit: float | None = None

    def __post_init__(self):
        if self.count < 0:
            raise InputError("count must not be negative.")


FORMAT = Format("example", Record, non_empty=("part.names",))
VALUE = Record("a", 3, True, Part(("x", "y")))
PATH = Path("folder/record.json")


def stored(**changes):
    fields = json.loads(FORMAT.encode(VALUE)) | changes
    return json.dumps({name: value for name, value in fields.items() if value is not ...})


def test_a_record_comes_back_as_it_was():
    assert FORMAT.decode(FORMAT.encode(VALUE), PATH) == VALUE
    assert FORMAT.decode(stored(limit=2, count=3.0), PATH) == replace(VALUE, limit=2.0)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"title": ...}, "missing at title"),
        ({"limit": ...}, "missing at limit"),
        ({"part": {"names": ["x"]}}, "missing at part.share"),
        ({"part": {"names": [], "share": 1}}, "empty field at part.names"),
        ({"part": {"names": "xy", "share": 1}}, "a list at part.names"),
        ({"part": {"names": [None], "share": 1}}, r"text at part.names\[0\]"),
        ({"part": None}, "at part"),
        ({"title": None}, "text at title"),
        ({"sound": "false"}, "true or false at sound"),
        ({"count": 1.5}, "whole number at count"),
        ({"count": ""}, "at count"),
        ({"count": -1}, "must not be negative"),
        ({"limit": float("nan")}, "holds NaN"),
        ({"version": ...}, "version is null"),
        ({"version": 2}, "Upgrade seawall"),
        ({"format": "other"}, "not a example file"),
    ],
)
def test_a_damaged_field_is_named(changes, words):
    with pytest.raises(InputError, match=rf"record\.json .*{words}"):
        FORMAT.decode(stored(**changes), PATH)


def test_each_older_version_is_migrated_in_turn():
    migrations = {1: lambda old: old | {"count": len(old["items"])}, 2: lambda old: old | {"limit": old["count"]}}
    newest = replace(FORMAT, version=3, migrations=migrations)
    assert newest.decode(stored(count=..., items=[0, 0]), PATH) == replace(VALUE, count=2, limit=2)
    assert newest.decode(stored(version=2), PATH) == replace(VALUE, limit=3)
    assert newest.decode(newest.encode(VALUE), PATH) == VALUE
    with pytest.raises(InputError, match=r"damaged.*items"):
        newest.decode(stored(), PATH)


def test_no_field_of_a_released_run_gives_a_traceback_when_it_is_missing_or_empty(tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "stored/0.1.0/ecoc-indadvt/run", tmp_path / "run")
    refused = 0
    for fields in damaged(json.loads((run / "run.json").read_text())):
        (run / "run.json").write_text(json.dumps(fields))
        try:
            seawall.load(run)
        except InputError:
            refused += 1
    assert refused > 50


def damaged(fields):
    """Copies in which one field, at any depth, is missing or empty."""
    for name, value in fields.items():
        yield {key: other for key, other in fields.items() if key != name}
        yield fields | {name: type(value)() if isinstance(value, str | list | dict) else None}
        if isinstance(value, dict):
            yield from (fields | {name: part} for part in damaged(value))
