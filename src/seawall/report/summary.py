"""An audit in plain sentences, for a reader who has never heard of a norm."""

import math
from dataclasses import dataclass

from seawall.auditing import sanity
from seawall.auditing.result import AuditResult
from seawall.auditing.statistics import median_interval
from seawall.report import wording
from seawall.report.wording import counted, percent
from seawall.threats.linf import Linf
from seawall.threats.threat import LEVELS, Threat

# Of the clean accuracy. A model that keeps less under attack is called fragile.
FRAGILE_SHARE = 0.5
MOST_NAMES = 5
OWN_PREDICTIONS = "The images have no labels, so this measures the model's own predictions, right or wrong."


@dataclass(frozen=True)
class Summary:
    tested: str
    result: str
    sureness: str
    advice: str
    warnings: list[str]  # what makes the figure mean less than it seems to, though its checks may pass


def summarise(result: AuditResult) -> Summary:
    return Summary(_tested(result), _result(result), _sureness(result), _advice(result), warnings(result))


def as_text(result: AuditResult) -> str:
    """A few lines, for a prompt."""
    clean = f"clean accuracy {percent(result.clean_accuracy)}" if result.sample.labelled else "its own predictions"
    if result.has_eps:
        figure = f"robust accuracy {percent(result.robust_accuracy)} ({wording.span(result.interval)})"
    else:
        figure = f"median distance {median(result)}"
    proved = f", {wording.proved(result)} proved" if result.provable and result.has_eps else ""
    return (
        f"Audit of {result.provenance.model} on {counted(result.images, 'image')}, {wording.threat(result)}\n"
        f"  {clean}, {figure}{proved}\n"
        f"  the figure is {wording.standing(result)}; {counted(len(result.findings), 'finding')}"
    )


def median(result: AuditResult) -> str:
    middle, (low, high) = median_interval(result.distance)
    return "{} ({} to {})".format(*map(wording.distance, (middle, low, high)))


def model_name(result: AuditResult) -> str:
    """A model in memory has only its type."""
    known = result.provenance
    if known.opened_with or "run" in result.details or "training" in result.details:
        return known.model
    return f"a model in memory ({known.model}, {counted(known.parameters, 'parameter')})"


def budget(threat: Threat) -> str:
    size = wording.radius(threat.eps)
    if isinstance(threat, Linf):
        size = f"{threat.eps * LEVELS:.3g} of the {LEVELS} brightness levels"
    return f"{threat.meaning.format(size)} ({wording.within(threat)})"


def question(result: AuditResult) -> str:
    """Empty where every wrong answer counts."""
    asked, words = result.question, []

    def listed(classes: list[int], joint: str) -> str:
        names = [f'"{result.class_names[one]}"' for one in classes]
        return f" {joint} ".join(names) if len(names) <= MOST_NAMES else f"one of {len(names):,} classes"

    if asked.classes is not None:
        words.append(f"The model could answer only {listed(asked.classes, 'or')}.")
    if asked.image_targets is not None:
        words.append("Only one wrong answer, given for each image, counted as a break.")
    elif asked.targets is not None:
        pairs = {label: [one for one in some if one != label] for label, some in asked.targets.items()}
        kinds = [f"{listed([label], '')} taken for {listed(some, 'or')}" for label, some in pairs.items() if some]
        aimed = listed(sorted({one for some in pairs.values() for one in some}), "or")
        words.append(f"Only these errors counted as breaks: {'; '.join(kinds) if len(kinds) <= MOST_NAMES else aimed}.")
    if result.left_out:
        words.append(f"{counted(result.left_out, 'image')} had no such error to make, and did not count.")
    if asked.reject is not None and result.rejected is not None:
        words.append(
            f"The answer {listed([asked.reject], '')} was no error under attack. The model gives it for "
            f"{percent(result.rejected)} of the unchanged images, and those count as wrong."
        )
    return " ".join(words)


