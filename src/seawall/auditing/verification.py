"""Checking an audit against its model: the stored points again, the checks that can be repeated, and a fresh attack."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from seawall.auditing import checks, sanity
from seawall.auditing.config import AuditConfig
from seawall.auditing.models import Models
from seawall.auditing.protocols.default import Seawall
from seawall.auditing.provenance import weights_digest
from seawall.auditing.replay import count_outside, redraw, replay
from seawall.auditing.reproving import prove_again
from seawall.auditing.result import AuditResult
from seawall.auditing.runner import run_audit
from seawall.auditing.stored_v1 import Version1Result
from seawall.data.images import ImageSet
from seawall.runtime.progress import Update

# The fresh attack fails a figure that it lowers by more than both of these.
ALLOWED_SHARE, ALLOWED_IMAGES = 0.02, 2
FRESH_EFFORT = "quick"
# Two sets of a randomised model's draws may differ by this many standard errors, and this share for a rare draw.
STANDARD_ERRORS, RARE_DRAWS = 5, 0.01


@dataclass(frozen=True)
class Verification:
    """What `verify` found. The audit is confirmed where `problems` is empty.

    Attributes:
        clean_accuracy: The model's accuracy on the audited images. It is NaN if the data does not have them.
        robust_accuracy: Its accuracy under the stored counterexamples, at the largest eps. It is NaN likewise, and
            in an audit with no eps.
        counterexamples: How many images have a stored counterexample that the model confirms.
        problems: Each way in which the audit disagrees with its own evidence, the data or the model.
        curve: The accuracy under the stored counterexamples at each eps, from the smallest up.
        after_fresh_attack: The same after a short fresh attack. It is empty where an earlier problem made that moot.
        notes: What a reader should know, though it is no problem: that the audit was cut short, for example.
        not_checked: What this check has taken on trust.
        proofs: How many images were proved again.
    """

    clean_accuracy: float
    robust_accuracy: float
    counterexamples: int
    problems: list[str]
    curve: list[float] = field(default_factory=list)
    after_fresh_attack: list[float] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    proofs: int = 0


def _adding(found: Verification, problems: list[str], notes: list[str]) -> Verification:
    return replace(found, problems=[*found.problems, *problems], notes=[*found.notes, *notes])


def mismatch(result: AuditResult, reason: str) -> Verification:
    """The verdict where the data or the model is so plainly another that nothing can be measured."""
    return Verification(
        clean_accuracy=math.nan,
        robust_accuracy=math.nan,
        counterexamples=0,
        problems=[*result.contradictions, reason],
        notes=_labels(result),
        not_checked=["Any figure, since that needs the audited model and its images."],
    )


def check_audit(models: Models, result: AuditResult, proof_seconds: float, update: Update) -> Verification:
    by_draws = result.evidence.randomised or (isinstance(result, Version1Result) and models.behaviour.randomised)
    found, allowance = _by_draws(models, result) if by_draws else (_by_answers(models, result), 0.0)
    problems = list(result.contradictions)
    if weights_digest(models.adapter) != result.provenance.weights:
        problems.append("The model's weights are not those that were audited.")
    if outside := count_outside(models.adapter, result):
        problems.append(f"{outside:,} counterexamples are outside the threat.")
    found = replace(found, problems=[*problems, *found.problems], notes=[*_labels(result), *found.notes])
    found = _adding(found, *_repeat_checks(models, result))
    proved = torch.zeros(result.images, dtype=torch.bool)
    if not found.problems:
        proved, problems = prove_again(models, result, proof_seconds, update)
        found = replace(found, proofs=int(proved.sum()), problems=problems)
    if not found.problems:
        fresh = _fresh_attack(
            models, result, found.curve, proved & (result.evidence.lower >= result.threats[-1].eps), update
        )
        found = _adding(replace(found, after_fresh_attack=fresh), *_lowered(result, fresh, allowance))
    return replace(found, not_checked=_not_checked(result, found))


def _by_answers(models: Models, result: AuditResult) -> Verification:
    again, stored = replay(models.adapter, result), result.evidence
    now, problems, notes = replace(result, evidence=again.evidence), [], []
    if count := int((now.clean_predictions != stored.clean_predictions).sum()):
        problems.append(f"The model gives {count:,} clean images another class than the audit recorded.")
    if count := int((now.evidence.examples.predictions != stored.examples.predictions).sum()):
        problems.append(f"{count:,} counterexamples are classified correctly, or not as the audit recorded.")
    if problems and (models.behaviour.randomised or models.behaviour.batch_dependent):
        problems.append("The model is randomised, or depends on its batch, so no check can repeat its verdicts.")
    if again.close_calls:
        notes.append(f"{again.close_calls:,} answers are within rounding of a tie, and count as the audit had them.")
    curve = [int(again.evidence.standing(threat).sum()) / result.images for threat in result.threats]
    return Verification(
        now.clean_accuracy,
        curve[-1] if result.has_eps else math.nan,
        int(now.broken.sum()),
        problems,
        curve=curve,
        notes=notes,
    )


def _by_draws(models: Models, result: AuditResult) -> tuple[Verification, float]:
    """Also returns how far the luck of the draws alone may move a figure."""
    drawn = redraw(models, result)
    in_each_draw = drawn.double().mean(0)
    luck = (in_each_draw.var(1) * (1 / drawn.shape[2] + 1 / max(1, result.draws))).sqrt()
    allowed = STANDARD_ERRORS * luck + RARE_DRAWS
    expected, notes = in_each_draw.mean(1), [f"The model is randomised, and was checked by {drawn.shape[2]} new draws."]
    if result.evidence.randomised:
        excess = (result.evidence.draws.double().mean((0, 2)) - expected).abs()
    else:
        excess = torch.tensor([result.clean_accuracy, *(point.robust_accuracy for point in result.curve)]) - expected
        excess[0] = excess[0].abs()
        notes.append(
            "Seawall 0.1.0 counted one unlucky draw as a break, so its figure may lie below the expected accuracy "
            "that is given here. Audit the model again."
        )
    names = ["clean_accuracy", *(f"robust_accuracy at eps {point.eps:g}" for point in result.curve)]
    problems = [
        f"New draws give {name} as {share:.1%}, which is further from the audit's figure than luck explains."
        for name, share, too_far in zip(names, expected.tolist(), excess > allowed, strict=True)
        if too_far
    ]
    clean, *curve = expected.cummin(0).values.tolist()
    mostly_right = drawn.double().mean(2) > 0.5
    broken = int((mostly_right[:, 0] & ~mostly_right[:, -1]).sum())
    found = Verification(clean, curve[-1], broken, problems, curve=curve, notes=notes)
    return found, STANDARD_ERRORS * float(luck.max())


def _repeat_checks(models: Models, result: AuditResult) -> tuple[list[str], list[str]]:
    """The problems and the notes from the checks that need no search."""
    repeated = [
        sanity.repeatable(models.behaviour),
        sanity.not_collapsed(result.clean_predictions, result.labels, result.class_names),
    ]
    doubted = {check.name for check in result.checks if check.casts_doubt}
    missed = [check for check in repeated if check.casts_doubt and check.name not in doubted]
    if isinstance(result, Version1Result):
        return [], [f"A check that is stricter than in seawall 0.1.0 fails. {check.evidence}" for check in missed]
    return [f'The audit\'s checks do not show that "{check.name}" fails. {check.evidence}' for check in missed], []


def _fresh_attack(
    models: Models, result: AuditResult, curve: list[float], settled: Tensor, update: Update
) -> list[float]:
    """The accuracy at each eps, once the stored counterexamples and those of a short new audit are put together."""
    stored = result.evidence
    config = AuditConfig(
        threats=stored.threats,
        bounded=result.has_eps,
        question=result.question,
        protocol=Seawall(),
        effort=FRESH_EFFORT,
        seed=result.seed + 1,
        proofs=False,
    )
    images = ImageSet(result.original, result.labels, tuple(result.class_names))
    if models.behaviour.randomised:
        fresh, _ = run_audit(models, images, config, deadline=math.inf, update=update)
        found = replace(result, evidence=fresh).curve
        return [min(share, point.robust_accuracy) for share, point in zip(curve, found, strict=True)]
    rows = _worth_attacking(result) & ~settled
    if not rows.any():
        return curve
    config = replace(config, question=result.question.of_images(rows.nonzero()[:, 0]))
    fresh, _ = run_audit(models, images.subset(rows), config, deadline=math.inf, update=update)
    broken = [stored.standing(threat)[rows] & fresh.correct & ~fresh.standing(threat) for threat in result.threats]
    return [share - int(flags.sum()) / result.images for share, flags in zip(curve, broken, strict=True)]


def _worth_attacking(result: AuditResult) -> Tensor:
    """The images that stand at the smallest eps above 0."""
    smallest = next((threat for threat in result.threats if threat.eps > 0), None)
    return result.evidence.standing(smallest) if smallest else torch.zeros(result.images, dtype=torch.bool)


def _lowered(result: AuditResult, fresh: list[float], allowance: float) -> tuple[list[str], list[str]]:
    """The problems and the notes from the fresh attack. An audit that admits to an unfinished search gets notes."""
    most = max(ALLOWED_SHARE * result.images, ALLOWED_IMAGES) + allowance * result.images
    lowered = [
        f"A short fresh attack lowers robust_accuracy at eps {point.eps:g} from {point.robust_accuracy:.1%} to "
        f"{share:.1%}."
        for point, share in zip(result.curve, fresh, strict=True)
        if round((point.robust_accuracy - share) * result.images, 6) > most
    ]
    admits = any(check.casts_doubt for check in result.checks if check.name in (checks.FINISHED, checks.FULL_PROTOCOL))
    return ([], lowered) if admits else (lowered, [])


def _labels(result: AuditResult) -> list[str]:
    if result.cut_short:
        return ["The audit was cut short by its time budget, so its figure is not reliable."]
    if not result.reliable:
        doubts = "; ".join(check.name for check in result.checks if check.casts_doubt)
        return [f"The audit's figure is not reliable. These checks did not pass: {doubts}."]
    return []


def _not_checked(result: AuditResult, found: Verification) -> list[str]:
    search = "That a stronger attack finds no more: the fresh attack is a short one."
    if not found.after_fresh_attack:
        search = "That no other counterexamples exist: no fresh attack was run."
    trusted = [
        search,
        "That the audited images are a fair sample, and that the model was not trained on them.",
        "The audit's account of its own search: its effort, stages, passes, times and checks on gradients.",
        "What a defence says of itself, the figure of a backbone, and report.html.",
    ]
    if left := int((result.evidence.lower > 0).sum()) - found.proofs:
        reason = "" if found.problems else ", whose search ran out of time. Give verify more with prove, or --prove"
        trusted.append(f"The proofs of {left:,} images{reason}.")
    return trusted
