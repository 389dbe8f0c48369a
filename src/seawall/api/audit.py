"""`seawall.audit`: from a model and some images to a figure that can be published."""

import math
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from seawall.api.sampling import choose_images, images_for, require_sample
from seawall.auditing.assembly import assemble_result
from seawall.auditing.checkpoints import SCRATCH_FILES, Checkpoints
from seawall.auditing.config import AuditConfig
from seawall.auditing.consistency import SUMMARY, TENSORS
from seawall.auditing.locations import Locations, locate, without_folders
from seawall.auditing.models import Models
from seawall.auditing.protocols.catalogue import PROTOCOLS, Protocol
from seawall.auditing.protocols.default import Seawall
from seawall.auditing.protocols.outside import OutsideAttack, name_attacks
from seawall.auditing.provenance import Provenance, take_provenance, weights_digest
from seawall.auditing.question import Class, Targets
from seawall.auditing.result import AuditResult
from seawall.auditing.search.effort import EFFORTS
from seawall.auditing.sharing import shareable
from seawall.auditing.stored import load_audit, write_result
from seawall.data.sources import Data
from seawall.defences.catalogue import find_section
from seawall.models.about import about
from seawall.models.adapter import CallOptions, Model, adapted
from seawall.models.behaviour import probe_behaviour, tolerance
from seawall.models.outputs import Key
from seawall.nets.normalise import PerChannel
from seawall.report import saved_images
from seawall.runtime import storage
from seawall.runtime.code_digest import code_digest
from seawall.runtime.devices import Device
from seawall.runtime.errors import InputError, look_up, require_positive, require_seconds, require_whole
from seawall.runtime.outputs import DraftFolder, draft_folder
from seawall.runtime.progress import tell
from seawall.runtime.ranks import together
from seawall.threats.catalogue import Eps, make_threat
from seawall.threats.threat import Threat

REPORT, IMAGES = "report.html", "images"


