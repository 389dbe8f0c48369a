"""Proving an audit's proved images again. A stored proof is a claim and a count of work, and nothing more."""

import math
from functools import partial

import torch
from torch import Tensor

from seawall.auditing.model_prover import ModelProver
from seawall.auditing.models import Models
from seawall.auditing.question import no_errors
from seawall.auditing.result import AuditResult
from seawall.data.images import as_floats
from seawall.proofs.cheap import Allowance
from seawall.proofs.prover import Prover, Rounds, Seconds
from seawall.runtime.progress import Update
from seawall.threats.threat import Threat

EVERY_BOUND = Allowance(per_image=math.inf)
IMAGES_AT_ONCE = 200
# Another machine rounds otherwise, and so splits other ReLUs. It gets a multiple of the audit's rounds, and more.
ROUNDS_FACTOR, SPARE_ROUNDS = 3, 30


def prove_again(models: Models, result: AuditResult, seconds: float, update: Update) -> tuple[Tensor, list[str]]:
    """Which images are proved again, and the problems. The work stops at the first proof that does not hold.

    `seconds` is for each image that needed a search. One that runs out of them is neither proved nor a problem.
    """
    # The audit may have run on a CPU, which needs no margin for TF32.
    prover, lower = ModelProver(models.adapter, models.behaviour, allow_tf32=False), result.evidence.lower
    proved, problems = torch.zeros(result.images, dtype=torch.bool), []
    batches = [
        (type(result.threat)(radius), rows)
        for radius in lower[lower > 0].unique().tolist()
        for rows in (lower == radius).nonzero()[:, 0].split(IMAGES_AT_ONCE)
    ]
    for number, (threat, rows) in enumerate(batches):
        update(number / len(batches), "proving again")
        if (found := prover.run(partial(_prove, result, threat, rows, seconds))) is None:
            problems.append(
                f"The audit claims proofs, but none about this model is possible, because {prover.refusal}."
            )
            break
        proved[rows], stopped = found
        if len(failed := rows[~proved[rows] & ~stopped]):
            problems.append(f"Image {int(failed[0])} is stored as proved at eps {threat.eps:g}, but its proof fails.")
            break
    return proved, problems


def _prove(result: AuditResult, threat: Threat, rows: Tensor, seconds: float, prover: Prover) -> tuple[Tensor, Tensor]:
    """Which of these images are proved, and which ran out of time."""
    images, labels, rounds = as_floats(result.original[rows]), result.labels[rows], result.evidence.rounds[rows]
    roles = result.question.of_images(rows).roles(labels, prover.classes)
    errors = ~no_errors(labels, roles, prover.classes)
    pairs = prover.bound(images, labels, threat, errors, allowance=EVERY_BOUND) | ~errors
    proved = pairs.all(1)
    stopped = torch.zeros_like(proved)
    for place in (~proved).nonzero()[:, 0].tolist():
        if not rounds[place]:
            break
        work, rivals = Rounds(ROUNDS_FACTOR * int(rounds[place]) + SPARE_ROUNDS), (~pairs[place]).nonzero()[:, 0]
        found = prover.search(images[place], int(labels[place]), threat, Seconds(seconds), rivals.tolist(), most=work)
        proved[place] = found.proved[rivals].all()
        stopped[place] = not (proved[place] or found.ended or found.rounds == work)
        if not (proved[place] or stopped[place]):
            break
    return proved, stopped
