"""What a run stores of its configuration, as plain data."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from seawall.runtime.code_digest import code_digest
from seawall.training.networks import Inputs
from seawall.training.recipe import Task


@dataclass(frozen=True)
class BackboneRecord:
    """A trained model that a run started from. The run stores its weights, and this says how to rebuild its layers."""

    source: str  # a library's network; empty for a run, or for a user's code, which is never imported from a file
    digest: str  # of its weights
    classes: int
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    run: Plan | None = None
    enlarged_to: tuple[int, int] | None = None  # the (height, width) that the model brings its images to

    @property
    def needs_code(self) -> bool:
        return self.run is None and not self.source


@dataclass(frozen=True)
class Plan:
    name: str  # the recipe's
    architecture: str  # its kind
    settings: dict[str, Any]  # all of the recipe's, with the values that its architecture derived
    inputs: Inputs
    data_digest: str
    seed: int
    backbone: BackboneRecord | None = None
    task: Task | None = None  # None in a run of seawall 0.1.0
    # The hash of each part that was the user's own code: "recipe", "architecture", "network" or "backbone".
    code_digests: dict[str, str] = field(default_factory=dict)
    # What the user must give again to load the run: "recipe", "network" or "backbone".
    needs: tuple[str, ...] = ()

    def digest_but_seed(self) -> str:
        """The same for runs that differ in their seed alone. An ECOC code follows from the seed."""
        start = self.backbone and (self.backbone.run.digest_but_seed() if self.backbone.run else self.backbone.digest)
        settings = {key: value for key, value in self.settings.items() if key != "codewords"}
        return code_digest(
            json.dumps([self.name, settings, self.data_digest, self.code_digests, start], sort_keys=True)
        )[:16]

    def differences(self, stored: Plan) -> list[str]:
        """What makes a stored run another than this one, in a user's words."""
        same = {
            "recipe": self.name == stored.name,
            "data": self.data_digest == stored.data_digest,
            "seed": self.seed == stored.seed,
            "backbone": _weights_of(self.backbone) == _weights_of(stored.backbone),
            # A run of 0.1.0 also stores settings that its recipe never read.
            **{key: value == stored.settings.get(key) for key, value in self.settings.items()},
            "eps": self.settings.get("eps", 0) == stored.settings.get("eps", 0),
        }
        if not all(same.values()):
            return [key for key, equal in same.items() if not equal]
        if self.inputs != stored.inputs:
            return ["class names"]
        parts = self.code_digests.keys() | stored.code_digests.keys()
        if stored.task is None:
            parts -= {"backbone"}  # 0.1.0 knew a backbone by its weights alone
        return [f"the code of the {p}" for p in sorted(parts) if self.code_digests.get(p) != stored.code_digests.get(p)]


def digest_of_part(name: str, part: Any) -> str:
    """A teacher that an objective holds counts with its weights. A backbone's weights are in its own record."""
    return code_digest(part, with_weights=name != "backbone")


def _weights_of(backbone: BackboneRecord | None) -> BackboneRecord | None:
    return backbone and replace(backbone, run=None)
