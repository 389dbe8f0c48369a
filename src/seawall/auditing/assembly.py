"""A whole audit: the model's own, its backbone's where it has one, and what a defence says of itself."""

import time
from dataclasses import replace
from typing import Any

import torch

from seawall.auditing import proving, sanity
from seawall.auditing.checkpoints import Checkpoints
from seawall.auditing.config import AuditConfig
from seawall.auditing.distance_result import result_type
from seawall.auditing.evidence import Evidence
from seawall.auditing.log import AuditLog
from seawall.auditing.models import Models
from seawall.auditing.protocols.default import Seawall
from seawall.auditing.provenance import Provenance
from seawall.auditing.record import Sample
from seawall.auditing.result import AuditResult
from seawall.auditing.runner import BLOCK_PIXELS, class_names, run_audit
from seawall.auditing.statistics import paired_difference
from seawall.data.images import ImageSet
from seawall.models.about import about
from seawall.models.adapter import ModelAdapter
from seawall.models.behaviour import probe_behaviour
from seawall.models.modes import DROPOUT_SWITCHED_OFF
from seawall.models.surfaces import DescribesItself, SitsOnBackbone
from seawall.runtime.outputs import OutputFolder
from seawall.runtime.progress import progress_bar

DESCRIBED_IMAGES = 500
BACKBONE_FIELDS = "clean_accuracy", "cut_short", "reliable", "passes", "seconds"


def assemble_result(
    models: Models,
    images: ImageSet,
    config: AuditConfig,
    provenance: Provenance,
    sample: Sample,
    *,
    deadline: float,
    folder: OutputFolder | None = None,
    progress: bool = False,
) -> AuditResult:
    """With a folder, the work is saved there as it goes, and is resumed from there."""
    adapter, probe_passes = models.adapter, models.adapter.counter.count

    def run(models: Models, config: AuditConfig, name: str, title: str, deadline: float) -> AuditResult:
        def attack(config: AuditConfig, name: str, title: str) -> tuple[Evidence, AuditLog]:
            with progress_bar(title, progress) as update:
                checkpoints = Checkpoints(folder, name) if folder else None
                return run_audit(models, images, config, deadline=deadline, update=update, checkpoints=checkpoints)

        evidence, log = attack(config, name, title)
        refusal = log.findings.get(proving.REFUSED)
        if refusal and log.has_proofs:
            # A late refusal voids the earlier proofs, and what they covered was never attacked.
            void = AuditLog(findings={proving.REFUSED: refusal}, passes=log.passes, seconds=log.seconds)
            evidence, log = attack(replace(config, proofs=False), f"unproved_{name}", f"{title} without proofs")
            log.merge(void)
        provable = config.proofs and not refusal
        return result_type(config.bounded)(
            protocol=config.protocol.name,
            effort=config.effort,
            seed=config.seed,
            checks=log.checks,
            notes=[
                *log.findings.values(),
                *sanity.notes_on(evidence, len(config.question.classes or ()) or adapter.classes),
                *_notes_on_model(adapter, sample, len(images)),
            ],
            provable=provable,
            stages=[
                stage
                for stage in log.stages.values()
                if stage.passes or stage.withstood is not None or (provable and stage.name in proving.STAGES)
            ],
            passes=log.passes,
            seconds=log.seconds,
            seconds_per_image=log.clean_seconds / len(images),
            class_names=class_names(images, adapter.classes),
            details={},
            provenance=provenance,
            question=config.question,
            sample=sample,
            evidence=evidence,
            read_images=lambda: images.pixels,
        )

    alone = None
    if isinstance(adapter.model, SitsOnBackbone) and isinstance(config.protocol, Seawall):
        # The backbone goes first, so that a head gets no credit for a counterexample that only that search found.
        backbone = adapter.for_model(adapter.model.undefended(), "backbone")
        bare = Models(backbone, probe_behaviour(backbone, images.batch(slice(3))[0].to(adapter.device)))
        halfway = (time.monotonic() + deadline) / 2
        alone = run(bare, replace(config, prove=0), "backbone", "Auditing the backbone alone", halfway)
        config = replace(
            config, transferred=alone.attacked_images if config.bounded else lambda rows, _: alone.attacked_images(rows)
        )
    result, started = run(models, config, "model", "Auditing", deadline), time.monotonic()
    details, passes = config.ranks.decide(lambda: _describe(adapter, images, result))
    seconds = time.monotonic() - started
    if metrics := about(adapter.model).metrics:
        details["training"] = metrics
    if plan := about(adapter.model).plan:
        details["run"] = {"recipe": plan.name, "seed": plan.seed, "settings": plan.digest_but_seed()}
    if alone:
        details["backbone"] = _beside_backbone(result, alone)
        passes, seconds = passes + alone.passes, seconds + alone.seconds
    return replace(
        result, details=details, passes=probe_passes + result.passes + passes, seconds=result.seconds + seconds
    )


def _notes_on_model(adapter: ModelAdapter, sample: Sample, images: int) -> list[str]:
    known = about(adapter.model)
    notes = [f"From the model's training: {warning}" if known.plan else warning for warning in known.warnings]
    if adapter.guard.overrode_dropout:
        notes.append(DROPOUT_SWITCHED_OFF)
    if sample.overlaps_training(images):
        notes.append(f"{sample.trained_on} of the {images} images were used in training, so new images may fare worse.")
    return notes


def _describe(adapter: ModelAdapter, images: ImageSet, result: AuditResult) -> tuple[dict[str, Any], int]:
    """What a defence says of itself, and about how many passes that took."""
    if not isinstance(adapter.model, DescribesItself):
        return {}, 0
    count = min(len(images), DESCRIBED_IMAGES, max(2, BLOCK_PIXELS // adapter.pixels))
    rows = torch.linspace(0, len(images) - 1, count).long()
    clean, labels = images.batch(rows)
    clean, attacked = (
        adapter.call.prepare(pixels.to(adapter.device), adapter.memory_format)
        for pixels in (clean, result.attacked_images(rows))
    )
    return dict(adapter.model.describe_defence(clean, attacked, labels.to(adapter.call.device))), 2 * count


def _beside_backbone(result: AuditResult, alone: AuditResult) -> dict[str, Any]:
    point = alone.point_at(result.headline)
    gain, interval, real = paired_difference(*(one.evidence.standing(result.headline) for one in (result, alone)))
    section = {name: getattr(alone, name) for name in BACKBONE_FIELDS}
    section |= {"robust_accuracy": point.robust_accuracy, "interval": list(point.interval)}
    return section | {"gain": gain, "gain_interval": list(interval), "real": real}