def warnings(result: AuditResult) -> list[str]:
    found = []
    if result.sample.overlaps_training(result.images):
        found.append(f"The model was trained on {result.sample.trained_on:,} of these images.")
    if _near_chance(result):
        found.append("The model is near chance even with no attack.")
    if not result.sample.labelled:
        found.append(OWN_PREDICTIONS)
    if not result.reliable:
        found.append(f"The figure is {wording.standing(result)}, and may be too high.")
    return found


def _near_chance(result: AuditResult) -> bool:
    return sanity.is_near_chance(result.evidence, len(result.question.classes or result.class_names))


def _tested(result: AuditResult) -> str:
    sample, weights = result.sample, result.provenance.opened_with.get("weights")
    images = counted(result.images, "image")
    if sample.available - sample.left_out > result.images:
        images = f"{result.images:,} of the {sample.available:,} images"
    source = f"from {sample.source}" if sample.source else "that came in memory" if sample.available else ""
    if sample.split:
        source = f"from the {sample.split} split of {sample.source}"
    model = model_name(result) + (f", with the weights {weights}," if weights else "")
    if result.has_eps:
        attack = f"An attacker who knows the model could make {budget(result.threat)}."
    else:
        meaning = result.threat.meaning.format("d")
        attack = (
            "For each, an attacker who knows the model sought the smallest change that fools it. Its size is the "
            f"image's distance: a distance d in {result.threat.title} means {meaning}, where pixels run from 0 to 1."
        )
    return f"We tested {model} on {f'{images} {source}'.strip()}. {attack} {question(result)}".strip()


def _result(result: AuditResult) -> str:
    point = result.point_at(result.headline)
    if result.sample.labelled:
        clean = f"With no attack, the model gets {percent(result.clean_accuracy)} right: its clean accuracy. "
        robust = f"it gets {percent(point.robust_accuracy)} right"
    else:
        clean, robust = "", f"the model keeps its own prediction for {percent(point.robust_accuracy)} of the images"
    if result.has_eps:
        on_average = ", on average over its random draws" if result.draws else ""
        return f"{clean}Under attack, {robust}{on_average}: its robust accuracy."
    assert result.median_distance is not None
    half = f"Half of all the images are wrong within a distance of {wording.distance(result.median_distance)}."
    if not 0 < result.median_distance < math.inf:
        half = "No error was found for most images." if result.median_distance else "Most images are wrong as they are."
    return f"{clean}{half} Under {budget(result.headline)}, {robust}."


def _sureness(result: AuditResult) -> str:
    point = result.point_at(result.headline)
    words = (
        f"On other images of the same kind, that figure would lie between {percent(point.interval[0])} and "
        f"{percent(point.interval[1])}, with 95% confidence."
    )
    if result.cut_short:
        return f"The audit was cut short by its time limit, so the true figure may be far lower. {words}"
    if not result.reliable:
        return f"The audit's own checks did not all pass, so the true figure may be far lower. {words}"
    if result.provable and not point.open:
        return f"{words} No attack can do better on these images: each is proved safe, or is shown to be wrong."
    proof = f", but {wording.proved(result)} are proved safe" if point.proved else ""
    return (
        f"{words} The audit passed its own checks, which vouches for the measurement and not for the model. "
        f"A stronger attack might fool it on a few more{proof}."
    )


def _advice(result: AuditResult) -> str:
    if result.cut_short:
        return "Run the audit again with more time, before you rely on this figure."
    if not result.reliable:
        return "Read the findings below, and mend their cause, before you rely on this figure."
    if _near_chance(result):
        return "Check the preprocessing and the order of the classes. Robustness means little until the model works."
    if result.sample.overlaps_training(result.images):
        return "Audit on images that the model has not seen."
    if not result.has_eps:
        return (
            "Look at the changes below, and choose the largest that an attacker could pass off in your use. Audit "
            "again with that eps, which searches hardest there. If the figure is too low, train with the recipe trades."
        )
    if result.robust_accuracy < FRAGILE_SHARE * result.clean_accuracy:
        return "If an attacker can make such a change in your use, train against it with the recipe trades."
    return (
        "Check that this budget matches what an attacker could do in your use, and look at the weakest classes below."
    )
