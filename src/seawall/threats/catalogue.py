"""Threats by the name of their norm."""

import pkgutil
from fractions import Fraction
from importlib import import_module

from seawall import threats
from seawall.runtime.errors import InputError, look_up
from seawall.threats.threat import Threat

Eps = float | str | Fraction


def find_threats() -> dict[str, type[Threat]]:
    """Each file of this package that subclasses `Threat` adds its norm."""
    for module in pkgutil.iter_modules(threats.__path__):
        import_module(f"{threats.__name__}.{module.name}")
    return {kind.norm: kind for kind in Threat.__subclasses__()}


THREATS = find_threats()


def parse_eps(eps: Eps) -> float:
    try:
        above, slash, below = eps.partition("/") if isinstance(eps, str) else (eps, "", "")
        value = float(above) / (float(below) if slash else 1)
    except TypeError, ValueError, ZeroDivisionError, OverflowError:
        raise InputError(f"eps must be a number or a fraction such as 8/255, not {eps!r}.") from None
    if not 0 <= value < float("inf"):
        raise InputError(f"eps must be finite and not negative, not {eps}.")
    return value


def make_threat(norm: str, eps: Eps) -> Threat:
    """The changes that an attack may make to an image: those within `eps` of it that keep its pixels in [0, 1].

    Args:
        norm: The name of the norm, such as "linf" or "l2".
        eps: The radius in pixel units, such as 0.03 or "8/255".
    """
    threat = look_up("norm", str(norm).lower(), THREATS)(parse_eps(eps))
    threat.check()
    return threat
