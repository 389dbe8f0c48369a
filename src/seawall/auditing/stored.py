"""An audit's result on disk."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import cattrs
import torch

from seawall.auditing.checks import FINISHED, Check, verdict
from seawall.auditing.evidence import Evidence, Examples
from seawall.auditing.result import AuditRecord, AuditResult
from seawall.runtime import storage
from seawall.runtime.errors import InputError
from seawall.runtime.outputs import OutputFolder
from seawall.runtime.records import Format
from seawall.threats.catalogue import make_threat

SUMMARY, TENSORS = "result.json", "examples.safetensors"


@dataclass(frozen=True)
class _Note:
    norm: str
    radii: list[float]
    record: AuditRecord


NOTE = Format("seawall-audit-evidence", _Note)


def write_result(result: AuditResult, folder: OutputFolder) -> None:
    record = AuditRecord(**{part.name: getattr(result, part.name) for part in fields(AuditRecord)})
    note = _Note(result.norm, [threat.eps for threat in result.evidence.threats], record)
    with folder.writing(TENSORS) as path:
        storage.write_tensors(path, result.evidence.tensors() | {"original": result.original}, NOTE.encode(note))
    folder.write(SUMMARY, json.dumps({"format": "seawall-audit", "version": 2, **result.summary()}, indent=1) + "\n")


def load_audit(folder: storage.PathLike) -> AuditResult:
    """A result as `audit` or the command line stored it."""
    path = Path(folder).expanduser()
    if not (path / SUMMARY).is_file():
        raise InputError(f"{folder} is not a seawall-audit folder: it has no {SUMMARY}.")
    tensors, text = storage.read_tensors(path / TENSORS)
    original = tensors.pop("original")
    if not text:
        return _from_version_1(json.loads((path / SUMMARY).read_bytes()), tensors, original)
    note = NOTE.decode(text, path / TENSORS)
    evidence = Evidence.from_tensors([make_threat(note.norm, eps) for eps in note.radii], tensors)
    return AuditResult(**vars(note.record), evidence=evidence, read_images=lambda: original)


def _from_version_1(summary: dict[str, Any], tensors: dict[str, torch.Tensor], original: torch.Tensor) -> AuditResult:
    from seawall.data.images import as_floats

    threats = [make_threat(summary["norm"], point["eps"]) for point in summary["curve"]]
    images = ((tensors["clean_predictions"] == tensors["labels"]) & ~tensors["robust"]).nonzero()[:, 0]
    changes = tensors["adversarial"][images] - as_floats(original[images])
    evidence = Evidence(
        threats=threats,
        labels=tensors["labels"],
        clean_predictions=tensors["clean_predictions"],
        lower=torch.zeros(len(original), dtype=torch.float64),
        examples=Examples(images, changes, tensors["adversarial_predictions"][images], tensors["eight_bit"][images]),
        draws=torch.zeros(len(original), 1 + len(threats), 0, dtype=torch.bool),
    )
    checks = [verdict(FINISHED, not summary["cut_short"], ""), verdict("0.1.0", summary["reliable"], "")]
    added = {"checks": cattrs.unstructure(checks, list[Check]), "notes": summary["findings"]}
    added["provenance"] = summary["provenance"] | {"code": ""}
    record = cattrs.structure(summary | added, AuditRecord)
    return AuditResult(**vars(record), evidence=evidence, read_images=lambda: original)
