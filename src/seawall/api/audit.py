"""`seawall.audit`: from a model and some images to a figure that can be published."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cattrs
import torch

from seawall.auditing.protocols.catalogue import PROTOCOLS, Protocol
from seawall.auditing.provenance import Provenance, take_provenance, weights_digest
from seawall.auditing.result import RECORD, AuditResult, load_audit, write_result
from seawall.auditing.runner import AuditConfig, Auditor
from seawall.auditing.search.effort import EFFORTS
from seawall.auditing.statistics import paired_difference
from seawall.data.classes import with_classes
from seawall.data.images import ImageSet
from seawall.data.sources import Data, load_test
from seawall.defences.catalogue import find_section
from seawall.models.about import about
from seawall.models.adapter import CallOptions, Model, ModelAdapter, adapted
from seawall.models.outputs import Key
from seawall.models.surfaces import SitsOnBackbone
from seawall.nets.normalise import PerChannel
from seawall.runtime import storage
from seawall.runtime.devices import Device
from seawall.runtime.errors import InputError, look_up, require_positive, require_whole
from seawall.runtime.progress import progress_bar, tell
from seawall.runtime.ranks import together
from seawall.threats.catalogue import Eps, make_threat
from seawall.threats.threat import Threat
from seawall.training import runs

BEGUN = "begun.json"


def audit(
    model: Model,
    data: Data,
    eps: Eps | Iterable[Eps],
    norm: str = "linf",
    effort: str = "standard",
    seed: int = 0,
    *,
    out: storage.PathLike | None = None,
    n: int | None = None,
    split_of: storage.PathLike | None = None,
    minutes: float | None = None,
    surrogates: Sequence[Model] = (),
    protocol: str | Protocol = "seawall",
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    output: Key = None,
    device: Device = None,
    batch_size: int | None = None,
    distributed: bool | None = None,
    progress: bool = True,
) -> AuditResult:
    """Attack a classifier, and count the images that it gets right whatever the attacks do within `eps`.

    `model` maps (batch, channels, height, width) pixels in [0, 1] to class scores. It is left as it was found.

    Args:
        data: A pair (images, labels), a Dataset, a DataLoader, a path or a data set's name.
        eps: The radius in pixel units, such as 0.03 or "8/255". Several values give an accuracy curve.
        out: A folder for the result and its report. The same call again resumes the audit, or loads it.
        n: Audit a random sample of this many images.
        split_of: A run's folder. Audit on the images that it held out, at its image size.
        minutes: Stop attacking after this long. The result is then labelled as cut short.
        surrogates: Other models for the same task, whose gradients may guide the attacks.
        protocol: "seawall", "autoattack", "ecoc-paper" or "sodef-paper".
        mean, std: The normalisation that the model and the surrogates expect.
        output: The position or name of the scores, where the model returns several tensors.
        device: Run a copy of the model on this device. By default, it runs where it is.
        distributed: Share the images among the ranks. By default, under torchrun, unless you made the process group.
    """
    look_up("effort", effort, EFFORTS)
    require_whole(seed=seed, n=n, batch_size=batch_size)
    require_positive(n=n, minutes=minutes, batch_size=batch_size)
    deadline = time.monotonic() + 60 * (minutes or math.inf)
    attacks = look_up("protocol", protocol, PROTOCOLS) if isinstance(protocol, str) else protocol
    threats, folder = _threats(norm, eps), None if out is None else Path(out).expanduser()
    if folder and not (folder / RECORD).exists():
        storage.require_publishable(folder)
    with torch.inference_mode(False):
        images = _images_for(model, data, split_of).sample(n or 2**62, seed)

    calling = CallOptions(mean, std, output, device, batch_size)
    with together(distributed) as ranks, adapted(model, images, calling, seed) as adapter:
        images, config = adapter.match_labels(images), AuditConfig(threats, attacks, effort, int(seed), ranks)
        companions = adapter.companions([surrogates] if callable(surrogates) else surrogates)
        provenance = take_provenance(adapter, images, _settings(config, minutes, adapter, companions))
        if folder and ranks.decide(lambda: _open_folder(folder, provenance)):
            if progress:
                tell(f"{folder} already holds this audit.")
            return load_audit(folder)
        auditor = Auditor(adapter, companions, images, config)
        if (seen := about(model).seen) is not None and (known := int(seen.among(images).sum())) > len(images) / 20:
            words = f"{known} of the {len(images)} images were used in training, so new images may fare worse."
            auditor.account.record.find("seen", words)
        with progress_bar("Auditing", progress) as update:
            auditor.run(deadline, update, folder and storage.draft_of(folder))
        result = auditor.result(provenance)
        if metrics := about(model).metrics:
            result.details["training"] = metrics
        if isinstance(adapter.model, SitsOnBackbone) and config.protocol.name == "seawall":
            (backbone,) = adapter.companions([adapter.model.undefended()])
            result = _beside_backbone(result, Auditor(backbone, [], images, config), deadline, progress)
        if folder:
            ranks.decide(lambda: _publish(result, folder))
    return result


def _beside_backbone(result: AuditResult, auditor: Auditor, deadline: float, progress: bool) -> AuditResult:
    with progress_bar("Auditing the backbone alone", progress) as update:
        auditor.run(deadline, update)
    alone = auditor.result(result.provenance)
    summary, fields = alone.summary(), ("clean_accuracy", "robust_accuracy", "interval", "cut_short")
    gain, interval, real = paired_difference(result.robust, alone.robust)
    section = {name: summary[name] for name in fields} | {
        "gain": gain,
        "gain_interval": list(interval),
        "real": real,
    }
    totals = {"passes": result.passes + alone.passes, "seconds": result.seconds + alone.seconds}
    return replace(result, details=result.details | {"backbone": section}, **totals)  # type: ignore[arg-type]


def _threats(norm: str, eps: Eps | Iterable[Eps]) -> list[Threat]:
    several = isinstance(eps, Iterable) and not isinstance(eps, str) and getattr(eps, "ndim", 1) > 0
    values: list[Eps] = list(eps) if several else [eps]  # type: ignore[arg-type, list-item]
    if not values:
        raise InputError("Give at least one eps.")
    return sorted({make_threat(norm, value) for value in values}, key=lambda threat: -threat.eps)


def _images_for(model: Model, data: Data, split_of: storage.PathLike | None) -> ImageSet:
    """A model that seawall opened knows its image size and its class names; one that it trained, its images too."""
    known = about(model)
    shape, seen = known.shape, known.seen
    if split_of:
        shape, seen = runs.read_run(split_of).plan.inputs.shape, runs.read_seen(Path(split_of).expanduser())
    images = load_test(data, shape, seen)
    if known.plan and images.shape != known.shape:
        raise InputError(f"The model takes images of shape {known.shape}, but these have shape {images.shape}.")
    return with_classes(images, known.class_names, known.aliases) if known.class_names else images


def _settings(
    config: AuditConfig, minutes: float | None, adapter: ModelAdapter, companions: list[ModelAdapter]
) -> dict[str, Any]:
    normalise = adapter.normalise
    return {
        "eps": [threat.eps for threat in config.threats],
        "norm": config.threats[0].norm,
        "protocol": repr(config.protocol),
        "effort": config.effort,
        "seed": config.seed,
        "minutes": minutes,
        "surrogates": [weights_digest(companion) for companion in companions],
        "mean": normalise and normalise.mean.flatten().tolist(),
        "std": normalise and normalise.std.flatten().tolist(),
        "output": adapter.calling.output,
        "batch size": adapter.calling.batch_size,
    }


def _open_folder(folder: Path, provenance: Provenance) -> bool:
    """Whether the folder has this audit, finished. A folder with another audit, finished or not, is refused."""
    draft, finished = storage.draft_of(folder), (folder / RECORD).exists()
    if finished:
        place, stored = folder, load_audit(folder).provenance
    elif any(draft.glob("block-*")):
        place, stored = draft, cattrs.structure(storage.read_record("seawall-audit-begun", draft / BEGUN), Provenance)
    else:
        if not (draft / BEGUN).exists():
            storage.require_vacant(draft)
        storage.write_atomically(draft / BEGUN, storage.encode("seawall-audit-begun", cattrs.unstructure(provenance)))
        return False
    if changes := ", ".join(provenance.differences(stored)):
        raise InputError(
            f"{place} holds another audit (it differs in: {changes}). Choose another folder, or remove it."
        )
    return finished


def _publish(result: AuditResult, folder: Path) -> None:
    from seawall.report.pages import audit_page  # most audits write no report, and its libraries are slow to import

    draft = storage.draft_of(folder)
    write_result(result, draft)
    storage.write_atomically(draft / "report.html", audit_page(result, find_section))
    storage.publish(folder)
    for scaffold in folder / BEGUN, *folder.glob("block-*"):
        scaffold.unlink()
