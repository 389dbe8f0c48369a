"""Each attack as a plain function: (model, images, labels, eps) to one perturbed image for each image.

Models, images and labels may take any form that `seawall.audit` accepts. The model is left as it was found.
"""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from seawall.attacks import losses, presets
from seawall.attacks.engine import Attack, Engine, Loss, Outcome, Rows
from seawall.attacks.nearest_error import CarliniWagner
from seawall.data.images import from_arrays
from seawall.models.adapter import CallOptions, Model, ModelAdapter, adapted
from seawall.models.scores import without_class
from seawall.models.surfaces import own_surface
from seawall.runtime.errors import InputError, look_up, require_positive, require_whole
from seawall.runtime.seeds import stream
from seawall.threats.catalogue import Eps, make_threat, parse_eps
from seawall.threats.threat import Threat

LOSSES: dict[str, Loss] = {"cross-entropy": losses.cross_entropy, "margin": losses.margin, "dlr": losses.dlr}

Method = Callable[[Engine, ModelAdapter, Rows], Tensor]


def fgsm(model: Model, images: Any, labels: Any, eps: Eps, norm: str = "linf", *, scores: str | None = None) -> Tensor:
    """One full step up the cross-entropy (Goodfellow et al., 2014).

    Args:
        model: Maps (batch, channels, height, width) pixels in [0, 1] to class scores.
        images: The images to perturb.
        labels: Their true classes.
        eps: The radius in pixel units, such as 0.03 or "8/255".
        norm: "linf", "l2", "l1" or "l0".
        scores: "logits" or "probabilities", for a single output that could be either.
    """
    return _attack(model, images, labels, make_threat(norm, eps), _once(presets.FGSM), scores=scores)


def pgd(
    model: Model,
    images: Any,
    labels: Any,
    eps: Eps,
    norm: str = "linf",
    *,
    steps: int = 100,
    step_size: Eps | None = None,
    loss: str | Loss = "cross-entropy",
    seed: int = 0,
    scores: str | None = None,
) -> Tensor:
    """Projected gradient ascent from a random start (Madry et al., 2018).

    Args:
        model: Maps (batch, channels, height, width) pixels in [0, 1] to class scores.
        images: The images to perturb.
        labels: Their true classes.
        eps: The radius in pixel units, such as 0.03 or "8/255".
        norm: "linf", "l2", "l1" or "l0".
        steps: The most steps. An image stops at its first error.
        step_size: In pixel units. By default, eps / 4.
        loss: "cross-entropy", "margin" or "dlr", or a function `loss(scores, labels, targets)` that gives one value
            for each image, to be raised. `targets` is None in an untargeted attack.
        seed: The seed of the random start.
        scores: "logits" or "probabilities", for a single output that could be either.
    """
    _require_counts(steps=steps)
    threat = make_threat(norm, eps)
    size = parse_eps(step_size) / threat.eps if step_size is not None and threat.eps else 0.25
    return _attack(
        model, images, labels, threat, _once(presets.pgd(_loss(loss), steps, size)), seed=seed, scores=scores
    )


def apgd(
    model: Model,
    images: Any,
    labels: Any,
    eps: Eps,
    norm: str = "linf",
    *,
    steps: int = 100,
    loss: str | Loss = "cross-entropy",
    targets: int = 0,
    seed: int = 0,
    scores: str | None = None,
) -> Tensor:
    """Auto-PGD (Croce and Hein, 2020).

    Args:
        model: Maps (batch, channels, height, width) pixels in [0, 1] to class scores.
        images: The images to perturb.
        labels: Their true classes.
        eps: The radius in pixel units, such as 0.03 or "8/255".
        norm: "linf", "l2", "l1" or "l0".
        steps: The most steps for each target.
        loss: "cross-entropy", "margin" or "dlr", or a function `loss(scores, labels, targets)` that gives one value
            for each image, to be raised. `targets` is None in an untargeted attack.
        targets: How many of the nearest classes to aim at in turn. With 0, the attack is untargeted.
        seed: The seed of the random start.
        scores: "logits" or "probabilities", for a single output that could be either.
    """
    _require_counts(steps=steps)
    if not isinstance(targets, Integral) or targets < 0:
        given = targets if isinstance(targets, Integral) else f"a {type(targets).__name__}"
        raise InputError(f"targets is how many of the nearest classes to aim at, such as 9, and not {given}.")
    attack = presets.apgd(_loss(loss), steps)

    def each_target(engine: Engine, adapter: ModelAdapter, rows: Rows) -> Tensor:
        best, rivals = Outcome.unattacked(rows.origin), without_class(adapter.deployed(rows.origin), rows.labels)
        for aims in rivals.topk(min(targets, adapter.classes - 1), dim=1).indices.T:
            live = (best.gap >= -engine.depth).nonzero()[:, 0]
            found = engine.run(
                attack, own_surface(adapter.scores), Rows(rows.origin[live], rows.labels[live], aims[live])
            )
            closer = found.gap < best.gap[live]
            best.point[live[closer]], best.gap[live[closer]] = found.point[closer], found.gap[closer]
        return best.point

    method = each_target if targets else _once(attack)
    return _attack(model, images, labels, make_threat(norm, eps), method, seed=seed, scores=scores)


