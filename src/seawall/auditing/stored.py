"""An audit's folder. The evidence and its record are in one file; result.json is derived from them, for readers."""

import json
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from seawall.auditing import consistency, stored_v1
from seawall.auditing.consistency import FLAGS, FLOATS, SUMMARY, TENSORS, WHOLE, damaged
from seawall.auditing.distance_result import result_type
from seawall.auditing.evidence import Evidence, crosses
from seawall.auditing.identity import DTYPES, ImageIdentity, find_images
from seawall.auditing.locations import resolve
from seawall.auditing.question import is_error
from seawall.auditing.record import AuditRecord
from seawall.auditing.result import AuditResult
from seawall.data.named import NAMED
from seawall.data.sources import Data
from seawall.models.scores import NO_CLASS
from seawall.runtime import storage
from seawall.runtime.errors import InputError
from seawall.runtime.outputs import OutputFolder
from seawall.runtime.records import Format

# The header is a tensor of bytes, since a program that saves the tensors again would drop a file's metadata.
HEADER = "header"
NAME_THE_DATA = "Give it as data= to load_audit or verify, or as --data."


@dataclass(frozen=True)
class _Header:
    record: AuditRecord
    norm: str
    radii: list[float]  # empty in an audit with no eps
    pixel_type: str
    hashes: dict[str, str]  # the SHA-256 of each other tensor

    def __post_init__(self) -> None:
        if self.pixel_type not in DTYPES:
            raise InputError(f"{self.pixel_type} is no type of pixels.")
        if self.radii != sorted(set(self.radii)):
            raise InputError("The radii are not in order.")


HEADER_FORMAT = Format("seawall-audit-evidence", _Header, version=2, non_empty=("record.class_names",))
# Version 1 is migrated with its tensors, in `stored_v1`.
SUMMARY_FORMAT = Format("seawall-audit", dict[str, Any], version=2, migrations={1: dict})


def write_result(result: AuditResult, folder: OutputFolder) -> None:
    tensors = result.evidence.tensors() | {"fingerprints": result.identity.fingerprints}
    header = _Header(
        record=AuditRecord(**{part.name: getattr(result, part.name) for part in fields(AuditRecord)}),
        norm=result.norm,
        radii=[threat.eps for threat in result.evidence.threats if result.has_eps],
        pixel_type=str(result.identity.dtype),
        hashes={name: storage.digest([values]) for name, values in tensors.items()},
    )
    encoded = torch.frombuffer(bytearray(HEADER_FORMAT.encode(header).encode()), dtype=torch.uint8)
    with folder.writing(TENSORS) as path:
        storage.write_tensors(path, tensors | {HEADER: encoded})
    folder.write(SUMMARY, SUMMARY_FORMAT.encode(result.summary()))


def load_audit(folder: storage.PathLike, data: Data | None = None) -> AuditResult:
    """Open an audit's folder. Every figure is derived from the stored evidence, and none needs the data.

    Whatever the folder claims against its own evidence is listed in the result's `contradictions`.

    Args:
        folder: The `out` of an audit.
        data: The audited data, in any form that `audit` takes. It is read only when `original`, `adversarial` or
            `verify` needs the images. By default, it is found by its name, or by its path from the folder. An audit of
            tensors, a Dataset or a DataLoader has neither. A folder from seawall 0.1.0 holds its own images.
    """
    place = Path(folder).expanduser()
    summary = SUMMARY_FORMAT.read(place / SUMMARY)
    tensors, _ = storage.read_tensors(place / TENSORS)
    if json.loads((place / SUMMARY).read_bytes())["version"] == 1:
        return stored_v1.migrate(place, summary, tensors)
    header = _read_header(tensors, place / TENSORS)
    channels, height, width = tensors["examples.perturbations"].shape[1:]
    threats = consistency.stored_threats(header.norm, header.radii or [0], place / TENSORS)
    evidence = Evidence.from_tensors(
        threats if header.radii else [threats[0].whole_box(channels * height * width)], tensors
    )
    identity = ImageIdentity((channels, height, width), DTYPES[header.pixel_type], tensors["fingerprints"])
    result = result_type(bool(header.radii))(
        **vars(header.record),
        evidence=evidence,
        read_images=partial(_read_images, place.resolve(), data, identity, evidence.labels, header.record),
        folder=place.resolve(),
        stored_identity=identity,
    )
    altered = [
        f"The tensor {name} in {TENSORS} has been altered: it does not match its hash."
        for name, values in tensors.items()
        if name != HEADER and storage.digest([values]) != header.hashes.get(name)
    ]
    edited = consistency.edited_fields(summary, result.summary(), place / SUMMARY)
    return replace(result, contradictions=[*altered, *edited, *_against_settings(result), *_against_proofs(result)])


