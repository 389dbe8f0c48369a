"""Each attack as a plain function: (model, images, labels, eps) to one perturbed image for each image.

Models, images and labels may take any form that `seawall.audit` accepts. The model is left as it was found.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seawall.attacks import losses, presets
from seawall.attacks.engine import Attack, Engine, Rows
from seawall.attacks.nearest_error import CarliniWagner
from seawall.data.images import from_arrays
from seawall.models.adapter import CallOptions, Model, ModelAdapter, adapted
from seawall.models.scores import without_class
from seawall.models.surfaces import own_surface
from seawall.runtime.errors import look_up, require_positive
from seawall.runtime.seeds import stream
from seawall.threats.catalogue import Eps, make_threat, parse_eps
from seawall.threats.threat import Threat

LOSSES = {"cross-entropy": losses.cross_entropy, "margin": losses.margin, "dlr": losses.dlr}


def fgsm(model: Model, images: Any, labels: Any, eps: Eps, norm: str = "linf") -> Tensor:
    """One full step up the cross-entropy (Goodfellow et al., 2014)."""
    return _attack(model, images, labels, make_threat(norm, eps), 0, _once(presets.FGSM))


def pgd(
    model: Model,
    images: Any,
    labels: Any,
    eps: Eps,
    norm: str = "linf",
    *,
    steps: int = 100,
    step_size: Eps | None = None,
    loss: str = "cross-entropy",
    seed: int = 0,
) -> Tensor:
    """Projected gradient ascent from a random start. `step_size` is in pixel units: eps / 4 by default."""
    require_positive(steps=steps)
    threat = make_threat(norm, eps)
    size = parse_eps(step_size) / threat.eps if step_size is not None and threat.eps else 0.25
    return _attack(model, images, labels, threat, seed, _once(presets.pgd(look_up("loss", loss, LOSSES), steps, size)))


def apgd(
    model: Model,
    images: Any,
    labels: Any,
    eps: Eps,
    norm: str = "linf",
    *,
    steps: int = 100,
    loss: str = "cross-entropy",
    targets: int = 0,
    seed: int = 0,
) -> Tensor:
    """Auto-PGD (Croce and Hein, 2020). With `targets`, it aims at that many of the nearest classes in turn."""
    require_positive(steps=steps)
    attack = presets.apgd(look_up("loss", loss, LOSSES), steps)

    def each_target(engine: Engine, adapter: ModelAdapter, rows: Rows) -> Tensor:
        point, gap = rows.origin.clone(), rows.origin.new_full((len(rows.origin),), torch.inf)
        rivals = without_class(adapter.deployed(rows.origin), rows.labels)
        for aims in rivals.topk(min(targets, adapter.classes - 1), dim=1).indices.T:
            live = (gap >= -engine.depth).nonzero()[:, 0]
            work = Rows(rows.origin[live], rows.labels[live], aims[live])
            found = engine.run(attack, own_surface(adapter.scores), work)
            closer = found.gap < gap[live]
            point[live[closer]], gap[live[closer]] = found.point[closer], found.gap[closer]
        return point

    return _attack(model, images, labels, make_threat(norm, eps), seed, each_target if targets > 0 else _once(attack))


def square(
    model: Model, images: Any, labels: Any, eps: Eps, norm: str = "linf", *, queries: int = 5000, seed: int = 0
) -> Tensor:
    """Square Attack (Andriushchenko et al., 2020). It reads scores, and needs no gradient."""
    require_positive(queries=queries)
    return _attack(model, images, labels, make_threat(norm, eps), seed, _once(presets.square(queries)))


def carlini_wagner(
    model: Model,
    images: Any,
    labels: Any,
    eps: Eps | None = None,
    *,
    steps: int = 1000,
    searches: int = 5,
    lr: float = 5e-3,
) -> Tensor:
    """The nearest error in L2 that the attack finds or, with `eps`, any within it. Other images come back unchanged."""
    attack, threat = CarliniWagner(steps, searches, lr), make_threat("l2", 0 if eps is None else eps)

    def bounded(engine: Engine, adapter: ModelAdapter, rows: Rows) -> Tensor:
        point = attack.run(engine, own_surface(adapter.scores), rows, threat.eps)
        return point if eps is None else threat.or_origin(rows.origin, point)

    return _attack(model, images, labels, threat, 0, bounded)


Method = Callable[[Engine, ModelAdapter, Rows], Tensor]


def _once(attack: Attack) -> Method:
    return lambda engine, adapter, rows: engine.run(attack, own_surface(adapter.scores), rows).point


def _attack(model: Model, images: Any, labels: Any, threat: Threat, seed: int, method: Method) -> Tensor:
    with torch.inference_mode(False):
        checked = from_arrays(images, labels)
    points = []
    with adapted(model, checked, CallOptions(), seed) as adapter:
        adapter.match_labels(checked)
        engine = Engine(threat, stream(seed), adapter.batch_size, adapter.rounding_depth(adapter.first_scores))
        for block in torch.arange(len(checked)).split(adapter.rows_per_run):
            rows = Rows(*(part.to(adapter.device) for part in checked.batch(block)))
            points.append(method(engine, adapter, rows).to(images.device if isinstance(images, Tensor) else "cpu"))
        return torch.cat(points)
