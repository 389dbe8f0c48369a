"""An unfinished audit on disk: what it is of, its finished blocks, and the journal of the others."""

from collections.abc import Iterator
from dataclasses import dataclass

from seawall.auditing.evidence import Evidence
from seawall.auditing.journal import Step
from seawall.auditing.log import AuditLog
from seawall.auditing.provenance import Provenance
from seawall.runtime import storage
from seawall.runtime.outputs import OutputFolder
from seawall.runtime.records import Format
from seawall.threats.threat import Threat

BEGUN = "begun.json"
# Another version of the audit never resumes these, so they have no migrations.
SCRATCH_FILES = BEGUN, "block-*.safetensors", "steps-*.safetensors"


@dataclass(frozen=True)
class _StepHeader:
    number: int
    name: str
    passes: int
    seconds: float
    finished: bool


@dataclass(frozen=True)
class _Steps:
    steps: list[_StepHeader]


BEGUN_FORMAT = Format("seawall-audit-begun", Provenance, version=2)
BLOCK_FORMAT = Format("seawall-audit-block", AuditLog, version=2)
STEPS_FORMAT = Format("seawall-audit-steps", _Steps)


@dataclass(frozen=True)
class Checkpoints:
    folder: OutputFolder
    model: str = "model"  # an audit may also measure a backbone

    def stored_provenance(self) -> Provenance | None:
        """What the work in the folder is of, if there is any."""
        has_work = any(path for pattern in SCRATCH_FILES[1:] for path in self.folder.path.glob(pattern))
        return BEGUN_FORMAT.read(self.folder.path / BEGUN) if has_work else None

    def begin(self, provenance: Provenance) -> None:
        self.folder.write(BEGUN, BEGUN_FORMAT.encode(provenance), scratch=True)

    def block_count(self) -> int | None:
        stored = next(self.folder.path.glob(f"*-of-*-{self.model}*.safetensors"), None)
        return int(stored.name.split("-")[3]) if stored else None

    def of_block(self, number: int, count: int) -> BlockCheckpoints:
        return BlockCheckpoints(self.folder, f"{number}-of-{count}-{self.model}")


@dataclass(frozen=True)
class BlockCheckpoints:
    folder: OutputFolder
    name: str

    def load_result(self, threats: list[Threat]) -> tuple[Evidence, AuditLog] | None:
        if not (path := self.folder.path / f"block-{self.name}.safetensors").exists():
            return None
        tensors, note = storage.read_tensors(path)
        return Evidence.from_tensors(threats, tensors), BLOCK_FORMAT.decode(note, path)

    def save_result(self, evidence: Evidence, log: AuditLog) -> None:
        with self.folder.writing(f"block-{self.name}.safetensors", scratch=True) as path:
            storage.write_tensors(path, evidence.tensors(), BLOCK_FORMAT.encode(log))
        for name in self._step_files():
            self.folder.remove(name)

    def load(self) -> Iterator[Step]:
        for name in self._step_files():
            tensors, note = storage.read_tensors(self.folder.path / name)
            steps = [Step(**vars(header)) for header in STEPS_FORMAT.decode(note, self.folder.path / name).steps]
            for key, value in tensors.items():
                place, _, field = key.partition("/")
                steps[int(place)].tensors[field] = value
            yield from steps

    def save(self, steps: list[Step]) -> None:
        headers = [_StepHeader(step.number, step.name, step.passes, step.seconds, step.finished) for step in steps]
        tensors = {f"{place}/{name}": value for place, step in enumerate(steps) for name, value in step.tensors.items()}
        with self.folder.writing(f"steps-{self.name}-{len(self._step_files()):06}.safetensors", scratch=True) as path:
            storage.write_tensors(path, tensors, STEPS_FORMAT.encode(_Steps(headers)))

    def _step_files(self) -> list[str]:
        return sorted(path.name for path in self.folder.path.glob(f"steps-{self.name}-*.safetensors"))
