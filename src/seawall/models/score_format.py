"""What a model's scores mean. It is settled on fixed probe images, so that it never depends on the user's sample."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from seawall.models.call import ModelCall
from seawall.runtime.errors import InputError, look_up
from seawall.runtime.seeds import stream

KINDS = {"logits": False, "probabilities": True}
SQUASHING = {"sigmoid", "sigmoid_", "special_expit", "softmax"}


class AmbiguousScores(InputError):
    """A single score could be a logit or a probability."""


def probe_images(shape: tuple[int, ...]) -> Tensor:
    """Twelve images: noise, smooth patches and black, each with its negative."""
    generator = stream(0)
    noise = torch.rand(2, *shape, generator=generator)
    patches = functional.interpolate(torch.rand(3, shape[0], 4, 4, generator=generator), shape[1:], mode="bilinear")
    images = torch.cat([noise[:1], patches, noise[1:].round(), torch.zeros(1, *shape)])
    return torch.cat([images, 1 - images]).contiguous()


@dataclass(frozen=True)
class ScoreFormat:
    probabilities: bool

    def per_class(self, raw: Tensor) -> Tensor:
        """One column for each class, with no rounding that could change the winner."""
        if raw.shape[1] > 1:
            return raw
        return torch.cat([1 - raw if self.probabilities else torch.zeros_like(raw), raw], 1)

    def logits(self, scores: Tensor) -> Tensor:
        """Per-class scores on a scale that suits a search."""
        if not self.probabilities:
            return scores
        # The second term keeps the order, should the scores turn out not to be probabilities.
        return scores.clamp_min(torch.finfo(scores.dtype).tiny).log() + scores.clamp(max=0).detach() * 1e6


def find_format(call: ModelCall, probe: Tensor, raw: Tensor, given: str | None) -> ScoreFormat:
    """`raw` holds the model's scores on the probe images, and `probe` is one of those."""
    raw = raw[raw.isfinite().all(1)]
    bounded = bool(((raw >= 0) & (raw <= 1)).all())
    if given is not None:
        if look_up("kind of scores", given, KINDS) and (raw < 0).any():
            raise InputError(f"The model's scores reach {float(raw.min()):.3g}, so they are not probabilities.")
        return ScoreFormat(KINDS[given])
    if raw.shape[1] > 1:
        totals = raw.sum(1)
        summed = len(raw) > 1 and (raw >= 0).all() and torch.allclose(totals, totals[0], rtol=1e-2)
        # Logits with a large offset also have a sum that hardly varies, but none of them comes near 0.
        return ScoreFormat(bool(summed and (bounded or raw.min() < raw.mean() / 2)))
    if bounded and not _ends_in_sigmoid(call, probe):
        raise AmbiguousScores(
            "The model gives one score, which stays within [0, 1]. Is it a probability, with class 1 above 0.5, or a "
            'logit, with class 1 above 0? Pass scores="probabilities" or scores="logits" (--scores).'
        )
    return ScoreFormat(bounded)


class _Squashed(TorchFunctionMode):
    """Collects what each sigmoid or softmax returns."""

    def __init__(self) -> None:
        super().__init__()
        self.outputs: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "").partition(".")[0] in SQUASHING and result.numel() <= 2:
            self.outputs.append(result.flatten()[-1].clone())
        return result


def _ends_in_sigmoid(call: ModelCall, probe: Tensor) -> bool:
    with _Squashed() as seen:
        score = float(call(probe[None]))
    return any(float(output) == score for output in seen.outputs)


def find_precision(dtype: torch.dtype, raw: Tensor) -> float:
    """The relative rounding error of the scores. A model may compute in half precision and hand back float32."""
    varied = len(raw.unique()) > len(raw) / 2
    halves = [half for half in (torch.bfloat16, torch.float16) if varied and torch.equal(raw, raw.to(half).to(raw))]
    return max(torch.finfo(kind).eps for kind in (dtype, raw.dtype, *halves))
