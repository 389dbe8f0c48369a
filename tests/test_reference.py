"""The API reference is made from the docstrings, so they must explain every public parameter and field."""

import dataclasses
import inspect
from functools import cached_property

import griffe
import pytest

from docs.reference import MODULES, results

SECTIONS = griffe.DocstringSectionKind.parameters, griffe.DocstringSectionKind.attributes
PUBLIC = {f"{module.__name__}.{name}": getattr(module, name) for module in MODULES for name in module.__all__}


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("seawall")


def docstring(thing):
    """Without the signature that a dataclass gets in place of one."""
    text = inspect.cleandoc(thing.__doc__ or "")
    return "" if dataclasses.is_dataclass(thing) and text.startswith(f"{thing.__name__}(") else text


def explained(*things):
    sections = (part for thing in things for part in griffe.Docstring(docstring(thing)).parse("google", warnings=False))
    return {entry.name for part in sections if part.kind in SECTIONS for entry in part.value if entry.description}


def parameters(function):
    return inspect.signature(function).parameters.keys() - {"self", "cls"}


EVERYTHING = PUBLIC | results()
FUNCTIONS = {name: thing for name, thing in EVERYTHING.items() if not inspect.isclass(thing)}
CLASSES = {name: thing for name, thing in EVERYTHING.items() if inspect.isclass(thing)}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_explains_exactly_its_parameters(name):
    assert docstring(FUNCTIONS[name])
    assert explained(FUNCTIONS[name]) == parameters(FUNCTIONS[name])


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_explains_its_fields_and_parameters(name):
    kind = CLASSES[name]
    wanted = parameters(kind.__init__) if is_ours(kind.__init__) or dataclasses.is_dataclass(kind) else set()
    assert docstring(kind)
    assert {name for name in wanted if not name.startswith("_")} <= explained(
        *filter(is_ours, kind.__mro__), kind.__init__
    )


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_explains_its_methods_and_properties(name):
    """An override may leave that to its base class, and `forward` to the class's own docstring."""
    bases, unexplained = list(filter(is_ours, CLASSES[name].__mro__)), []
    for member in {member for base in bases for member in vars(base) if not member.startswith("_")} - {"forward"}:
        versions = [getattr(base, member) for base in bases if member in vars(base)]
        if inspect.isroutine(versions[0]) or isinstance(versions[0], property | cached_property):
            wanted = parameters(versions[0]) if callable(versions[0]) else set()
            if not (any(map(docstring, versions)) or member in explained(*bases)) or wanted - explained(*versions):
                unexplained.append(member)
    assert sorted(unexplained) == []
