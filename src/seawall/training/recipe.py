"""Everything that decides a training run, as plain data."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import cattrs

from seawall.data.augment import Augmentation
from seawall.runtime.errors import InputError, look_up, require_positive
from seawall.threats.catalogue import make_threat, parse_eps
from seawall.training import objectives
from seawall.training.architecture import Architecture
from seawall.training.heads import Head
from seawall.training.objectives import Adversary, Objective
from seawall.training.optimiser import Schedule
from seawall.training.phase import Phase


@dataclass(frozen=True)
class Method:
    objective: str
    eps: float = 0.0
    norm: str = "linf"
    attack_steps: int = 2
    step_size: float = 0.75  # a share of eps
    eps_warmup: float = 0.2  # the share of the run over which eps grows from 0
    beta: float = 6.0  # TRADES: the weight of the divergence
    linear_attack: bool = True  # IndAdvT: attack each bit's value, and not its hinge loss

    def __post_init__(self) -> None:
        look_up("objective", self.objective, CLEAN | ADVERSARIAL)
        make_threat(self.norm, self.eps)
        require_positive(attack_steps=self.attack_steps, step_size=self.step_size, beta=self.beta)
        if not 0 <= self.eps_warmup <= 1:
            raise InputError("eps_warmup must lie in [0, 1].")
        if self.objective in CLEAN and self.eps:
            raise InputError("This recipe trains without adversarial examples, so it takes no eps.")
        if self.objective in ADVERSARIAL and not self.eps:
            raise InputError("This recipe trains on adversarial examples. Give their eps, such as 8/255.")


CLEAN: dict[str, Callable[[], Objective]] = {"cross-entropy": objectives.CrossEntropy, "hinge": objectives.Hinge}
ADVERSARIAL: dict[str, Callable[[Adversary, Method], Objective]] = {
    "pgd": lambda adversary, _: objectives.CrossEntropy(adversary),
    "trades": lambda adversary, method: objectives.Trades(adversary, method.beta),
    "indadvt": lambda adversary, method: objectives.IndAdvT(adversary, method.linear_attack),
    "regadvt": lambda adversary, _: objectives.RegAdvT(adversary),
}
# Changing one of these would make it another recipe.
FIXED = "kind", "objective"
KINDS_OF_VALUE: dict[Any, str] = {int: "a whole number", float: "a number", bool: "true or false"}


@dataclass(frozen=True)
class Recipe:
    architecture: Architecture
    method: Method
    schedule: Schedule
    augmentation: Augmentation
    head: Head | None = None

    def phase(self) -> Phase:
        method = self.method
        if method.objective in CLEAN:
            return Phase(CLEAN[method.objective](), self.schedule, self.augmentation)
        threat = make_threat(method.norm, method.eps)
        objective = ADVERSARIAL[method.objective](Adversary(threat, method.attack_steps, method.step_size), method)
        return Phase(objective, self.schedule, self.augmentation, threat, method.eps_warmup)

    def settings(self) -> dict[str, Any]:
        """Every value that a user may change, by its key."""
        parts = (vars(part) for part in vars(self).values() if part)
        return {key: value for part in parts for key, value in part.items() if key not in FIXED}

    def typed_settings(self) -> dict[str, str]:
        """The settings as a command line takes them."""
        return {key: value if isinstance(value, str) else json.dumps(value) for key, value in self.settings().items()}

    def changed(self, settings: Mapping[str, Any]) -> "Recipe":
        """With these values, which may be text as typed on a command line."""
        for key in settings:
            look_up("setting", key, self.settings())
        parts = {}
        for name, part in ((name, part) for name, part in vars(self).items() if part):
            given = [field for field in dataclasses.fields(part) if field.name in settings]
            parts[name] = dataclasses.replace(part, **{f.name: _convert(f, settings[f.name]) for f in given})
        return Recipe(**parts)


def _convert(field: dataclasses.Field[Any], given: Any) -> Any:
    if field.name == "eps":
        return parse_eps(given)
    if field.type is str:
        return str(given)
    kind = KINDS_OF_VALUE.get(field.type, "a list in square brackets, like the default")
    try:
        value = given
        if isinstance(given, str):
            value = float(given) if field.type is float else json.loads(given.lower())
        converted = cattrs.structure(value, field.type)  # type: ignore[arg-type]
        if field.type in (int, bool) and converted != value:
            raise ValueError
    except (ValueError, TypeError, OverflowError, cattrs.BaseValidationError):
        raise InputError(f"{field.name} must be {kind}, not {given!r}.") from None
    return converted
