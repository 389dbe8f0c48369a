"""Dataclasses as versioned JSON. A record that is damaged gets one clear error, and an older one is migrated."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import cattrs

from seawall.runtime.errors import InputError

Fields = dict[str, Any]

MOST_FAULTS_SHOWN = 3
JSON_KINDS = {
    bool: "true or false",
    int: "a number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
    type(None): "null",
}


@dataclass(frozen=True)
class Format[T]:
    """Every field of `record` must be stored, even one with a default: a migration adds what an older version lacks."""

    name: str
    record: type[T]
    version: int = 1
    # For each older version, the function that turns its fields into those of the next version.
    migrations: Mapping[int, Callable[[Fields], Fields]] = field(default_factory=dict)
    # The fields that may not be empty, such as "plan.inputs.class_names".
    non_empty: tuple[str, ...] = ()

    def encode(self, value: T) -> str:
        fields = {"format": self.name, "version": self.version, **cattrs.unstructure(value, self.record)}
        return json.dumps(fields, indent=1, allow_nan=False) + "\n"

    def read(self, path: Path) -> T:
        if not path.is_file():
            raise InputError(f"{path.parent} is not a {self.name} folder: it has no {path.name}.")
        return self.decode(path.read_bytes(), path)

    def decode(self, text: str | bytes, path: Path) -> T:
        """`path` is for messages."""
        fields = self._migrated(self._parse(text, path), path)
        try:
            value = cattrs.structure(fields, self.record)
        except (cattrs.BaseValidationError, ValueError, TypeError) as error:
            raise _damaged(path, cattrs.transform_error(error, format_exception=_describe)) from None
        # cattrs fills in defaults, and turns null into "None" or 1.5 into 1. Writing the value out again shows both.
        if faults := list(self._faults(fields, json.loads(json.dumps(cattrs.unstructure(value, self.record))), "$")):
            raise _damaged(path, faults)
        return value

    def _parse(self, text: str | bytes, path: Path) -> Fields:
        try:
            fields = json.loads(text, parse_constant=_refuse_constant)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON: {error}.") from None
        if not isinstance(fields, dict) or fields.pop("format", None) != self.name:
            raise InputError(f"{path} is not a {self.name} file.")
        return fields

    def _migrated(self, fields: Fields, path: Path) -> Fields:
        version = fields.pop("version", None)
        if type(version) is not int or version < min(self.migrations, default=self.version):
            raise _damaged(path, [f"its format version is {json.dumps(version)}"])
        if version > self.version:
            raise InputError(
                f"{path} has format version {version}; this seawall reads {self.version}. Upgrade seawall."
            )
        try:
            for older in range(version, self.version):
                fields = self.migrations[older](fields)
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise _damaged(path, [f"a field is missing or of the wrong type ({error})"]) from None
        return fields

    def _faults(self, stored: Any, expected: Any, where: str) -> Iterator[str]:
        if JSON_KINDS.get(type(stored), "a list") != JSON_KINDS[type(expected)]:
            yield f"expected {JSON_KINDS[type(expected)]} @ {where}"
        elif type(expected) is int and stored != expected:
            yield f"expected a whole number @ {where}"
        elif not stored and where.removeprefix("$.") in self.non_empty:
            yield f"empty field @ {where}"
        elif isinstance(expected, dict):
            for key, part in expected.items():
                if key in stored:
                    yield from self._faults(stored[key], part, f"{where}.{key}")
                else:
                    yield f"required field missing @ {where}.{key}"
        elif isinstance(expected, list):
            for index, (stored_part, part) in enumerate(zip(stored, expected, strict=False)):
                yield from self._faults(stored_part, part, f"{where}[{index}]")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it holds {name}")


def _describe(error: BaseException, expected: type | None) -> str:
    """A record's own checks say more than cattrs would."""
    return str(error).rstrip(".") if isinstance(error, InputError) else cattrs.v.format_exception(error, expected)


def _damaged(path: Path, faults: list[str]) -> InputError:
    listed = "; ".join(fault.replace(" @ $.", " at ").removesuffix(" @ $") for fault in faults[:MOST_FAULTS_SHOWN])
    return InputError(f"{path} is damaged: {listed}. Restore it from a copy, or make it again.")
