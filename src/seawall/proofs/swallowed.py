"""Seeing the errors that a model catches. Where it catches one of `torch.export`'s, the export holds only one path."""

import sys
from collections.abc import Container, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

LIBRARIES = sys.stdlib_module_names | {"torch"}

# For each function that ran, the kinds of error that reached it.
Errors = dict[CodeType, set[type]]


@contextmanager
def noting_errors(errors: Errors, functions: Container[CodeType] | None = None) -> Iterator[None]:
    """Watch these functions, or by default all that are not Python's or torch's."""

    def on_event(frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception":
            errors[frame.f_code].add(argument[0])
        return on_event

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        if functions is None:
            if str(frame.f_globals.get("__name__")).partition(".")[0] in LIBRARIES:
                return None
        elif frame.f_code not in functions:
            return None
        errors.setdefault(frame.f_code, set())
        frame.f_trace_lines = False
        return on_event

    earlier = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(earlier)


def new_errors(usual: Errors, errors: Errors) -> list[str]:
    """Their names. A loop or a generator ends with an error, which is none of these."""
    kinds = {kind for function, met in errors.items() for kind in met - usual[function]}
    return sorted(kind.__name__ for kind in kinds - {StopIteration, GeneratorExit})
