"""A recipe's settings: the plain fields of its dataclasses, at any depth, under one set of keys."""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import cattrs

from seawall.runtime.errors import InputError
from seawall.threats.catalogue import make_threat
from seawall.threats.threat import Threat

# Keys of a field's metadata: the setting's key, where it is not the field's name; and a value that no user sets.
KEY, DERIVED = "key", "derived"
KINDS_OF_VALUE: dict[Any, str] = {int: "a whole number", float: "a number", bool: "true or false"}


def _fields(part: Any) -> Iterator[tuple[str, dataclasses.Field[Any], Any]]:
    """The key, the field and the value of each of a dataclass's own fields."""
    for field in dataclasses.fields(part) if _is_part(part) else ():
        if field.init:
            yield field.metadata.get(KEY, field.name), field, getattr(part, field.name)


def _is_part(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, str | int)


def _entries(part: Any, with_derived: bool) -> Iterator[tuple[str, Any]]:
    for key, field, value in _fields(part):
        if isinstance(value, Threat):
            yield from {"eps": value.eps, "norm": value.norm}.items()
        elif _is_part(value):
            yield from _entries(value, with_derived)
        elif _is_plain(value) and (with_derived or not field.metadata.get(DERIVED)):
            yield key, value


def settings_of(part: Any, with_derived: bool = False) -> dict[str, Any]:
    """As JSON values. A `Threat` gives `eps` and `norm`."""
    found: dict[str, Any] = {}
    for key, value in _entries(part, with_derived):
        if key in found:
            raise InputError(f"Two parts of the recipe have a setting named '{key}'. Rename your field.")
        found[key] = json.loads(json.dumps(value))
    return found


def threat_of(part: Any) -> Threat | None:
    for _, _, value in _fields(part):
        if threat := value if isinstance(value, Threat) else threat_of(value):
            return threat
    return None


def with_settings[T](part: T, settings: Mapping[str, Any]) -> T:
    """A copy with those of the settings that it has. A value may be text, as typed on a command line."""
    changes: dict[str, Any] = {}
    for key, field, value in _fields(part):
        if isinstance(value, Threat):
            if settings.get("norm", value.norm) != value.norm or settings.get("eps", value.eps) != value.eps:
                changes[field.name] = make_threat(settings.get("norm", value.norm), settings.get("eps", value.eps))
        elif _is_part(value):
            changes[field.name] = with_settings(value, settings)
        elif key in settings and _is_plain(value):
            # An annotation that is text, or a union, says less than the present value does.
            exact = isinstance(field.type, type) or isinstance(value, tuple | list)
            kind = field.type if exact and not isinstance(field.type, str) else type(value)
            changes[field.name] = convert(key, settings[key], kind)
    return dataclasses.replace(part, **changes) if changes else part  # type: ignore[type-var]


def convert(key: str, given: Any, kind: Any) -> Any:
    if kind is str:
        return str(given)
    try:
        value = given
        if isinstance(given, str):
            value = float(given) if kind is float else json.loads(given.lower() if kind is bool else given)
        converted = cattrs.structure(value, kind)
        if not _is_plain(converted) or (kind in (int, bool) and converted != value):
            raise ValueError
    except ValueError, TypeError, OverflowError, cattrs.BaseValidationError:
        wanted = KINDS_OF_VALUE.get(kind, "a list in square brackets, like the default")
        raise InputError(f"{key} must be {wanted}, not {given!r}.") from None
    return converted


def as_typed(value: Any) -> str:
    """A setting's value as a command line takes it."""
    return value if isinstance(value, str) else json.dumps(value)


def require_at_most(limit: float, **values: float) -> None:
    for name, value in values.items():
        if value > limit:
            raise InputError(f"{name} is {value:,}, which is past the limit of {limit:,}.")
