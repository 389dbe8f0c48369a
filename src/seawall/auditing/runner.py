"""Shares an audit's blocks of images among the ranks, and joins what they find."""

import time
from dataclasses import replace

import torch

from seawall.auditing import sanity
from seawall.auditing.block import Block, audit_block
from seawall.auditing.checkpoints import Checkpoints
from seawall.auditing.config import AuditConfig
from seawall.auditing.evidence import Evidence
from seawall.auditing.log import AuditLog
from seawall.auditing.model_prover import ModelProver
from seawall.auditing.models import Models
from seawall.data.images import ImageSet
from seawall.runtime.devices import within_memory
from seawall.runtime.progress import Update

# Images are audited in blocks, so that working memory does not grow with their number.
BLOCK_PIXELS, SMALLEST_BLOCK, LARGEST_BLOCK = 2**22, 32, 500
MOST_BLOCK_PIXELS = 2**23
GPU_BLOCK_SCALE = 10


def run_audit(
    models: Models,
    images: ImageSet,
    config: AuditConfig,
    *,
    deadline: float,
    update: Update,
    checkpoints: Checkpoints | None = None,
) -> tuple[Evidence, AuditLog]:
    """With checkpoints, work that an earlier call stored is not repeated. The log's seconds count that work too."""
    started, adapter, ranks = time.monotonic(), models.adapter, config.ranks
    # A resumed audit keeps its blocks, whatever its device and its number of ranks.
    count = ranks.decide(
        lambda: (checkpoints and checkpoints.block_count()) or _block_count(models, len(images), ranks.size)
    )
    blocks, mine = torch.arange(len(images)).tensor_split(count), ranks.mine(count)
    prover = ModelProver(adapter, models.behaviour) if config.proofs else None

    def work(number: int) -> tuple[Evidence, AuditLog]:
        store = checkpoints.of_block(number, count) if checkpoints else None
        if store and (stored := store.load_result(config.threats)):
            return stored
        place, now = mine.index(number), time.monotonic()
        origin, labels = (part.to(adapter.device) for part in images.batch(blocks[number]))
        block = Block(
            number=number,
            places=blocks[number],
            origin=origin,
            labels=labels,
            deadline=now + (deadline - now) / (len(mine) - place),
            update=lambda done, status: update((place + done) / len(mine), status),
            store=store,
            prover=prover,
            question=config.question.of_images(blocks[number]),
        )
        evidence, log = within_memory(lambda: audit_block(models, config, block), adapter.halve_batch)
        if store:
            store.save_result(evidence, log)
        # This process's own clock covers what it did itself.
        return evidence, replace(log, seconds=max(0.0, log.seconds - (time.monotonic() - now)))

    log = AuditLog()

    def merged(outcome: tuple[Evidence, AuditLog]) -> Evidence:
        log.merge(outcome[1])
        return outcome[0]

    evidence = Evidence.joined(map(merged, ranks.in_order(count, work)))
    names = class_names(images, adapter.classes)
    log.add_checks(
        sanity.repeatable(models.behaviour), sanity.not_collapsed(evidence.clean_predictions, evidence.labels, names)
    )
    return evidence, replace(log, seconds=log.seconds + time.monotonic() - started)


def class_names(images: ImageSet, classes: int) -> list[str]:
    names = images.class_names[:classes]
    return [*names, *map(str, range(len(names), classes))]


def _block_count(models: Models, images: int, ranks: int) -> int:
    scale, pixels = 1 if models.adapter.device.type == "cpu" else GPU_BLOCK_SCALE, models.adapter.pixels
    smallest = min(SMALLEST_BLOCK, max(2, scale * MOST_BLOCK_PIXELS // pixels))
    size = max(smallest, scale * min(LARGEST_BLOCK, BLOCK_PIXELS // pixels))
    return max(-(-images // size), min(ranks, images // smallest))
