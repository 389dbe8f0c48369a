"""Image files that a CSV lists with their labels, as a spreadsheet saves it."""

import csv
import io
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

from seawall.data import folders
from seawall.data.decoding import Reading
from seawall.data.images import ImageSet, from_files
from seawall.data.names import plain
from seawall.data.split_names import settle_evaluation, splits_named
from seawall.runtime.errors import InputError

SUFFIXES = {".csv", ".tsv"}
DELIMITERS = ",;\t"
# The headings that are known for each column, the likeliest first, without spaces or underscores.
FILE_HEADINGS = (
    "file",
    "filename",
    "filepath",
    "path",
    "imagepath",
    "image",
    "imagename",
    "img",
    "photo",
    "imageid",
    "id",
)
LABEL_HEADINGS = "label", "labels", "class", "classname", "category", "target"
SPLIT_HEADINGS = "split", "set", "subset"
SLIP_SHARE = 0.1

Row = tuple[int, list[str]]


def listing_in(folder: Path) -> Path | None:
    """The CSV that labels a folder with no folders of classes."""
    found = sorted(
        path for path in folder.iterdir() if path.suffix.lower() in SUFFIXES and not path.name.startswith(".")
    )
    if not (found and folders.is_flat(folder)):
        return None
    if len(found) > 1:
        raise InputError(
            f"{folder} has several CSV files: {', '.join(path.name for path in found)}. Name one as the data."
        )
    return found[0]


def splits(path: Path) -> dict[str, Callable[[Reading], ImageSet]]:
    """The reader of each split. Every row is checked before any image is read."""
    rows, files = _rows(path), _Files(path)
    file_at, label_at, split_at = _columns(path, rows, files)
    found: dict[str, dict[Path, str]] = defaultdict(dict)
    known: dict[Path, tuple[str, str]] = {}
    for number, cells in rows:
        where = f"Line {number} of {path}"
        name, label, split = (
            cells[at] if at is not None and at < len(cells) else "" for at in (file_at, label_at, split_at)
        )
        if not (name and label):
            raise InputError(f"{where} has no {'label' if name else 'file'}.")
        if split_at is not None and len(set(splits_named(split))) != 1:
            raise InputError(f"{where} has the split '{split}'. Write train, val or test.")
        # A spreadsheet may save the class 3 as 3.0.
        entry = re.sub(r"^(\d+)[.,]0+$", r"\1", plain(label)), splits_named(split)[0] if split else "all"
        if known.setdefault(file := files.find(name, where), entry) != entry:
            raise InputError(f"{where} lists {name} again, with another label or split.")
        found[entry[1]][file] = entry[0]
    if not found:
        raise InputError(f"{path} lists no images.")
    _require_one_spelling(path, Counter(label for label, _ in known.values()))
    # Sorted, so that the order of the rows changes no sample and no split.
    ordered = {split: dict(sorted(labels.items(), key=lambda item: item[::-1])) for split, labels in found.items()}
    return {
        split: partial(from_files, list(some), list(some.values()))
        for split, some in settle_evaluation(ordered).items()
    }


def _require_one_spelling(path: Path, counts: Counter[str]) -> None:
    """A rare twin of a label is a slip. A common one is a class, as "a" is beside "A"."""
    commonest: dict[str, str] = {}
    for name, count in counts.most_common():
        twin = commonest.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if twin != name and count <= max(1, SLIP_SHARE * counts[twin]):
            raise InputError(
                f"{path} has the labels '{twin}' and '{name}'. Spell them alike, or tell them further apart."
            )


def _rows(path: Path) -> list[Row]:
    try:
        text = path.read_text(encoding="utf-8-sig", newline="")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. In a spreadsheet, save it as 'CSV UTF-8'.") from None
    text = re.sub(r"^sep=.(?=\r?\n)", "", text)  # a hint for Excel
    first = re.sub(r'"[^"]*"', "", text.strip().partition("\n")[0])
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=max(DELIMITERS, key=first.count), skipinitialspace=True, strict=True
    )
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"Line {reader.line_num} of {path} is not valid CSV: {error}.") from None
    return [row for row in rows if any(row[1])]


def _columns(path: Path, rows: list[Row], files: _Files) -> tuple[int, int, int | None]:
    """Where the file, the label and the split are. A row of headings is taken out of `rows`."""
    if not rows:
        raise InputError(f"{path} is empty.")
    first = rows[0][1]
    filled = [at for at, cell in enumerate(first) if cell]
    headings = [re.sub(r"[\s_-]", "", cell).lower() for cell in first]
    file_at, label_at, split_at = (
        next((headings.index(name) for name in names if name in headings), None)
        for names in (FILE_HEADINGS, LABEL_HEADINGS, SPLIT_HEADINGS)
    )
    for number, cells in rows:
        if any(cells[len(first) :]):
            raise InputError(
                f"Line {number} of {path} has more cells than the first. Put quotes round a name with a comma."
            )
    if len(filled) == 2 and files.may_be(first[filled[0]]):
        return filled[0], filled[1], None
    del rows[0]
    if len(filled) == 2 and split_at is None:
        file_at = next(at for at in filled if at != label_at) if file_at is None else file_at
        label_at = next(at for at in filled if at != file_at)
    if file_at is None or label_at is None:
        raise InputError(
            f"{path} needs a column named file and one named label. Its first row has: {', '.join(first)}."
        )
    return file_at, label_at, split_at


class _Files:
    """A file is found by its path from the CSV, or else by its name anywhere below that, with or without its suffix."""

    def __init__(self, listing: Path) -> None:
        self.folder = listing.parent

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = defaultdict(list)
        for file in folders.files_below(self.folder):
            for name in file.name, file.stem, file.relative_to(self.folder).as_posix():
                if file not in (same := found[plain(name)]):
                    same.append(file)
        return dict(found)

    def may_be(self, name: str) -> bool:
        return Path(name).suffix.lower() in folders.SUFFIXES or plain(name) in self._by_name

    def find(self, name: str, where: str) -> Path:
        name = name.replace("\\", "/")
        for form in "NFC", "NFD":
            if (file := self.folder / unicodedata.normalize(form, name)).is_file():
                return file
        match self._by_name.get(plain(name), []):
            case [file]:
                return file
            case []:
                raise InputError(f"{where} names the file {name}, which is not in {self.folder}.")
            case several:
                raise InputError(f"{where} names {name}, which could be {several[0]} or {several[1]}. Give its path.")
