"""The result of an audit with no eps. Its evidence has one threat, which reaches every image."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from seawall.auditing.result import AuditResult
from seawall.auditing.statistics import median_interval
from seawall.threats.catalogue import Eps, parse_eps
from seawall.threats.threat import Threat

# The curve has at most this many points, at round radii, and covers this share of the counterexamples.
CURVE_POINTS, COVERED = 12, 0.95


def _needs_an_eps(doc: str | None) -> Any:
    return property(lambda _: None, doc=doc)


@dataclass(frozen=True, eq=False, repr=False)
class DistanceResult(AuditResult):
    eps = robust_accuracy = interval = balanced_robust_accuracy = _needs_an_eps("None: the audit has no eps.")
    robust = certified = certified_accuracy = float_only_breaks = broken_at = _needs_an_eps(eps.__doc__)

    @property
    def has_eps(self) -> bool:
        return False

    @cached_property
    def threats(self) -> list[Threat]:
        found = self.distance[self.broken]
        far = float(found.quantile(COVERED, interpolation="higher")) if len(found) else self.threat.eps / 2
        least = max(far / CURVE_POINTS, self.threat.smallest, 1e-12)
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * digit for digit in (1, 2, 5, 10) if power * digit >= least)
        return [self.threat.fitted(float(f"{step * count:.6g}")) for count in range(1, math.ceil(far / step) + 1)]

    @cached_property
    def headline(self) -> Threat:
        found = self.distance[self.broken]
        return self.threat.fitted(float(f"{found.median():.2g}") if len(found) else self.threats[-1].eps)

    @property
    def median_distance(self) -> float:
        return median_interval(self.distance)[0]

    @property
    def median_interval(self) -> tuple[float, float]:
        return median_interval(self.distance)[1]

    def accuracy_at(self, eps: Eps) -> float:
        return int(self.evidence.standing(type(self.threat)(parse_eps(eps))).sum()) / self.images

    @cached_property
    def _example_rows(self) -> Tensor:
        return self.evidence.nearest_example()


def result_type(has_eps: bool) -> type[AuditResult]:
    return AuditResult if has_eps else DistanceResult
