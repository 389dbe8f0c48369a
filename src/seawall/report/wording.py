"""Figures as text, the same on every page and in the terminal."""

import math

from seawall.auditing.result import AuditResult
from seawall.auditing.stored_v1 import Version1Result
from seawall.runtime.text import counted as counted
from seawall.threats.threat import Threat


def percent(share: float) -> str:
    return f"{share:.1%}"


def span(interval: tuple[float, float]) -> str:
    return f"{100 * interval[0]:.1f} to {100 * interval[1]:.1f}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def radius(eps: float) -> str:
    """In 8-bit levels where that is how it was typed, as 8/255 or 0.5/255."""
    levels = round(eps * 255, 2)
    in_levels = 0 < levels < 50 and abs(eps * 255 - levels) < 1e-6 and abs(eps - round(eps, 4)) > 1e-8
    return f"{levels:g}/255" if in_levels else f"{eps:g}"


def threat(result: AuditResult) -> str:
    return within(result.threat) if result.has_eps else f"{result.threat.title} with no eps"


def within(threat: Threat) -> str:
    return f"{threat.title} {radius(threat.eps)}"


def distance(value: float) -> str:
    return f"{value:.3g}" if value < 1000 else f"{value:,.0f}" if math.isfinite(value) else "infinity"


def standing(result: AuditResult) -> str:
    return "cut short" if result.cut_short else "reliable" if result.reliable else "not reliable"


def proved(result: AuditResult) -> str:
    share = result.point_at(result.headline).certified_accuracy
    return "no proofs" if share is None else percent(share)


def both_bounds(result: AuditResult) -> str:
    """Empty where there is no lower bound."""
    if result.certified_accuracy is None:
        return ""
    if not (left := result.curve[-1].open):
        return f"Robust accuracy is exactly {proved(result)}: every image is proved, broken or misclassified."
    return (
        f"Robust accuracy lies between {proved(result)} proved and {percent(result.robust_accuracy)} not broken. "
        f"{left:,} {'image is' if left == 1 else 'images are'} open: neither proved nor broken."
    )


def stages_caption(result: AuditResult) -> str:
    words = "A pass takes one image forward or backward."
    if result.provable:
        words += " Proofs show in the time alone."
    if result.draws:
        return f"{words} The model is randomised, so no single attack breaks an image: each can lower the figure."
    if not result.has_eps:
        return f"{words} A break here is an image's first counterexample, which later attacks bring nearer."
    if len(result.curve) == 1:
        return words
    if isinstance(result, Version1Result):
        return f"{words} Breaks and costs are summed over all the radii."
    return f"{words} Breaks are counted at {radius(result.eps)}, and costs over all the radii."


def has_curve(result: AuditResult) -> bool:
    return len(result.curve) > 1 or not result.has_eps
