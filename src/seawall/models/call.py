"""How to call a user's model: its device, its precision, and the order of its input's axes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from seawall.models.guard import ModelGuard
from seawall.models.outputs import Key, pick_scores
from seawall.models.scores import for_scale
from seawall.models.state import stateful_error
from seawall.nets.normalise import Normalise
from seawall.runtime.devices import with_float64
from seawall.runtime.errors import InputError
from seawall.runtime.seeds import seeded

Model = Callable[..., Any]
Placement = tuple[torch.device, torch.dtype]

# From (batch, channels, height, width) to the layout in which a user's arrays came.
LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "NCHW": lambda pixels: pixels,
    "NHWC": lambda pixels: pixels.permute(0, 2, 3, 1).contiguous(),
    "NHW": lambda pixels: pixels[:, 0],
}
# For messages: each one's axes, and the step that gives it.
OTHER_LAYOUTS = {
    "NHWC": ("are channels-last, as (count, height, width, channels)", "x.permute(0, 2, 3, 1)"),
    "NHW": ("have no channel axis, as (count, height, width)", "x[:, 0]"),
}


@dataclass
class PassCounter:
    """A pass takes one image forward or backward."""

    count: int = 0


@dataclass(frozen=True)
class ModelCall:
    """Maps pixels to the model's own scores, as one (batch, outputs) tensor of at least float32."""

    model: Model
    counter: PassCounter
    normalise: Normalise | None
    output: Key
    device: torch.device
    dtype: torch.dtype
    layout: str = "NCHW"

    @property
    def home(self) -> torch.device:
        """Where the pixels and the scores are kept between calls."""
        return with_float64(self.device)

    def prepare(self, pixels: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        """What the model is given. Always a copy: some models change their input."""
        if self.normalise:
            pixels = self.normalise(pixels)
        return LAYOUTS[self.layout](pixels.to(self.device, self.dtype, copy=True, memory_format=memory_format))

    def widen(self, scores: Tensor) -> Tensor:
        return scores.to(self.home, torch.promote_types(scores.dtype, torch.float32))

    def count(self, pixels: Tensor) -> None:
        self.counter.count += len(pixels) * (1 + pixels.requires_grad)

    def __call__(self, pixels: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        self.count(pixels)
        return self.widen(pick_scores(self.model(self.prepare(pixels, memory_format)), len(pixels), self.output))


def find_call(guess: ModelCall, layouts: Sequence[str], pixels: Tensor, guard: ModelGuard) -> tuple[ModelCall, bool]:
    """The first of these layouts that works, and whether the model takes several images at once."""
    errors: list[Exception] = []
    for count in dict.fromkeys((len(pixels), 1)):
        for layout in layouts:
            try:
                return _first_call(replace(guess, layout=layout), pixels[:count], guard), count > 1
            except Exception as error:  # libraries such as onnxruntime refuse an input with errors of their own
                errors.append(error)
        # The model ran, and what it returned was refused. Of the layouts, the user's own comes last.
        if refusals := [error for error in errors if isinstance(error, InputError)]:
            raise refusals[-1]
    if "does not require grad" in str(errors[0]):  # it began a backward pass, and found its weights frozen
        guard.reset()
        raise stateful_error([]) from errors[0]
    raise InputError(
        f"The model failed on images of {' x '.join(map(str, pixels.shape[1:]))}: {errors[0]}"
    ) from errors[0]


def _first_call(guess: ModelCall, pixels: Tensor, guard: ModelGuard) -> ModelCall:
    """A function's modules come to light only as it runs, so each try may bring new placements to try."""
    worked: set[Placement] = set()
    errors: dict[Placement, Exception] = {}
    while left := [one for one in _placements(guess, guard) if one not in errors]:
        call = replace(guess, device=left[0][0], dtype=left[0][1])
        if left[0] in worked:
            return call
        try:
            with guard.watching():
                call(pixels.to(call.home))
            worked.add(left[0])
        except Exception as error:
            errors[left[0]] = error
    raise errors[_of_weights(guess, guard)]


def _of_weights(guess: ModelCall, guard: ModelGuard) -> Placement:
    weight = guard.first_weight()
    return (guess.device, guess.dtype) if weight is None else (weight.device, weight.dtype)


def _placements(guess: ModelCall, guard: ModelGuard) -> list[Placement]:
    """Best first. The images keep their dtype where the model takes it: it may work on them before it rounds them."""
    device, dtype = _of_weights(guess, guard)
    return [(device, guess.dtype), (device, dtype), (guess.device, guess.dtype)]


def require_one_layout(call: ModelCall, given: str, pixels: Tensor) -> None:
    """Arrays in another layout are ambiguous for a model that runs on both, with different scores."""

    def scores(layout: str) -> Tensor:
        with seeded(0):
            return replace(call, layout=layout)(pixels).nan_to_num(0, 0, 0)

    try:
        as_given = scores(given)
    except Exception:
        return
    first, again = scores(call.layout), scores(call.layout)
    # A model may have a generator of its own, which no seed fixes.
    allowed = 1e-4 * for_scale(first).abs().max() + 10 * (first - again).abs().max()
    if as_given.shape != first.shape or (as_given - first).abs().max() > allowed:
        axes, step = OTHER_LAYOUTS[given]
        raise InputError(
            f"The images {axes}. The model runs both on that layout and on (count, channels, height, width), with "
            f"different scores. Pass the images in the second form and, if the model wants the first, let it begin "
            f"with {step}."
        )
