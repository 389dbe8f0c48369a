"""The audit of one block of images, at every radius."""

import time
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from seawall.auditing import checks, controls, distances, proved_radii, proving, randomised
from seawall.auditing.checks import Check, verdict
from seawall.auditing.config import AuditConfig
from seawall.auditing.context import AttackContext, SearchState
from seawall.auditing.evidence import Evidence, Examples
from seawall.auditing.journal import Journal, StepStore
from seawall.auditing.ledger import Ledger
from seawall.auditing.log import AuditLog
from seawall.auditing.model_prover import ModelProver
from seawall.auditing.models import Models
from seawall.auditing.progress import BlockProgress
from seawall.auditing.protocols.default import Guidance, Seawall, find_eight_bit_forms
from seawall.auditing.protocols.outside import run_users_attack
from seawall.auditing.question import Question
from seawall.auditing.randomised import RandomisedContext
from seawall.models.behaviour import differ
from seawall.runtime.progress import Update
from seawall.runtime.seeds import seeded, stream
from seawall.threats.threat import Threat

REPEATED_IMAGES = 2
CUT_SHORT = "The audit was cut short by its time budget. Its breaks are valid, but a full audit may find more."
ON_TIME = verdict(checks.FINISHED, True, "No time limit stopped an attack.")
# Of the audit at one eps that checks an audit with none.
CONTROL_EFFORTS = {"quick": "quick", "standard": "quick", "thorough": "standard"}


@dataclass(frozen=True)
class Block:
    number: int
    places: Tensor  # of its images in the audit
    origin: Tensor
    labels: Tensor
    deadline: float
    update: Update  # takes the share of this block that is done
    store: StepStore | None
    prover: ModelProver | None
    question: Question


def audit_block(models: Models, config: AuditConfig, block: Block) -> tuple[Evidence, AuditLog]:
    adapter, log, started = models.adapter, AuditLog(), time.monotonic()
    first_pass, journal = (
        adapter.counter.count,
        Journal((config.seed, block.number), adapter.counter, adapter.device, block.store),
    )
    with seeded(config.seed, block.number):
        before = adapter.deployed(block.origin[:REPEATED_IMAGES])
        judge = partial(_judge, models, journal)
        scored = time.monotonic()
        clean = judge(block.origin)
        log.clean_seconds = time.monotonic() - scored + journal.replayed_seconds
        logits = adapter.format.logits(clean)
        ledger = Ledger(
            block.origin,
            block.labels,
            clean,
            judge,
            adapter.format.logits,
            adapter.rounding_depth(logits),
            question=block.question,
            keeps_margin=not config.bounded,
        )
        worst: list[Tensor] = []
        wanted, guidance = torch.ones_like(block.labels, dtype=torch.bool), None
        for index, threat in enumerate(reversed(config.threats)):
            context = _context(
                models,
                config,
                block,
                index,
                ledger=ledger,
                threat=threat,
                wanted=wanted,
                clean=logits,
                log=log,
                journal=journal,
            )
            if config.transferred and not isinstance(context, RandomisedContext):
                _transfer(context, config.transferred(block.places, threat).to(block.origin))
            if not config.bounded:
                _audit_distances(context, config)
            elif guidance:
                _read_curve(context, config, guidance)
            else:
                found, guidance = _attack(context, config)
                log.add_checks(*found)
                guidance = _fill_curve(context, config, guidance, config.threats[: -index - 1], block.deadline)
            if isinstance(context, RandomisedContext):
                worst.insert(0, context.nearest.point)
            else:
                # An image that stands at one radius stands at every smaller one.
                wanted = ~ledger.standing(threat)
        proving.check_model(context)
        if models.behaviour.randomised:
            evidence = _drawn_evidence(models, config, block, journal, worst)
        else:
            evidence = _ledger_evidence(config, ledger)
            log.add_checks(*_unchanged(models, before, adapter.deployed(block.origin[:REPEATED_IMAGES])))
    log.passes, log.seconds = adapter.counter.count - first_pass, time.monotonic() - started + journal.replayed_seconds
    return evidence, log


def _judge(models: Models, journal: Journal, pixels: Tensor) -> Tensor:
    runs = pixels.split(models.adapter.rows_per_run)
    return torch.cat([journal.call("judge", models.adapter.deployed, run) for run in runs])


def _context(
    models: Models,
    config: AuditConfig,
    block: Block,
    index: int,
    *,
    ledger: Ledger,
    threat: Threat,
    wanted: Tensor,
    clean: Tensor,
    log: AuditLog,
    journal: Journal,
) -> AttackContext:
    """`index` counts the radii from the largest. Each gets an equal share of the time that is left."""
    radii, now = len(config.threats), time.monotonic()

    def update(done: float, status: str) -> None:
        block.update((index + done) / radii, status)

    return (RandomisedContext if models.behaviour.randomised else AttackContext)(
        adapter=models.adapter,
        surrogates=models.surrogates,
        behaviour=models.behaviour,
        prover=block.prover,
        ledger=ledger,
        threat=threat,
        wanted=wanted & (threat.eps > 0),
        largest_radius=index == 0,
        scores=models.adapter.scores,
        clean=clean,
        depth=ledger.depth,
        state=SearchState.start(block.origin),
        log=log,
        journal=journal,
        progress=BlockProgress(update, models.adapter.counter, len(block.labels)),
        seed=config.seed,
        generator=stream(config.seed, block.number, index, 2),
        deadline=now + (block.deadline - now) / max(1, sum(later.eps > 0 for later in config.threats[: radii - index])),
    )