def audit(
    model: Model,
    data: Data,
    eps: Eps | Iterable[Eps] | None = None,
    norm: str = "linf",
    effort: str = "standard",
    seed: int = 0,
    *,
    out: storage.PathLike | None = None,
    save_images: bool = False,
    n: int | None = None,
    sample: int | str = 0,
    targets: Targets | None = None,
    reject: Class | None = None,
    classes: Iterable[Class] | None = None,
    split_of: storage.PathLike | None = None,
    minutes: float | None = None,
    prove: float | None = None,
    proofs: bool = True,
    surrogates: Sequence[Model] = (),
    attacks: Sequence[OutsideAttack] = (),
    protocol: str | Protocol = "seawall",
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    output: Key = None,
    scores: str | None = None,
    device: Device = None,
    batch_size: int | None = None,
    distributed: bool | None = None,
    progress: bool = True,
) -> AuditResult:
    """Attack a classifier, and count the images that it gets right whatever the attacks do within `eps`.

    With no `eps`, it finds each image's nearest counterexample, which gives that count at every eps.
    Where the model allows it, the audit also proves images robust, which gives a lower bound beside that count.

    Args:
        model: Maps (batch, channels, height, width) pixels in [0, 1] to class scores. It is left as it was found.
        data: A pair (images, labels), a Dataset, a DataLoader, a path or a data set's name.
        eps: The radius in pixel units, such as 0.03 or "8/255". Several values give an accuracy curve.
        norm: "linf", "l2", "l1" or "l0". L0 counts pixels, so all channels of one pixel count once.
        effort: "quick", "standard" or "thorough".
        seed: The seed of every random choice of the attacks.
        out: A folder for the result and its report. The same call again resumes the audit, or loads it. It holds
            perturbations and hashes, and of the images only those in the report's gallery.
        save_images: Also write the 8-bit counterexamples as PNG files, in the folder `images` inside `out`. Each
            smaller eps of a curve has a folder inside that.
        n: Audit a sample of this many images.
        sample: The seed of that sample, or "first" for the first `n` images.
        targets: Only these answers count as a break: a class, a dict from a label to a list of classes, or a tensor
            with one class for each image. A class is an index or a name. An image with no target is left out.
            The dict's key None stands for every label.
        reject: The class that means "don't know". It is no break under attack, but a clean image must get its label.
        classes: The classes that the model may answer with. Its other scores are ignored.
        split_of: A run's folder. Audit on the images that it held out, at its image size.
        minutes: Stop attacking after this long. The result is then labelled as cut short.
        prove: Search for a proof or a counterexample for at most this many seconds on each image that is still open.
            Several eps values share them. By default, only the cheap bounds run.
        proofs: With False, nothing is proved, and every image is attacked.
        surrogates: Other models for the same task, whose gradients may guide the attacks.
        attacks: Your own attacks, to run on the images that the protocol leaves standing. Each is called as
            `attack(model, images, labels, eps)`, with a module from pixels to logits, and returns one image for each.
        protocol: "seawall", "autoattack", "ecoc-paper" or "sodef-paper".
        mean: The mean that the model and the surrogates expect to be subtracted, as one number or one for each channel.
        std: The standard deviation that they expect to be divided by.
        output: The position or name of the scores, where the model returns several tensors.
        scores: "logits" or "probabilities". It is needed only for a single output that could be either.
        device: Run a copy of the model on this device. By default, it runs where it is.
        batch_size: The most images in one call of the model. By default, fitted to the model and the device.
        distributed: Share the images among the ranks. By default, under torchrun, unless you made the process group.
        progress: Show the progress on standard error.
    """
    look_up("effort", effort, EFFORTS)
    require_whole(seed=seed, n=n, batch_size=batch_size)
    require_positive(n=n, minutes=minutes, batch_size=batch_size)
    require_seconds(prove=prove)
    require_sample(sample)
    if prove and not proofs:
        raise InputError("prove gives time to proofs, but proofs are switched off. Leave one of the two out.")
    if save_images and out is None:
        raise InputError("save_images needs a folder. Give out as well.")
    deadline = time.monotonic() + 60 * (minutes or math.inf)
    with ExitStack() as stack:
        config = AuditConfig(
            threats=_threats(norm, 0 if eps is None else eps),
            bounded=eps is not None,
            protocol=look_up("protocol", protocol, PROTOCOLS) if isinstance(protocol, str) else protocol,
            effort=effort,
            seed=int(seed),
            attacks=name_attacks(_functions("attacks", attacks)),
            proofs=bool(proofs),
            prove=float(prove or 0),
            ranks=stack.enter_context(together(distributed)),
        )
        ranks, folder = config.ranks, None
        if out is not None:
            files = SUMMARY, TENSORS, REPORT, *SCRATCH_FILES
            folder = stack.enter_context(draft_folder(out, "audit", record=SUMMARY, files=files, ranks=ranks))
        with torch.inference_mode(False):
            images = images_for(model, data, split_of)
        if save_images:
            saved_images.require_png_channels(images.shape[0])

        options = CallOptions(mean=mean, std=std, output=output, device=device, batch_size=batch_size, scores=scores)
        adapter = stack.enter_context(adapted(model, images, options, seed))
        images, question, described = choose_images(
            adapter, images, data, n=n, sample=sample, targets=targets, reject=reject, classes=classes
        )
        models = Models(
            adapter,
            behaviour=probe_behaviour(adapter, images.batch(slice(3))[0].to(adapter.device)),
            surrogates=[adapter.for_model(other, "surrogate") for other in _functions("surrogates", surrogates)],
        )
        config = _fitted(replace(config, question=question), models)
        locations = locate(about(model), data, folder.destination) if folder else Locations()
        provenance = take_provenance(models, images, _settings(config, models, minutes), locations)
        if folder:
            ranks.decide(lambda: _require_same_audit(folder, provenance, tolerance(adapter, adapter.probe_scores)))
        if folder and folder.finished:
            if progress:
                tell(f"{out} already holds this audit.")
            result = replace(load_audit(folder.path), read_images=lambda: images.pixels)
        else:
            result = assemble_result(
                models, images, config, provenance, described, deadline=deadline, folder=folder, progress=progress
            )
            if folder:
                result = replace(shareable(result), folder=folder.destination)
                ranks.decide(lambda: _publish(result, folder))
        if folder and save_images:
            ranks.decide(lambda: saved_images.save_images(result, folder.destination / IMAGES, progress))
    return result


