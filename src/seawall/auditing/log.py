"""What an audit has found beside its counterexamples, and what that cost."""

from dataclasses import dataclass, field

from seawall.auditing.checks import Check, worst


@dataclass(frozen=True)
class Stage:
    """One attack's share of an audit.

    Attributes:
        name: The attack, or the other work that this stage did.
        broke: The images that it broke, and no earlier attack did. On a curve, at the largest eps.
        passes: Its forward and backward passes, counted for each image.
        seconds: Its wall time.
        withstood: The images that this attack alone left standing, where it attacked them all.
    """

    name: str
    broke: int = 0
    passes: int = 0
    seconds: float = 0.0
    withstood: int | None = None


@dataclass
class AuditLog:
    stages: dict[str, Stage] = field(default_factory=dict)
    findings: dict[str, str] = field(default_factory=dict)  # by kind
    checks: list[Check] = field(default_factory=list)
    passes: int = 0
    seconds: float = 0.0
    clean_seconds: float = 0.0
    has_proofs: bool = False  # whether any proof, if only of one pair, has spared an attack

    def add_finding(self, kind: str, words: str) -> None:
        """The first finding of each kind is kept."""
        self.findings.setdefault(kind, words)

    def add_checks(self, *checks: Check) -> None:
        self.checks = worst([*self.checks, *checks])

    def add_stage(self, stage: Stage) -> None:
        old = self.stages.get(stage.name, Stage(stage.name))
        self.stages[stage.name] = Stage(
            stage.name,
            broke=old.broke + stage.broke,
            passes=old.passes + stage.passes,
            seconds=old.seconds + stage.seconds,
            withstood=old.withstood if stage.withstood is None else (old.withstood or 0) + stage.withstood,
        )

    def merge(self, other: AuditLog) -> None:
        for stage in other.stages.values():
            self.add_stage(stage)
        self.findings |= other.findings | self.findings
        self.add_checks(*other.checks)
        self.has_proofs |= other.has_proofs
        self.passes += other.passes
        self.seconds += other.seconds
        self.clean_seconds += other.clean_seconds
