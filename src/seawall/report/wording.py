"""Figures as text, the same on every page and in the terminal."""

from seawall.auditing.result import AuditResult


def percent(share: float) -> str:
    return f"{share:.1%}"


def span(interval: tuple[float, float]) -> str:
    return f"{100 * interval[0]:.1f} to {100 * interval[1]:.1f}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def radius(eps: float) -> str:
    levels = round(eps * 255)
    return f"{levels}/255" if 0 < levels < 50 and abs(eps * 255 - levels) < 1e-6 else f"{eps:g}"


def threat(result: AuditResult) -> str:
    return f"{result.threat.title} {radius(result.eps)}"


def standing(result: AuditResult) -> str:
    return "cut short" if result.cut_short else "reliable" if result.reliable else "not reliable"