def _transfer(context: AttackContext, points: Tensor) -> None:
    images = (context.is_open & (points != context.origin).flatten(1).any(1)).nonzero()[:, 0]
    with context.stage("transfer from the backbone"):
        ledger = context.ledger
        (ledger.submit_float if ledger.keeps_margin else ledger.submit)(context.threat, images, points[images])


def _attack(context: AttackContext, config: AuditConfig) -> tuple[list[Check], Guidance | None]:
    """Run the protocol, the user's attacks and the proofs. Returns the checks on the attacks, and our own guides."""
    found: list[Check] = []
    guidance = None
    if context.is_open.any() or (context.largest_radius and context.threat.eps > 0):
        if type(config.protocol) is Seawall:
            found, guidance = config.protocol.run(context, config.effort)
        else:
            found = config.protocol(context, config.effort) or []
    on_time = _finish(context, config)
    if not context.is_open.any():
        settled = [Check(name, "not applicable", "No image was left in doubt.") for name in checks.OF_SEARCH]
        return [ON_TIME, *settled, *(check for check in found if check.name == checks.FULL_PROTOCOL)], None
    found += [controls.attacked(context), controls.confirmed(context)]
    skipped = [checks.not_run(name) for name in checks.OF_SEARCH if all(check.name != name for check in found)]
    return [on_time, *found, *skipped], guidance


def _finish(context: AttackContext, config: AuditConfig) -> Check:
    """The user's attacks and the proofs at one radius. Returns whether the attacks ended in time."""
    for name, attack in config.attacks.items():
        run_users_attack(context, name, attack)
    with context.stage("final verdicts"):
        context.submit_close_calls()
    on_time = _on_time(context)
    proving.prove_by_bounds(context)
    proving.prove_by_search(context, config.prove / max(1, sum(threat.eps > 0 for threat in config.threats)))
    return on_time


def _on_time(context: AttackContext) -> Check:
    return verdict(checks.FINISHED, False, CUT_SHORT) if context.out_of_time() else ON_TIME


def _fill_curve(
    context: AttackContext, config: AuditConfig, guidance: Guidance | None, smaller: list[Threat], deadline: float
) -> Guidance | None:
    """Search all the smaller radii at once, and return the guides. A model that needs more gets an audit at each."""
    is_plain = guidance and not guidance.diagnosis.symptom and not isinstance(context, RandomisedContext)
    if not (guidance and is_plain and smaller) or any(check.casts_doubt for check in context.log.checks):
        return None
    guidance = replace(guidance, context=replace(guidance.context, deadline=deadline))
    distances.fill_curve(guidance, smaller, config.effort)
    context.log.add_checks(_on_time(guidance.context))
    return guidance


def _read_curve(context: AttackContext, config: AuditConfig, guidance: Guidance) -> None:
    find_eight_bit_forms(context, guidance.guides[0])
    proving.try_intervals(context)
    context.log.add_checks(_finish(context, config))


def _audit_distances(context: AttackContext, config: AuditConfig) -> None:
    def audit_at(control: AttackContext) -> list[Check]:
        return _attack(replace(control, prover=None), replace(config, effort=CONTROL_EFFORTS[config.effort]))[0]

    context.log.add_checks(*distances.find_distances(context, config.effort, audit_at), _on_time(context))
    proved_radii.prove_radii(context, config.prove)


def _unchanged(models: Models, before: Tensor, after: Tensor) -> list[Check]:
    """State that builds up slowly, or a rare random draw, gets past the first probes."""
    if not differ(models.adapter, before, after):
        return []
    words = "The model's scores for an image changed during the audit. It may keep state between calls."
    return [verdict(checks.REPEATABLE, False, words)]


def _ledger_evidence(config: AuditConfig, ledger: Ledger) -> Evidence:
    return Evidence(
        threats=config.threats,
        labels=ledger.labels.cpu(),
        clean_predictions=ledger.clean_predictions.cpu(),
        lower=ledger.lower.cpu(),
        rounds=ledger.rounds.cpu(),
        examples=Examples.joined(ledger.examples()),
        draws=torch.zeros(len(ledger.labels), 1 + len(config.threats), 0, dtype=torch.bool),
    )


def _drawn_evidence(
    models: Models, config: AuditConfig, block: Block, journal: Journal, worst: list[Tensor]
) -> Evidence:
    """The clean images and the worst points at each radius all meet the same fresh draws."""
    draw = partial(randomised.draw_afresh, models, block.question, journal, keys=(config.seed, block.number, 3))
    labels, drawn, examples = block.labels.cpu(), [draw(block.origin).cpu()], []
    roles = block.question.roles(labels, models.adapter.classes)
    for threat, points in zip(config.threats, worst, strict=True):
        perturbations, shown = randomised.worst_points(block.origin, threat, points)
        drawn.append(randomised.as_asked(draw(shown).cpu(), drawn[0], labels, roles) if threat.eps else drawn[0])
        examples.append(randomised.as_examples(perturbations, drawn[-1], labels))
    return Evidence(
        threats=config.threats,
        labels=labels,
        clean_predictions=randomised.commonest(drawn[0], labels),
        lower=torch.zeros(len(labels), dtype=torch.float64),
        rounds=torch.zeros_like(labels),
        examples=Examples.joined(examples),
        draws=torch.stack(drawn, dim=1) == labels[:, None, None],
    )
