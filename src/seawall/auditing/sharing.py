"""What is taken out of a result before it is stored, so that its folder can be shared."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from seawall.auditing.evidence import Examples, perturbed
from seawall.auditing.locations import without_folders
from seawall.auditing.result import AuditResult
from seawall.data.images import as_floats
from seawall.runtime.rows import where_rows
from seawall.runtime.spool import joined, rows_per_chunk
from seawall.threats.threat import LEVELS, Threat

# The most by which float32 rounds a difference of two pixels.
ROUNDING = 2**-22


def shareable(result: AuditResult) -> AuditResult:
    """The same figures and counterexamples, without absolute paths and with fewer traces of the images."""

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cleaned(part) for key, part in value.items()}
        if isinstance(value, list | tuple):
            return list(map(cleaned, value))
        return without_folders(value) if isinstance(value, str) and value not in result.class_names else value

    evidence, examples = result.evidence, result.evidence.examples
    chunks = torch.arange(len(examples.image)).split(rows_per_chunk(examples.perturbations[:1].nbytes))
    perturbations = joined(
        _without_traces(evidence.threats, as_floats(result.original[examples.image[rows]]), examples.select(rows))
        for rows in chunks
    )
    return replace(
        result,
        checks=[replace(check, evidence=without_folders(check.evidence)) for check in result.checks],
        notes=cleaned(result.notes),
        details=cleaned(result.details),
        evidence=replace(evidence, examples=replace(examples, perturbations=perturbations)),
    )


def _without_traces(threats: list[Threat], origin: Tensor, examples: Examples) -> Tensor:
    """Perturbations that give the very same points.

    A difference of two images tells of them in two ways. Its last bits show how bright each pixel is, and a change that
    was clipped at 0 or 1 is the pixel's own value.
    """
    change = examples.perturbations
    shown = perturbed(origin, change, examples.eight_bit)

    def size(change: Tensor) -> Tensor:
        return threats[0].size(change.double())

    rounded = change
    for plain in (change * LEVELS).round() / LEVELS, *(change.sign() * threat.eps for threat in threats):
        is_same = ((plain - change).abs() <= ROUNDING) & (perturbed(origin, plain, examples.eight_bit) == shown)
        rounded = torch.where(is_same, plain, rounded)
    counts_alike = torch.stack([threat.reaches(size(rounded)) == threat.reaches(size(change)) for threat in threats])
    change = where_rows(counts_alike.all(0), rounded, change)

    # Clipping undoes a longer change. It is taken where it costs nothing, as in Linf.
    longest = change.abs().amax((1, 2, 3), keepdim=True)
    unclipped = torch.where(shown == 0, -longest, torch.where(shown == 1, longest, change))
    # Adding 0 turns -0.0, which would keep the sign of a rounding error, into 0.0.
    return where_rows(size(unclipped) == size(change), unclipped, change) + 0.0
