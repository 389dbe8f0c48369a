"""Threats by the name of their norm."""

from fractions import Fraction

from seawall.runtime.errors import InputError, look_up
from seawall.threats.l2 import L2
from seawall.threats.linf import Linf
from seawall.threats.threat import Threat

Eps = float | str | Fraction

THREATS: dict[str, type[Threat]] = {"linf": Linf, "l2": L2}


def parse_eps(eps: Eps) -> float:
    try:
        above, slash, below = eps.partition("/") if isinstance(eps, str) else (eps, "", "")
        value = float(above) / (float(below) if slash else 1)
    except (TypeError, ValueError, ZeroDivisionError, OverflowError):
        raise InputError(f"eps must be a number or a fraction such as 8/255, not {eps!r}.") from None
    if not 0 <= value < float("inf"):
        raise InputError(f"eps must be finite and not negative, not {eps}.")
    return value


def make_threat(norm: str, eps: Eps) -> Threat:
    threat = look_up("norm", str(norm).lower(), THREATS)(parse_eps(eps))
    if isinstance(threat, Linf) and threat.eps >= 1:
        raise InputError(
            f"An Linf eps of {threat.eps:g} allows every image, because pixels lie in [0, 1]. "
            f"Did you mean {threat.eps:g}/255?"
        )
    return threat