def square(
    model: Model,
    images: Any,
    labels: Any,
    eps: Eps,
    norm: str = "linf",
    *,
    queries: int = 5000,
    seed: int = 0,
    scores: str | None = None,
) -> Tensor:
    """Square Attack (Andriushchenko et al., 2020). It reads scores, and needs no gradient.

    Args:
        model: Maps (batch, channels, height, width) pixels in [0, 1] to class scores.
        images: The images to perturb.
        labels: Their true classes.
        eps: The radius in pixel units, such as 0.03 or "8/255".
        norm: "linf", "l2", "l1" or "l0".
        queries: The most forward passes for each image.
        seed: The seed of the random search.
        scores: "logits" or "probabilities", for a single output that could be either.
    """
    _require_counts(queries=queries)
    threat, method = make_threat(norm, eps), _once(presets.square(queries))
    return _attack(model, images, labels, threat, method, seed=seed, scores=scores, needs_gradient=False)


def carlini_wagner(
    model: Model,
    images: Any,
    labels: Any,
    eps: Eps | None = None,
    *,
    steps: int = 1000,
    searches: int = 5,
    lr: float = 5e-3,
    scores: str | None = None,
) -> Tensor:
    """The nearest error in L2 that the attack finds (Carlini and Wagner, 2017). Other images come back unchanged.

    Args:
        model: Maps (batch, channels, height, width) pixels in [0, 1] to class scores.
        images: The images to perturb.
        labels: Their true classes.
        eps: If given, any error within this L2 distance will do, and no other is returned.
        steps: Adam's steps for each value of the constant that weighs the margin against the distance.
        searches: How many values of that constant to try.
        lr: Adam's learning rate.
        scores: "logits" or "probabilities", for a single output that could be either.
    """
    attack, threat = CarliniWagner(steps, searches, lr), make_threat("l2", 0 if eps is None else eps)

    def bounded(engine: Engine, adapter: ModelAdapter, rows: Rows) -> Tensor:
        point = attack.run(engine, own_surface(adapter.scores), rows, threat.eps)
        return point if eps is None else threat.or_origin(rows.origin, threat.mend_rounding(rows.origin, point))

    return _attack(model, images, labels, threat, bounded, scores=scores)


def _require_counts(**values: int) -> None:
    require_whole(**values)
    require_positive(**values)


def _loss(loss: str | Loss) -> Loss:
    return loss if callable(loss) else look_up("loss", loss, LOSSES)


def _once(attack: Attack) -> Method:
    return lambda engine, adapter, rows: engine.run(attack, own_surface(adapter.scores), rows).point


def _attack(
    model: Model,
    images: Any,
    labels: Any,
    threat: Threat,
    method: Method,
    *,
    scores: str | None,
    seed: int = 0,
    needs_gradient: bool = True,
) -> Tensor:
    with torch.inference_mode(False):
        checked = from_arrays(images, labels)
    points = []
    with adapted(model, checked, CallOptions(scores=scores), seed) as adapter:
        adapter.match_labels(checked)
        if needs_gradient:
            _require_gradient(adapter, checked.batch(slice(2))[0].to(adapter.device))
        depth = adapter.rounding_depth(adapter.format.logits(adapter.probe_scores))
        engine = Engine(threat, stream(seed), adapter.batch_size, depth)
        for block in torch.arange(len(checked)).split(adapter.rows_per_run):
            origin, classes = (part.to(adapter.device) for part in checked.batch(block))
            rows = Rows(origin, classes)
            point = threat.mend_rounding(rows.origin, method(engine, adapter, rows))
            points.append(point.to(images.device if isinstance(images, Tensor) else "cpu"))
        return torch.cat(points)


def _require_gradient(adapter: ModelAdapter, images: Tensor) -> None:
    cause = "it is zero"
    for pixels in torch.cat([adapter.probes[:2], images]).split(1):
        try:
            with torch.enable_grad():
                tracked = pixels.clone().requires_grad_()
                scores = adapter.scores(tracked)
                (gradient,) = torch.autograd.grad(scores.topk(2).values.diff().sum() + 0 * tracked.sum(), tracked)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError) as error:
            cause = f"asking for it fails: {error}"
            break
        if gradient.nan_to_num(0).any():
            return
    raise InputError(
        f"This attack follows the model's gradient, but {cause.rstrip('.')}. Use attacks.square, which needs none, or "
        "seawall.audit, which finds a way round."
    )
