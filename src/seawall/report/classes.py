"""An audit's figures for each class, and for each pair of classes that the model confuses."""

from collections import Counter
from dataclasses import dataclass

from seawall.auditing.result import AuditResult

MOST_CONFUSIONS = 8


@dataclass(frozen=True)
class ClassRow:
    label: int
    name: str
    images: int
    clean: float
    robust: float


@dataclass(frozen=True)
class Confusion:
    name: str
    wrong_name: str
    images: int
    share: float  # of that class's breaks


def answer_name(result: AuditResult, predicted: int) -> str:
    return result.class_names[predicted] if predicted >= 0 else "NaN scores"


def class_rows(result: AuditResult) -> list[ClassRow]:
    """The weakest first."""
    shares = [result.outcomes(attacked).double().mean(1) for attacked in (False, True)]
    sums = (result.labels.bincount(weights, len(result.class_names)).tolist() for weights in (None, *shares))
    rows = [
        ClassRow(label, name, total, clean / total, robust / total)
        for label, (name, total, clean, robust) in enumerate(zip(result.class_names, *sums, strict=True))
        if total
    ]
    return sorted(rows, key=lambda row: row.robust)


def confusions(result: AuditResult) -> list[Confusion]:
    """The commonest ways in which an image was broken."""
    labels, answers = (values[result.broken].tolist() for values in (result.labels, result.adversarial_predictions))
    breaks = Counter(labels)
    return [
        Confusion(result.class_names[label], answer_name(result, answer), count, count / breaks[label])
        for (label, answer), count in Counter(zip(labels, answers, strict=True)).most_common(MOST_CONFUSIONS)
    ]
