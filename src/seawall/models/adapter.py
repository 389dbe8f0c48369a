"""The model under audit, behind one plain interface."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from seawall.data.classes import with_classes
from seawall.data.images import ImageSet
from seawall.models.guard import ModelGuard
from seawall.models.outputs import Key, choose_scale, pick_scores
from seawall.models.surfaces import DescribesItself, OffersSurfaces, Scores, Surface
from seawall.nets.normalise import Normalise, PerChannel
from seawall.runtime.devices import Device, choose_device, within_memory
from seawall.runtime.errors import InputError, require_positive
from seawall.runtime.seeds import seeded

Model = Callable[..., Any]

# What one batch may keep for its backward pass. A CPU is fastest when that stays near its cache.
CPU_BATCH_BYTES = 24 * 2**20
CPU_MOST_BYTES = 768 * 2**20
GPU_BATCH_BYTES = 4 * 2**30
FIRST_LOOK, LONGER_LOOK = 16, 256
MOST_HALVINGS = 12
# The pixels that the rows of one engine run may hold. This keeps its working memory small and flat.
RUN_PIXELS = 2**19


@dataclass(frozen=True)
class CallOptions:
    """How to call a model."""

    mean: PerChannel | None = None
    std: PerChannel | None = None
    output: Key = None
    device: Device = None
    batch_size: int | None = None


@contextmanager
def adapted(model: Model, images: ImageSet, calling: CallOptions, seed: int) -> Iterator["ModelAdapter"]:
    """The model as a adapter. On leaving, the model and torch's global state are as they were."""
    with torch.inference_mode(False), torch.no_grad(), seeded(seed), ModelGuard() as guard:
        spread = torch.linspace(0, len(images) - 1, min(len(images), LONGER_LOOK)).long()
        yield ModelAdapter(model, images.batch(spread)[0], calling, guard)