def _read_header(tensors: dict[str, Tensor], path: Path) -> _Header:
    """It is returned only if the other tensors fit it, and each other."""
    consistency.require_tensors(
        tensors, {HEADER: ((torch.uint8,), consistency.stored_shape(tensors, HEADER, 1, path))}, path
    )
    header = HEADER_FORMAT.decode(tensors[HEADER].numpy().tobytes(), path)
    consistency.require_settings(header.record.provenance, path)
    (images,) = consistency.stored_shape(tensors, "labels", 1, path)
    examples, *shape = consistency.stored_shape(tensors, "examples.perturbations", 4, path)
    draws, radii = consistency.stored_shape(tensors, "draws", 3, path)[2], max(1, len(header.radii))
    if not images or 0 in shape:
        raise damaged(path, "it describes no images")
    kinds: dict[str, consistency.TensorKind] = {
        "labels": (WHOLE, (images,)),
        "clean_predictions": (WHOLE, (images,)),
        "fingerprints": (WHOLE, (images,)),
        "lower": (FLOATS, (images,)),
        "rounds": (WHOLE, (images,)),
        "draws": (FLAGS, (images, 1 + radii, draws)),
        "examples.image": (WHOLE, (examples,)),
        "examples.perturbations": (FLOATS, (examples, *shape)),
        "examples.predictions": (WHOLE, (examples,)),
        "examples.eight_bit": (FLAGS, (examples,)),
    }
    consistency.require_tensors(tensors, kinds, path)
    classes = len(header.record.class_names)
    ranges = {
        "labels": range(classes),
        "rounds": range(2**40),
        "clean_predictions": range(NO_CLASS, classes),
        "examples.image": range(images),
        "examples.predictions": range(NO_CLASS, classes),
    }
    consistency.require_ranges(tensors, ranges, path)
    question = header.record.question
    if not question.named() <= set(range(classes)) or len(question.image_targets or range(images)) != images:
        raise damaged(path, "its question does not fit its classes or its images")
    if draws == 1 or (draws and (tensors["examples.image"].bincount(minlength=images) != radii).any()):
        raise damaged(path, "a randomised model needs several draws, and one perturbation for each image and eps")
    return header


def _against_settings(result: AuditResult) -> list[str]:
    radii = [point.eps for point in reversed(result.curve)] if result.has_eps else None
    claims = {"eps": radii, "norm": result.norm, "effort": result.effort, "seed": result.seed}
    settings = result.provenance.settings
    return [
        f"The evidence gives {name} as {claim}, but the audit's settings give {settings.get(name)}."
        for name, claim in (claims | result.question.as_settings()).items()
        if claim != settings.get(name)
    ]


def _against_proofs(result: AuditResult) -> list[str]:
    evidence, found = result.evidence, []
    if count := int(crosses(evidence.lower, evidence.upper()).sum()):
        found.append(f"{count:,} images are stored as proved, but have an error within the proved radius.")
    radii = [0.0, *(threat.eps for threat in evidence.threats if result.provable and not evidence.randomised)]
    is_known = torch.isin(evidence.lower.double(), torch.tensor(radii, dtype=torch.float64))
    if count := int((~is_known & ~((evidence.lower > 0) & (result.provable and not result.has_eps))).sum()):
        found.append(f"{count:,} images are stored as proved at a radius where the audit proved nothing.")
    roles, examples = result.question.roles(evidence.labels, len(result.class_names)), evidence.examples
    if roles is not None and not evidence.randomised:
        harmless = ~is_error(examples.predictions, evidence.labels[examples.image], roles[examples.image])
        if count := int(harmless.sum()):
            found.append(f"{count:,} counterexamples give an answer that is no error in this audit.")
    return found


def _read_images(
    folder: Path, data: Data | None, identity: ImageIdentity, labels: Tensor, record: AuditRecord
) -> Tensor:
    found = _recorded_data(folder, record.provenance.locations.data) if data is None else data
    return find_images(found, identity, labels, record)


def _recorded_data(folder: Path, location: str | None) -> Data:
    if location is None:
        raise InputError(
            f"The audit in {folder} holds no images, and its data was passed in memory, so it has no name or path to "
            f"find it by. {NAME_THE_DATA}"
        )
    if location in NAMED:
        return location
    if not (path := resolve(location, folder)).exists():
        raise InputError(f"The audit in {folder} holds no images, and its data is not at {path}. {NAME_THE_DATA}")
    return path
