"""What `reliable` rests on. A figure is reliable only where every check that applies has run and passed."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Status = Literal["passed", "failed", "not run", "not applicable"]
# Where two parts of an audit disagree, the earlier status stands.
SEVERITY: tuple[Status, ...] = "failed", "not run", "passed", "not applicable"

FINISHED = "finished in time"
REPEATABLE = "answers are repeatable"
NOT_COLLAPSED = "the model has not collapsed"
ATTACKED = "an attack ran"
FULL_PROTOCOL = "the protocol is a full one"
GRADIENTS = "gradients can be trusted"
LARGE_BUDGET = "a large budget breaks the model"
GRADIENT_FREE = "a search without gradients does no better"
CONFIRMED = "the model confirms the search's breaks"
AGREES_AT_ONE_EPS = "an audit at one eps finds no more"  # for an audit with no eps

# These apply wherever an image is left standing. Where none is, the counterexamples alone settle the figure.
OF_SEARCH = ATTACKED, FULL_PROTOCOL, GRADIENTS, LARGE_BUDGET, GRADIENT_FREE, CONFIRMED
ALL = FINISHED, REPEATABLE, NOT_COLLAPSED, *OF_SEARCH


@dataclass(frozen=True)
class Check:
    """One condition for trusting an audit's figure.

    Attributes:
        name: What was to be shown.
        status: "passed", "failed", "not run" or "not applicable".
        evidence: What was measured, in plain words.
    """

    name: str
    status: Status
    evidence: str

    @property
    def casts_doubt(self) -> bool:
        """Whether it failed, or applied and did not run."""
        return self.status in ("failed", "not run")


WEAK_PROTOCOL = Check(
    FULL_PROTOCOL,
    "failed",
    "A paper's own attacks are weak, and do not look for masked gradients. Publish the default protocol's figure.",
)


def verdict(name: str, passed: bool, evidence: str) -> Check:
    return Check(name, "passed" if passed else "failed", evidence)


def not_run(name: str) -> Check:
    return Check(name, "not run", "The audit did not get to this check.")


def worst(checks: Iterable[Check]) -> list[Check]:
    """One check of each name, in the order of `ALL`. Any others follow, since a failure must never be lost."""
    by_name: dict[str, Check] = {}
    for check in sorted(checks, key=lambda check: SEVERITY.index(check.status)):
        by_name.setdefault(check.name, check)
    return [by_name[name] for name in dict.fromkeys([*ALL, *by_name]) if name in by_name]
