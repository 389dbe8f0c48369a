"""Writes the API reference to a folder, from the docstrings. `make docs` runs it."""

import dataclasses
import inspect
import sys
import typing
import warnings
from functools import cached_property
from pathlib import Path

import pdoc

import seawall
from seawall import attacks, pieces

MODULES = seawall, attacks, pieces


def _records_in(annotation):
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation) and not inspect.isabstract(annotation):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _records_in(argument)


def _annotations(record):
    """Of its properties, and of the fields that it shows."""
    yield from (field.type for field in dataclasses.fields(record) if field.repr)
    for _, member in inspect.getmembers(record, lambda member: isinstance(member, property | cached_property)):
        yield inspect.signature(member.fget if isinstance(member, property) else member.func).return_annotation


def results():
    """By name, the dataclasses that the public functions return, and those that these hold."""
    jobs = (getattr(seawall, name) for name in seawall.__all__)
    waiting, found = [inspect.signature(job).return_annotation for job in jobs if inspect.isfunction(job)], {}
    while waiting:
        for record in _records_in(waiting.pop()):
            if record.__name__ not in found:
                found[record.__name__] = record
                waiting += _annotations(record)
    return found


def _with_inherited(record):
    """pdoc leaves out what a base class explains, unless that class has a place in the reference too."""
    return {base.__name__: base for base in record.__mro__ if dataclasses.is_dataclass(base)}


def main(folder):
    # The package imports its names on first use, and pdoc sees only those that are there.
    shown = {name: getattr(seawall, name) for name in seawall.__all__}
    for record in results().values():
        shown |= _with_inherited(record)
    vars(seawall).update(shown, __all__=list(shown))
    warnings.filterwarnings("error", module="pdoc", category=UserWarning)
    pdoc.render.configure(docformat="google", show_source=False, footer_text=f"seawall {seawall.__version__}")
    pdoc.pdoc(*(module.__name__ for module in MODULES), output_directory=folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
