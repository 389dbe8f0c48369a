"""What a run remembers of its training and validation images, so that an audit can leave them out."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from seawall.data.images import ImageSet, as_floats
from seawall.runtime import storage
from seawall.runtime.errors import InputError
from seawall.runtime.progress import tell
from seawall.runtime.records import Format
from seawall.runtime.seeds import stream
from seawall.runtime.spool import joined, rows_per_chunk

GRID = 4
# JPEG keeps this mixture of red, green and blue, and blurs the rest.
LUMA = 0.299, 0.587, 0.114
# A copy's sketch is at least this many times as near to its original's as to the next one.
NEARER, NEIGHBOURS = 2, 2
PROBES = 1000
# A set counts as saved again if its share of copies is this far above chance, and at this significance.
LEAST_SHARE, SIGNIFICANCE = 0.05, 0.01


@dataclass(frozen=True)
class _Header:
    """All the content is in the tensors."""


FORMAT = Format("seawall-seen", _Header, version=2, migrations={1: dict})


@dataclass(frozen=True, eq=False)
class SeenImages:
    """A fingerprint finds an image under any name. A sketch finds it after it is compressed or resized."""

    fingerprints: Tensor
    sketches: Tensor  # each image's brightness on a coarse grid; NaN in a run from before version 2

    @classmethod
    def of(cls, splits: Iterable[ImageSet]) -> SeenImages:
        fingerprints, sketches = zip(*((part.fingerprints(), _sketch(part)) for part in splits), strict=True)
        return cls(torch.cat(fingerprints), torch.cat(sketches))

    @classmethod
    def read(cls, path: Path) -> SeenImages:
        tensors, note = storage.read_tensors(path)
        FORMAT.decode(note, path)
        fingerprints = tensors.get("fingerprints", torch.empty(0))
        shape = fingerprints.numel(), GRID**2
        sketches = tensors.get("sketches", torch.full(shape, torch.nan).half())
        if fingerprints.ndim != 1 or not len(fingerprints) or sketches.shape != shape:
            raise InputError(f"{path} is damaged: it does not list the run's images. Restore it from a copy.")
        return cls(fingerprints, sketches)

    def write(self, path: Path) -> None:
        tensors = {"fingerprints": self.fingerprints, "sketches": self.sketches}
        storage.write_tensors(path, tensors, FORMAT.encode(_Header()))

    def __len__(self) -> int:
        return len(self.fingerprints)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SeenImages) and torch.equal(self.fingerprints, other.fingerprints)

    def including(self, other: SeenImages | None) -> SeenImages:
        """With those that a backbone saw."""
        if other is None:
            return self
        new = ~torch.isin(other.fingerprints, self.fingerprints)
        fingerprints = torch.cat([self.fingerprints, other.fingerprints[new]])
        return SeenImages(fingerprints, torch.cat([self.sketches, other.sketches[new]]))

    def among(self, images: ImageSet) -> Tensor:
        """Whether each image was seen, pixel for pixel. Each fingerprint accounts for one copy."""
        return _paired(images.fingerprints(), self.fingerprints)

    def held_out(self, images: ImageSet, training_count: int, source: str) -> Tensor:
        """Whether each image of a set without splits is new to the run.

        A run on this very set would have seen `training_count` of them. `source` names the set in messages.
        """
        fingerprints = images.fingerprints()
        new = ~_paired(fingerprints, self.fingerprints)
        if not new.any() or int((~new).sum()) == training_count:
            return new
        sketched = self.sketches.isfinite().all(1)
        if not sketched.any() and len(self) == training_count:
            tell(
                f"Warning: {source} is as large as the set that the run was trained on, but its pixels differ. If it "
                "is that set, saved again, then this audit includes training images. Give the original files instead."
            )
        if len(known := self.sketches[sketched]) <= NEIGHBOURS:
            return new
        sketches = _sketch(images)[new]
        if _saved_again(sketches, known):
            raise InputError(
                f"{source} holds copies of the run's training images that were compressed or resized since, so the "
                "held-out ones cannot be picked out. Give the original files, or put new images in a folder named test."
            )
        lost = ~_paired(self.fingerprints, fingerprints)[sketched]
        if lost.any() and not new.all():  # the run's own set, in which a few files may have been saved again
            is_copy, original = _match(sketches, known)
            return new.masked_scatter(new, ~(is_copy & lost[original]))
        return new


def _paired(fingerprints: Tensor, others: Tensor) -> Tensor:
    left, flags = Counter(others.tolist()), []
    for fingerprint in fingerprints.tolist():
        flags.append(left[fingerprint] > 0)
        left[fingerprint] -= 1
    return torch.tensor(flags)


def _sketch(images: ImageSet) -> Tensor:
    chunks = images.pixels.split(rows_per_chunk(images.pixels[:1].nbytes))
    coarse = joined(nn.functional.adaptive_avg_pool2d(as_floats(chunk).float(), GRID) for chunk in chunks)
    grey = (coarse * torch.tensor(LUMA)[:, None, None]).sum(1) if coarse.shape[1] == 3 else coarse.mean(1)
    return grey.flatten(1).half()


def _match(sketches: Tensor, known: Tensor, skip: int = 0) -> tuple[Tensor, Tensor]:
    """Whether each sketch singles out a known one, and which is nearest. The `skip` nearest are passed over."""
    flags, rows, known = [], [], known.double()
    for chunk in sketches.double().split(rows_per_chunk(len(known))):
        distance, nearest = torch.cdist(chunk, known).topk(skip + NEIGHBOURS, largest=False)
        flags.append(NEARER * distance[:, skip] < distance[:, skip + 1])
        rows.append(nearest[:, skip])
    return torch.cat(flags), torch.cat(rows)


def _saved_again(sketches: Tensor, known: Tensor) -> bool:
    """Distinct images can look alike too. How often they do is measured among the run's own."""
    from scipy.stats import fisher_exact  # slow to import

    found, _ = _match(_probes(sketches), known)
    chance, _ = _match(_probes(known), known, skip=1)
    table = [[int(flags.sum()), int((~flags).sum())] for flags in (found, chance)]
    excess = float(found.float().mean() - chance.float().mean())
    return excess > LEAST_SHARE and bool(fisher_exact(table, alternative="greater").pvalue < SIGNIFICANCE)


def _probes(sketches: Tensor) -> Tensor:
    return sketches[torch.randperm(len(sketches), generator=stream(0))[:PROBES]]