class ModelAdapter:
    def __init__(self, model: Model, pixels: Tensor, calling: CallOptions, guard: ModelGuard) -> None:
        if not callable(model):
            raise InputError(f"The model must be a module or a function, not {type(model).__name__}.")
        if (calling.mean is None) != (calling.std is None):
            raise InputError("Give mean and std together.")
        wanted = None if calling.device is None else torch.empty(0, device=choose_device(calling.device)).device
        self.model, self.calling, self.guard = guard.take(model, wanted), calling, guard
        self.passes, self.halvings, self.sample = 0, 0, pixels
        self.device, self.dtype = wanted or torch.device("cpu"), pixels.dtype
        self.layout = torch.contiguous_format
        self.normalise = None
        if calling.mean is not None and calling.std is not None:
            self.normalise = Normalise(calling.mean, calling.std)

        self._first_call(pixels[:2])
        if self.normalise:
            self.normalise.to(self.device)
        self.batch_size = calling.batch_size or self._fit_batch(pixels[:2].to(self.device))
        require_positive(batch_size=self.batch_size)
        sample = pixels[:FIRST_LOOK].to(self.device)
        raw = self.batched(self.raw, sample)
        if raw.shape[1] == 1:
            raw = self.batched(self.raw, pixels.to(self.device))
        self.rescale = choose_scale(raw)
        self.first_scores = self.rescale(raw)
        self.classes = max(2, raw.shape[1])
        self.layout = self._fastest_layout(sample[:2], raw[:2])

    @property
    def rows_per_run(self) -> int:
        return max(self.batch_size, RUN_PIXELS * (1 if self.device.type == "cpu" else 64) // self.sample[0].numel())

    def match_labels(self, images: ImageSet) -> ImageSet:
        """The images, once their labels are sure to be this model's class numbers."""
        if images.from_folders:
            images = with_classes(images, tuple(map(str, range(self.classes))))
        if (highest := int(images.labels.max())) >= self.classes:
            raise InputError(f"Label {highest} is out of range: the model has {self.classes} classes.")
        return images

    def rounding_depth(self, scores: Tensor) -> float:
        """How far past the boundary a point must be, to stay misclassified in another batch."""
        spread = (scores.amax(1) - scores.amin(1)).nan_to_num(0, 0, 0)
        # A GPU's convolutions keep ten bits of a float32 by default.
        return max(1e-3 if self.device.type == "cuda" else 1e-5, torch.finfo(self.dtype).eps / 2) * float(
            spread.median()
        )

    def prepare(self, pixels: Tensor, layout: torch.memory_format | None = None) -> Tensor:
        """Always a copy: some models change their input."""
        if self.normalise:
            pixels = self.normalise(pixels)
        return pixels.to(self.dtype, copy=True, memory_format=layout or self.layout)

    def raw(self, pixels: Tensor, layout: torch.memory_format | None = None) -> Tensor:
        """The model's own scores."""
        self.passes += len(pixels) * (1 + pixels.requires_grad)
        return self._widen(pick_scores(self.model(self.prepare(pixels, layout)), len(pixels), self.calling.output))

    def scores(self, pixels: Tensor) -> Tensor:
        """Scores to search on: as logits, computed in the fastest layout."""
        return self.rescale(self.raw(pixels))

    def deployed(self, pixels: Tensor) -> Tensor:
        """Scores to judge by: the model is called just as its user would call it."""
        return self.batched(lambda batch: self.rescale(self.raw(batch, torch.contiguous_format)), pixels)

    def batched(self, function: Callable[[Tensor], Tensor], pixels: Tensor) -> Tensor:
        def run() -> Tensor:
            return torch.cat([function(batch) for batch in pixels.tensor_split(-(-len(pixels) // self.batch_size))])

        return within_memory(run, self.halve_batch)

    def halve_batch(self) -> bool:
        self.batch_size, self.halvings = max(1, self.batch_size // 2), self.halvings + 1
        return self.halvings <= MOST_HALVINGS

    def offered(self) -> dict[str, Surface]:
        """The surfaces that the model offers of its own accord."""

        def adapt(surface: Surface) -> Surface:
            def adapted(pixels: Tensor, labels: Tensor) -> Scores:
                self.passes += len(pixels) * (1 + pixels.requires_grad)
                guide, deployed = surface(self.prepare(pixels), labels)
                return Scores(self._widen(guide), self.rescale(self._widen(deployed)))

            return adapted

        surfaces = self.model.surfaces() if isinstance(self.model, OffersSurfaces) else {}
        return {name: adapt(surface) for name, surface in surfaces.items()}

    def describe(self, clean: Tensor, attacked: Tensor, labels: Tensor) -> dict[str, Any]:
        if not isinstance(self.model, DescribesItself):
            return {}
        self.passes += 2 * len(labels)
        clean, attacked = (self.prepare(pixels.to(self.device)) for pixels in (clean, attacked))
        return self.model.describe_defence(clean, attacked, labels.to(self.device))

    def companions(self, models: Sequence[Model]) -> list["ModelAdapter"]:
        """Other models for the same images, each called as this one is."""
        calling = CallOptions(self.calling.mean, self.calling.std, device=self.device)
        others = [ModelAdapter(model, self.sample, calling, self.guard.enter_context(ModelGuard())) for model in models]
        for other in others:
            if other.classes != self.classes:
                raise InputError(f"A surrogate has {other.classes} classes, but the model has {self.classes}.")
            self.batch_size = min(self.batch_size, other.batch_size)
        return others

    def _widen(self, scores: Tensor) -> Tensor:
        return scores.to(self.device, torch.promote_types(scores.dtype, torch.float32))

    def _first_call(self, pixels: Tensor) -> None:
        # A function's modules come to light only as it runs, so a first failure may just be the wrong dtype or device.
        for last_try in False, True:
            self._follow_weights()
            try:
                with self.guard.watching():
                    self.raw(pixels.to(self.device))
                return self._follow_weights()
            except InputError:
                raise
            except (RuntimeError, AssertionError, ValueError) as error:
                if last_try:
                    shape = " x ".join(map(str, pixels.shape[1:]))
                    raise InputError(f"The model failed on images of {shape}: {error}") from error
        return None

    def _follow_weights(self) -> None:
        if (weight := self.guard.first_weight()) is not None:
            self.device, self.dtype = weight.device, weight.dtype

    def _fit_batch(self, pixels: Tensor) -> int:
        kept: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            if tensor.requires_grad:
                kept[tensor.data_ptr()] = tensor.nbytes
            return tensor.detach()

        try:
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                self.raw(pixels.clone().requires_grad_())
        except Exception:  # a model without gradients may fail in any way here; the probes deal with that
            kept.clear()
        per_image = max(sum(kept.values()), 8 * pixels.nbytes) // len(pixels)
        if self.device.type != "cpu":
            return max(2, min(2048, GPU_BATCH_BYTES // per_image))
        return max(2, min(256, max(48, CPU_BATCH_BYTES // per_image), CPU_MOST_BYTES // per_image))

    def _fastest_layout(self, pixels: Tensor, expected: Tensor) -> torch.memory_format:
        try:
            with torch.enable_grad():
                tracked = pixels.clone().requires_grad_()
                scores = self.raw(tracked, torch.channels_last)
                torch.autograd.grad(scores.sum(), tracked)
        except Exception:  # for one, `view` refuses a channels-last tensor
            return torch.contiguous_format
        same = (scores - expected).abs().max() <= 1e-3 * expected.abs().max()
        return torch.channels_last if same else torch.contiguous_format
