"""What an audit ran, and on which images. It is stored beside the evidence."""

from dataclasses import dataclass
from typing import Any

from seawall.auditing.checks import Check
from seawall.auditing.log import Stage
from seawall.auditing.provenance import Provenance
from seawall.auditing.question import Question
from seawall.data.framing import Framing

TRAINED_ON_SHARE = 0.05


@dataclass(frozen=True)
class Sample:
    """Which images were audited.

    Attributes:
        source: The data's name, or the last part of its path. It is empty for data in memory.
        split: The part of it that was used, such as "test". It is empty where the data has no parts.
        available: How many images that part has.
        left_out: How many of those had no target but their own label.
        trained_on: How many of the audited images the model is known to have been trained on.
        labelled: If False, the labels are the model's own predictions, so the figures measure how stable those are.
        framing: How a published model's library resized and cropped the image files, if it did.
    """

    source: str = ""
    split: str = ""
    available: int = 0
    left_out: int = 0
    trained_on: int = 0
    labelled: bool = True
    framing: Framing | None = None

    def overlaps_training(self, images: int) -> bool:
        """Whether the model was trained on enough of the audited images to deserve a warning.

        Args:
            images: How many were audited.
        """
        return self.trained_on > TRAINED_ON_SHARE * images


@dataclass(frozen=True)
class AuditRecord:
    """What was run, and what it found beside the evidence on each image.

    Attributes:
        protocol: The name of the set of attacks.
        effort: "quick", "standard" or "thorough".
        seed: The seed of every random choice.
        checks: What `reliable` rests on. Each check has a name, a status and its evidence.
        notes: The findings that cast no doubt on the figure.
        provable: Whether proofs were asked for, and the model allows them.
        stages: What each attack broke and cost.
        passes: The attacks' cost. A pass takes one image forward or backward.
        seconds: Its wall time.
        seconds_per_image: The time of one clean forward pass.
        class_names: The name of each of the model's classes.
        details: What a defence says of itself, and a run's training metrics.
        provenance: Hashes of the weights and the images, the settings and the versions.
        question: Which answers count as errors.
        sample: Which images were audited.
    """

    protocol: str
    effort: str
    seed: int
    checks: list[Check]
    notes: list[str]
    provable: bool
    stages: list[Stage]
    passes: int
    seconds: float
    seconds_per_image: float
    class_names: list[str]
    details: dict[str, Any]
    provenance: Provenance
    question: Question
    sample: Sample
