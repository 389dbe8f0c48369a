"""Where an audit's inputs are, in a form that can be shared and that moves with the project."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seawall.data.named import NAMED
from seawall.data.sources import Data
from seawall.models.about import About

_ROOT = r"(?:file://)?(?:[A-Za-z]:)?[\\/]"
# The folders of an absolute path. Only between quotes can a folder's name have a space.
_FOLDERS = re.compile(rf"""(?<=['"]){_ROOT}(?:[^\n\\/'"]+[\\/]+)+|(?<![\w.~/\\)\]]){_ROOT}(?:[^\s\\/'"]+[\\/]+)+""")


@dataclass(frozen=True)
class Locations:
    """Paths from the audit's folder to its inputs. Each is None where the input was no file, or there is no folder.

    Attributes:
        model: The run's folder or the model's file.
        weights: The weights file.
        data: The data's path, or a public data set's name.
    """

    model: str | None = None
    weights: str | None = None
    data: str | None = None


def locate(known: About, data: Data, folder: Path) -> Locations:
    """`folder` is a real path, without links."""
    is_named = isinstance(data, str) and data in NAMED
    return Locations(
        model=_from_folder(known.source, folder),
        weights=_from_folder(known.opened_with.get("weights"), folder),
        data=data if is_named else _from_folder(data, folder),
    )


def resolve(location: str, folder: Path) -> Path:
    path = Path(location).expanduser() if location.partition("/")[0] == "~" else folder / location
    return Path(os.path.normpath(path))


def shortened(name: str) -> str:
    """A name as its user typed it, but only the last part of an absolute path."""
    return Path(name).name if Path(name).is_absolute() else name


def without_folders(text: str) -> str:
    """Text, such as an exception's, with only the last part of each absolute path in it."""
    return _FOLDERS.sub("", text)


def _from_folder(given: Any, folder: Path) -> str | None:
    if not given or not isinstance(given, str | os.PathLike):
        return None
    path = Path(given).expanduser().absolute()
    if not path.exists():
        return None
    # A link may lead into the project or out of it, so take the spelling that stays nearest to the folder.
    spellings = (Path(os.path.normpath(start.resolve() / path.relative_to(start))) for start in (*path.parents, path))
    nearest = max(
        (spelling for spelling in spellings if spelling.resolve() == path.resolve()),
        key=lambda spelling: (sum(map(spelling.is_relative_to, folder.parents)), -len(spelling.parts)),
        default=path.resolve(),
    )
    return _route(nearest, folder).as_posix()


def _route(path: Path, folder: Path) -> Path:
    home = Path.home().resolve()
    if path.is_relative_to(home) and not folder.is_relative_to(home):
        return "~" / path.relative_to(home)  # the way there would spell out the user's name
    return Path(os.path.relpath(path, folder)) if path.anchor == folder.anchor else Path(path.name)
