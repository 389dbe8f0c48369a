"""Where an experiment works: it trains each model once, and keeps every run and measurement for the next call."""

import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from seawall.api.audit import audit
from seawall.api.backbones import Given, open_backbone
from seawall.api.train import carry_out, make_plan
from seawall.attacks.engine import Attack, Engine, Rows
from seawall.auditing.result import AuditResult
from seawall.data.images import ImageSet
from seawall.data.named import NAMED
from seawall.data.seen import SeenImages
from seawall.data.sources import load_test, load_training
from seawall.models.surfaces import own_surface
from seawall.runtime import storage
from seawall.runtime.devices import workers
from seawall.runtime.progress import tell
from seawall.runtime.seeds import stream
from seawall.threats.threat import Threat
from seawall.training import runs
from seawall.training.loop import Trainer
from seawall.training.plan import Plan

SCALES = "smoke", "small", "paper"
SEED = 0
BATCH_SIZE = 100
# A baseline learns at the rates of the models that it is compared with.
RATES = {"lr": 3e-3, "muon_lr": 0.02}

Examples = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Trainee:
    """A model that an experiment needs."""

    name: str
    recipe: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    paper: bool = False
    backbone: "Trainee | None" = None

    def having(self, **settings: Any) -> "Trainee":
        return replace(self, settings={**self.settings, **settings})


def slug(text: str) -> str:
    return re.sub(r"[^\w+.]+", "-", text.lower()).strip("-")


@dataclass
class Lab:
    out: Path
    scale: str
    data: str
    device: torch.device

    @cached_property
    def splits(self) -> tuple[ImageSet, ImageSet]:
        return load_training(self.data)

    @cached_property
    def test(self) -> ImageSet:
        return load_test(self.data, self.splits[0].shape, SeenImages.of(self.splits))

    @property
    def colour(self) -> bool:
        return self.splits[0].shape[0] > 1

    @property
    def data_name(self) -> str:
        return Path(self.data).stem

    @property
    def note(self) -> str:
        return f"{self.data_name}, {self.scale} scale"

    def attacked(self, count: int) -> Examples:
        """The images that an audit of this many takes."""
        pixels, labels = self.test.sample(count, SEED).batch()
        return pixels.to(self.device), labels.to(self.device)

    def perturb(self, model: nn.Module, attack: Attack, threat: Threat, count: int) -> Examples:
        rows = Rows(*self.attacked(count))
        return Engine(threat, stream(SEED), BATCH_SIZE).run(attack, own_surface(model), rows).point, rows.labels

    @torch.no_grad()
    def accuracy(self, model: nn.Module, examples: Examples) -> float:
        predicted = torch.cat([model(batch) for batch in examples[0].split(BATCH_SIZE)]).argmax(1)
        return int((predicted == examples[1]).sum()) / len(predicted)

    def folder(self, trainee: Trainee) -> Path:
        return self.out / "runs" / slug(f"{self.data_name} {self.scale} {trainee.name}")

    def _given(self, trainee: Trainee) -> Given | None:
        return open_backbone(self.model(trainee.backbone).cpu(), self.splits[0].shape) if trainee.backbone else None

    def plan(self, trainee: Trainee) -> Plan:
        named = self.data if self.data in NAMED else ""
        return make_plan(
            trainee.recipe, named, self.splits[0], trainee.paper, trainee.settings, SEED, self._given(trainee)
        )

    def model(self, trainee: Trainee) -> nn.Module:
        folder = self.folder(trainee)
        if new := not folder.exists():
            tell(f"Training {trainee.name}")
        return carry_out(self.plan(trainee), self.splits, folder, self.device, new, self._given(trainee)).to(
            self.device
        )

    def seconds(self, trainee: Trainee) -> float:
        """How long a model took to train."""
        self.model(trainee)
        return runs.read_run(self.folder(trainee)).seconds

    def audit(
        self,
        trainee: Trainee,
        title: str,
        eps: float | list[float],
        norm: str,
        edit: Callable[[nn.Module], None] | None = None,
        **options: Any,
    ) -> AuditResult:
        model, folder = self.model(trainee), self.out / "audits" / self.folder(trainee).name / slug(title)
        if new := not folder.exists():
            tell(f"Attacking {trainee.name}: {title}")
        if edit:
            edit(model)
        return audit(model, self.test, eps, norm, seed=SEED, out=folder, progress=new, **options)

    def remember(self, trainee: Trainee, title: str, measure: Callable[[nn.Module], Any]) -> Any:
        """A JSON value, measured once. It lies in the run's folder, so that it goes when the run does."""
        model, path = self.model(trainee), self.folder(trainee) / "measurements" / f"{slug(title)}.json"
        if not path.exists():
            storage.write_atomically(path, storage.encode("seawall-measurement", {"value": measure(model)}))
        return storage.read_record("seawall-measurement", path)["value"]

    def clean_accuracy(self, trainee: Trainee) -> float:
        """On the whole test set."""
        return float(self.remember(trainee, "clean", lambda model: self.accuracy(model, self.attacked(len(self.test)))))

    def time_step(self, trainee: Trainee, repeats: int = 1) -> tuple[float, int]:
        """The seconds of one training step, from a trial of a few members, and the number of steps in the run."""
        plan = self.plan(trainee)
        phase = plan.phases()[0]
        trainer = Trainer(phase.part(plan.build()).to(self.device), phase, self.splits[0], SEED)
        pupils = trainer.team.pupils
        tried = pupils[: torch.get_num_threads()]
        with workers(len(tried), self.device) as mapper, torch.enable_grad():
            for step in range(repeats + 1):
                if step == 1:
                    started = time.monotonic()
                list(mapper(lambda pupil: float(pupil.teach(0, float("inf"))), tried))
        seconds = (time.monotonic() - started) / repeats * len(pupils) / len(tried)
        return seconds, plan.recipe.schedule.steps(len(self.splits[0]))

    def given_time(self, trainee: Trainee, seconds: float) -> Trainee:
        """With as many epochs as fit in this time. A run that has begun keeps the number it began with."""
        for folder in self.folder(trainee), storage.draft_of(self.folder(trainee)):
            if (folder / runs.RECORD).exists():
                return trainee.having(epochs=runs.read_run(folder).plan.recipe.schedule.epochs)
        step, steps = self.time_step(trainee.having(epochs=1), repeats=20)
        return trainee.having(epochs=max(0.001, round(seconds / (step * steps), 3)))
