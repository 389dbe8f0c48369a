"""The part of a report that a defence adds about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Section:
    """How to show one entry of a result's `details`. The template gets it as `details`, and the PNGs as `plots`."""

    template: Path
    draw: Callable[[Any], Mapping[str, Figure]]


# From a key of a result's `details` to the section that shows it, if there is one.
FindSection = Callable[[str], Section | None]