def _functions(name: str, given: Any) -> list[Any]:
    functions = [given] if callable(given) or isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if others := [one for one in functions if not callable(one)]:
        raise InputError(f"{name} takes a list of functions or modules, and not of {type(others[0]).__name__}.")
    return functions


def _threats(norm: str, eps: Eps | Iterable[Eps]) -> list[Threat]:
    several = isinstance(eps, Iterable) and not isinstance(eps, str) and getattr(eps, "ndim", 1) > 0
    values: list[Eps] = list(eps) if several else [eps]  # type: ignore[arg-type, list-item]
    if not values:
        raise InputError("Give at least one eps.")
    return sorted({make_threat(norm, value) for value in values}, key=lambda threat: threat.eps)


def _fitted(config: AuditConfig, models: Models) -> AuditConfig:
    """With the threat of an audit that has no eps. What the protocol or the model cannot answer is refused."""
    if not isinstance(config.protocol, Seawall) and not (config.bounded and config.question.is_plain):
        raise InputError(
            f"Use the default protocol: {config.protocol.name} needs an eps, and takes no targets, reject or classes."
        )
    if config.bounded:
        return config
    if models.behaviour.randomised:
        raise InputError("The model is randomised, so an image has no one distance from an error. Give an eps.")
    return replace(config, threats=[config.threats[0].whole_box(models.adapter.pixels)])


def _settings(config: AuditConfig, models: Models, minutes: float | None) -> dict[str, Any]:
    options, normalise = models.adapter.options, models.adapter.call.normalise
    return {
        "eps": [threat.eps for threat in reversed(config.threats)] if config.bounded else None,
        **config.question.as_settings(),
        "norm": config.threats[0].norm,
        "protocol": without_folders(repr(config.protocol)),
        "effort": config.effort,
        "seed": config.seed,
        "minutes": minutes,
        "proofs": config.proofs,
        "prove": config.prove,
        "surrogates": [weights_digest(surrogate) for surrogate in models.surrogates],
        "attacks": [code_digest(attack) for attack in config.attacks.values()],
        "mean": normalise and normalise.mean.flatten().tolist(),
        "std": normalise and normalise.std.flatten().tolist(),
        "output": options.output,
        "scores": options.scores,
        "layout": models.adapter.call.layout,
        "batch size": options.batch_size,
    }


def _require_same_audit(folder: DraftFolder, provenance: Provenance, tolerance: float) -> None:
    """A folder with another audit, finished or not, is refused."""
    checkpoints = Checkpoints(folder)
    stored = _finished_provenance(folder.path) if folder.finished else checkpoints.stored_provenance()
    if stored is None:
        checkpoints.begin(provenance)
    elif changes := ", ".join(provenance.differences(stored, tolerance)):
        raise InputError(
            f"{folder.path} holds another audit (it differs in: {changes}). Choose another folder, or remove it."
        )


def _finished_provenance(folder: Path) -> Provenance:
    result = load_audit(folder)
    if result.contradictions:
        raise InputError(
            f"The audit in {folder} has been edited. {result.contradictions[0]} Choose another folder, or remove it."
        )
    return result.provenance


def _publish(result: AuditResult, folder: DraftFolder) -> None:
    from seawall.report.pages import audit_page  # most audits write no report, and its libraries are slow to import

    write_result(result, folder)
    folder.write(REPORT, audit_page(result, find_section))
    folder.publish()
