"""Counterexamples as PNG files."""

from pathlib import Path

from seawall.auditing.result import AuditResult
from seawall.report import wording
from seawall.report.classes import answer_name
from seawall.report.gallery import as_png
from seawall.report.tables import Table
from seawall.runtime.errors import InputError
from seawall.runtime.outputs import OutputFolder, output_folder
from seawall.runtime.progress import tell
from seawall.threats.threat import Threat

INDEX = "index.csv"


def require_png_channels(channels: int) -> None:
    if channels not in (1, 3):
        raise InputError(f"Only images with 1 or 3 channels can be saved as PNG, and these have {channels}.")


def save_images(result: AuditResult, out: Path, progress: bool = True) -> None:
    """Write the counterexamples that an 8-bit file keeps whole. Each smaller eps of a curve has a folder inside."""
    threats = result.evidence.threats
    places = [f"eps-{wording.radius(threat.eps).replace('/', '-')}/" for threat in threats[:-1]] + [""]
    files = [place + pattern for place in places for pattern in (INDEX, "*/*.png")]
    with output_folder(out, "images", files=files) as folder:
        for place, threat in zip(places, threats, strict=True):
            count, point = _save_within(result, threat, folder, place), result.point_at(threat)
            if progress:
                tell(f"Saved {count:,} counterexamples in {out / place}.")
            if progress and point.float_only_breaks:
                tell(f"{point.float_only_breaks:,} more need float pixels, and were left out.")


def _save_within(result: AuditResult, threat: Threat, folder: OutputFolder, place: str) -> int:
    evidence, lines = result.evidence, []
    rows = evidence.example_at(threat)[evidence.correct & ~evidence.standing(threat)]
    for row in rows[evidence.examples.eight_bit[rows]]:
        image = int(evidence.examples.image[row])
        label = int(evidence.labels[image])
        # Numbers alone, since a class's name may be no name for a file.
        file = f"{label}/{image}.png"
        folder.write(place + file, as_png(result.example_images(row[None])[0]))
        lines.append((file, result.class_names[label], answer_name(result, int(evidence.examples.predictions[row]))))
    folder.write(place + INDEX, Table(("file", "class", "classified as"), lines).csv())
    return len(lines)
