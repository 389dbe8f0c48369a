"""Proofs about one block of images at one radius. Each piece of work is a step of the journal, so a resume follows
whatever a clock decided."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from seawall.attacks import losses
from seawall.attacks.engine import Attack
from seawall.attacks.steps import Cosine
from seawall.auditing.context import AttackContext
from seawall.auditing.unmasking.diagnosis import own_guide
from seawall.proofs.cheap import Allowance
from seawall.proofs.prover import Prover, Seconds

BOUNDS, BRANCHING, FROM_BRANCHES = "proofs by bounds", "branch and bound", "attack from the lowest branches"
STAGES = BOUNDS, BRANCHING
# The kinds of finding.
REFUSED, OUT_OF_TIME = "no proof is possible", "proofs cut short"
POLISH = Attack(losses.margin, Cosine(0.25), steps=20)
CLOCK: Callable[[], float] = time.monotonic


def try_intervals(context: AttackContext) -> None:
    """Before any attack, from the surest image down. They go on past a few images only if they prove some."""
    _bound(context, context.ledger.undecided(context.threat), context.clean_gap, Allowance(crown=False))


def prove_by_bounds(context: AttackContext) -> None:
    """Intervals and CROWN, on the undecided images that have not had them at this radius."""
    waiting = context.ledger.undecided(context.threat) & ~context.state.bounded
    context.state.bounded.fill_(True)
    # Bounds are loose in proportion to what an attack can take from a lead, so the share that it left sets the order.
    leads, gaps = context.clean_gap, context.nearest.gap
    _bound(context, waiting, torch.where(gaps.isfinite(), gaps / leads, leads), Allowance())


def prove_by_search(context: AttackContext, seconds: float, images: Tensor | None = None) -> None:
    """Branch and bound on each undecided image in turn, and then an attack from the nearest misses that it found."""
    if images is None:
        images = context.ledger.undecided(context.threat).nonzero()[:, 0]
    if not (seconds and len(images) and _may_prove(context)):
        return
    # The classes that came nearest under attack go first.
    orders = context.scores_at(context.nearest.point[images]).argsort(dim=1, descending=True, stable=True)
    starts = []
    with context.stage(BRANCHING):
        for place, (image, order) in enumerate(zip(images.split(1), orders, strict=True)):
            context.progress.show_status(f"{BRANCHING}, image {place + 1} of {len(images)}")
            rivals = order[~context.ruled_out[image[0], order]].tolist()
            search = partial(_search, context, int(image), rivals, seconds)
            if (found := _step(context, f"{BRANCHING} on {int(image)}", search)) is None:
                break
            context.ledger.prove_pairs(image, found["proved"][None], context.threat.eps, int(found["rounds"]))
            if len(found["counterexample"]):
                context.ledger.submit(context.threat, image, found["counterexample"].to(context.origin))
            starts.append((image.expand(len(found["rivals"])), found["rivals"], found["starts"].to(context.origin)))
    if starts and context.is_unfinished():
        # The search saw a smooth activation only through its bounds, so the model itself may give way nearby.
        with context.stage(FROM_BRANCHES):
            images, targets, points = map(torch.cat, zip(*starts, strict=True))
            context.run(POLISH, own_guide(context), images, targets, points)
            context.submit_close_calls()


def check_model(context: AttackContext) -> None:
    """Refuse a model that has no graph, though nothing needed a proof, or that has changed under the attacks."""

    def work(prover: Prover) -> dict[str, Tensor]:
        if relied_on:
            prover.check_unchanged()
        return {}

    relied_on = context.ledger.has_proofs
    context.log.has_proofs |= relied_on
    if context.prover and REFUSED not in context.log.findings:
        _record(context, "the model's graph", work)


def _bound(context: AttackContext, waiting: Tensor, promise: Tensor, allowance: Allowance) -> None:
    order = promise.argsort(descending=True, stable=True)
    prove_cheaply(context, order[waiting[order]], allowance)


def prove_cheaply(context: AttackContext, images: Tensor, allowance: Allowance) -> None:
    def work(prover: Prover) -> dict[str, Tensor]:
        origin, labels, open_pairs = context.origin[images], context.labels[images], ~context.ruled_out[images]
        return {"proved": prover.bound(origin, labels, context.threat, open_pairs, allowance, context.tick)}

    if len(images) and _may_prove(context):
        with context.stage(BOUNDS):
            if found := _step(context, f"{BOUNDS} on {len(images)}", work):
                context.ledger.prove_pairs(images, found["proved"], context.threat.eps)


def _search(context: AttackContext, image: int, rivals: list[int], seconds: float, prover: Prover) -> dict[str, Tensor]:
    origin, limit = context.origin[image], Seconds(seconds, CLOCK)
    found = prover.search(origin, int(context.labels[image]), context.threat, limit, rivals, context.out_of_time)
    return {
        "proved": found.proved,
        "rounds": torch.tensor(found.rounds.count),
        "counterexample": found.starts[:0].clone() if found.counterexample is None else found.counterexample[None],
        "starts": found.starts,
        "rivals": found.start_rivals,
    }


def _may_prove(context: AttackContext) -> bool:
    return context.prover is not None and REFUSED not in context.log.findings


def _step(context: AttackContext, name: str, work: Callable[[Prover], dict[str, Tensor]]) -> dict[str, Tensor] | None:
    """As `_record`, within the audit's time budget."""
    found = None if context.out_of_time() else _record(context, name, work)
    if context.out_of_time():
        context.log.add_finding(OUT_OF_TIME, "The time budget cut the proofs short. A full audit may prove more.")
    return found


def _record(context: AttackContext, name: str, work: Callable[[Prover], dict[str, Tensor]]) -> dict[str, Tensor] | None:
    """The work's result, or None and a finding if the model is refused."""
    prover = context.prover
    assert prover is not None

    def step(_: object) -> dict[str, Tensor]:
        found = prover.run(work)
        return {"refusal": torch.tensor(list(map(ord, prover.refusal)))} if found is None else found

    found = context.journal.run(name, step, interrupted=context.out_of_time)
    if "refusal" not in found:
        return {key: value.to(context.origin.device) for key, value in found.items()}
    prover.refusal = "".join(map(chr, found["refusal"].tolist()))
    context.log.add_finding(REFUSED, f"No proof about this model is possible, because {prover.refusal}.")
    return None
