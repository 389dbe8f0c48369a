"""An experiment's folder and data. Each model is trained once, and its audits and measurements are kept."""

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
from seawall.attacks.engine import Attack, Engine, Rows
from seawall.auditing.fingerprint import audit_version
from seawall.auditing.result import AuditResult
from seawall.data.images import ImageSet
from seawall.data.named import NAMED
from seawall.data.seen import SeenImages
from seawall.data.sources import load_test, load_training
from seawall.defences import catalogue
from seawall.models.surfaces import own_surface
from seawall.runtime.code_digest import code_digest
from seawall.runtime.devices import workers
from seawall.runtime.outputs import OutputFolder, draft_of
from seawall.runtime.progress import tell
from seawall.runtime.records import Format
from seawall.runtime.seeds import stream
from seawall.threats.threat import Threat
from seawall.training import runs
from seawall.training.backbones import open_backbone
from seawall.training.config import RunConfig, configure
from seawall.training.loop import Trainer
from seawall.training.runner import TrainingRun

SCALES = "smoke", "small", "large", "paper"
SEED = 0
BATCH_SIZE = 100
# A baseline learns at the rates of the models that it is compared with.
RATES = {"lr": 3e-3, "muon_lr": 0.02}

Examples = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class ModelSpec:
    """A model that an experiment needs."""

    name: str
    recipe: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    paper: bool = False
    backbone: ModelSpec | None = None
    seed: int = SEED
    variant: str = ""  # keeps apart the runs of models that have one name

    def with_settings(self, **settings: Any) -> ModelSpec:
        return replace(self, settings={**self.settings, **settings})


@dataclass(frozen=True)
class Measurement:
    key: str  # a hash of all that decided the value
    value: Any


# Version 1 lay in a run's folder, and did not say what it was measured on. Those are measured again.
MEASUREMENT = Format("seawall-measurement", Measurement, version=2)


def slug(text: str) -> str:
    return re.sub(r"[^\w+.]+", "-", text.lower()).strip("-")


@dataclass
class Workspace:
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

    def folder(self, spec: ModelSpec) -> Path:
        return self.out / "runs" / slug(f"{self.data_name} {self.scale} {spec.name} {spec.variant} {spec.seed or ''}")

    def config(self, spec: ModelSpec, trained: bool = True) -> RunConfig:
        """Without `trained`, a backbone has random weights, so that nothing has to be trained first."""
        registry, images, backbone = catalogue.registry(), self.splits[0], None
        if spec.backbone:
            start = self.model(spec.backbone).cpu() if trained else self.config(spec.backbone, trained).build()
            backbone = open_backbone(start, images.shape, registry)
        return configure(
            spec.recipe,
            images,
            registry,
            data_name=self.data if self.data in NAMED else "",
            paper=spec.paper,
            settings=spec.settings,
            seed=spec.seed,
            backbone=backbone,
        )

    def model(self, spec: ModelSpec) -> nn.Module:
        config, place = self.config(spec), self.folder(spec)
        with runs.run_folder(place) as folder:
            if not folder.finished:
                tell(f"Training {spec.name}")
            run = TrainingRun(config, self.splits, folder=folder, source=str(place), progress=not folder.finished)
            return run.run(self.device).to(self.device)

    def seconds(self, spec: ModelSpec) -> float:
        """How long a model took to train."""
        self.model(spec)
        return runs.read_run(self.folder(spec)).seconds

    def audit(
        self,
        spec: ModelSpec,
        title: str,
        eps: float | list[float],
        norm: str,
        edit: Callable[[nn.Module], None] | None = None,
        **options: Any,
    ) -> AuditResult:
        # Each version of the audit has its own folder, so that after an upgrade the runs are attacked afresh.
        model = self.model(spec)
        folder = self.out / "audits" / self.folder(spec).name / slug(f"{title} {audit_version()[:8]}")
        if new := not folder.exists():
            tell(f"Attacking {spec.name}: {title}")
        if edit:
            edit(model)
        return audit(model, self.test, eps, norm, seed=SEED, out=folder, progress=new, **options)

    def measured(self, spec: ModelSpec, title: str, measure: Callable[[nn.Module], Any], depends_on: Any = None) -> Any:
        """A JSON value, measured again only when the weights, the test images or seawall's attacks have changed.

        `depends_on` is all else that decides it: the attack, its settings, and any other model's weights.
        """
        model, name = self.model(spec), f"measurements/{self.folder(spec).name}/{slug(title)}.json"
        key = code_digest(model.state_dict(), self.test.digest(), audit_version(), depends_on)
        folder = OutputFolder(self.out)  # `reproduce` holds its lock
        folder.require_replaceable(name)
        if not (self.out / name).exists() or MEASUREMENT.read(self.out / name).key != key:
            folder.write(name, MEASUREMENT.encode(Measurement(key, measure(model))))
        return MEASUREMENT.read(self.out / name).value

    def clean_accuracy(self, spec: ModelSpec) -> float:
        """On the whole test set."""
        return float(self.measured(spec, "clean", lambda model: self.accuracy(model, self.attacked(len(self.test)))))

    def time_step(self, config: RunConfig, repeats: int = 1) -> tuple[float, int]:
        """The seconds of one training step, from a trial of a few members, and the number of steps in the run."""
        phase = config.phases()[0]
        trainer = Trainer(phase.part(config.build()).to(self.device), phase, self.splits[0], SEED)
        updaters = trainer.parallel.updaters
        tried = updaters[: torch.get_num_threads()]
        with workers(len(tried), self.device) as mapper, torch.enable_grad():
            for step in range(repeats + 1):
                if step == 1:
                    started = time.monotonic()
                list(mapper(lambda updater: float(updater.update(0, float("inf"))), tried))
        seconds = (time.monotonic() - started) / repeats * len(updaters) / len(tried)
        return seconds, config.recipe.schedule.steps(len(self.splits[0]))

    def with_time_budget(self, spec: ModelSpec, seconds: float) -> ModelSpec:
        """With as many epochs as fit in this time. A run that has begun keeps the number it began with."""
        for folder in self.folder(spec), draft_of(self.folder(spec)):
            if (folder / runs.RECORD).exists():
                return spec.with_settings(epochs=runs.read_run(folder).plan.settings["epochs"])
        step, steps = self.time_step(self.config(spec.with_settings(epochs=1), trained=False), repeats=20)
        return spec.with_settings(epochs=max(0.001, round(seconds / (step * steps), 3)))
