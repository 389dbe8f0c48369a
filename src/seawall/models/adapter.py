"""A user's model behind one plain interface."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from seawall.data.classes import with_classes
from seawall.data.images import ImageSet
from seawall.models.about import about
from seawall.models.batching import fastest_memory_format, fit_batch_size
from seawall.models.call import Model as Model
from seawall.models.call import ModelCall, PassCounter, find_call, require_one_layout
from seawall.models.guard import ModelGuard
from seawall.models.outputs import Key
from seawall.models.score_format import find_format, find_precision, probe_images
from seawall.models.scores import for_scale
from seawall.models.state import stateful_error
from seawall.nets.normalise import Normalise, PerChannel
from seawall.runtime.devices import Device, choose_device, full_precision, within_memory
from seawall.runtime.errors import InputError
from seawall.runtime.seeds import seeded

MOST_HALVINGS = 12
# The pixels that the rows of one engine run may hold. This keeps its working memory small and flat.
RUN_PIXELS = 2**19
# A search's batch, where it has the choice. Smaller ones cost more time than they save passes.
FEWEST_ROWS, FEWEST_LARGE_ROWS = 12, 3


@dataclass(frozen=True)
class CallOptions:
    """What the user says of how to call a model."""

    mean: PerChannel | None = None
    std: PerChannel | None = None
    output: Key = None
    device: Device = None
    batch_size: int | None = None
    scores: str | None = None


@contextmanager
def adapted(model: Model, images: ImageSet, options: CallOptions, seed: int) -> Iterator[ModelAdapter]:
    """An adapter for images like these. On leaving, the model and the global random state are as they were."""
    with torch.inference_mode(False), torch.no_grad(), seeded(seed), ModelGuard() as guard:
        probes = probe_images(images.shape).to(images.batch(slice(1))[0].dtype)
        layouts = ["NCHW"] if about(model).shape else list(dict.fromkeys(("NCHW", images.given_as)))
        adapter = ModelAdapter(model, probes, layouts, options, guard, PassCounter())
        if adapter.call.layout != layouts[-1]:
            require_one_layout(adapter.call, layouts[-1], adapter.probes[: min(2, adapter.batch_size)])
        yield adapter


class ModelAdapter:
    """Only its pass counter and, when memory runs out, its batch size change once it is made."""

    def __init__(
        self,
        model: Model,
        probes: Tensor,
        layouts: Sequence[str],
        options: CallOptions,
        guard: ModelGuard,
        counter: PassCounter,
    ) -> None:
        if not callable(model):
            raise InputError(f"The model must be a module or a function, not {type(model).__name__}.")
        if (options.mean is None) != (options.std is None):
            raise InputError("Give mean and std together.")
        wanted = None if options.device is None else torch.empty(0, device=choose_device(options.device)).device
        self.model, self.options, self.guard, self.counter = guard.take(model, wanted), options, guard, counter
        normalise = None if options.mean is None or options.std is None else Normalise(options.mean, options.std)
        guess = ModelCall(self.model, counter, normalise, options.output, wanted or torch.device("cpu"), probes.dtype)
        self.call, takes_batches = find_call(guess, layouts, probes[: min(2, options.batch_size or 2)], guard)
        self.device, self.probes, self.halvings = self.call.home, probes.to(self.call.home), 0
        if normalise:
            normalise.to(self.device)
        self.batch_size = (options.batch_size or fit_batch_size(self.call, self.probes[:2])) if takes_batches else 1
        raw = self._score_probes()
        self.format = find_format(self.call, self.probes[0], raw, options.scores)
        weight = guard.first_weight()
        self.precision = find_precision(self.call.dtype if weight is None else weight.dtype, raw)
        self.probe_scores = self.format.per_class(raw)
        self.outputs, self.classes = raw.shape[1], self.probe_scores.shape[1]
        few = min(2, self.batch_size)
        self.memory_format = fastest_memory_format(self.call, self.probes[:few], raw[:few])

    @property
    def pixels(self) -> int:
        """The number of values in one image."""
        return self.probes[0].numel()

    @property
    def rows_per_run(self) -> int:
        return max(self.batch_size, RUN_PIXELS * (1 if self.device.type == "cpu" else 64) // self.pixels)

    @property
    def fewest_rows(self) -> int:
        """A few large images keep a CPU as busy as many small ones do."""
        if self.device.type != "cpu":
            return FEWEST_ROWS
        return min(FEWEST_ROWS, max(FEWEST_LARGE_ROWS, RUN_PIXELS // self.pixels))

    def match_labels(self, images: ImageSet) -> ImageSet:
        """The images, once their labels are sure to be this model's class numbers."""
        if images.from_folders:
            images = with_classes(images, tuple(map(str, range(self.classes))))
        if (highest := int(images.labels.max())) >= self.classes:
            raise InputError(f"Label {highest} is out of range: the model has {self.classes} classes.")
        return images

    def rounding_depth(self, scores: Tensor) -> float:
        """How far past the boundary a point must be, to stay misclassified in another batch."""
        scores = for_scale(scores)
        spread, size = (scores.amax(1) - scores.amin(1)).median(), scores.abs().amax(1).median()
        # A GPU's convolutions keep ten bits of a float32 by default, and the search leaves them so.
        share = max(1e-3 if self.device.type == "cuda" else 1e-5, self.precision / 2)
        return max(share * float(spread), torch.finfo(scores.dtype).eps / 2 * float(size))

    def raw(self, pixels: Tensor) -> Tensor:
        """The model's own scores, computed in the fastest memory format."""
        return self.call(pixels, self.memory_format)

    def rescale(self, raw: Tensor) -> Tensor:
        return self.format.logits(self.format.per_class(raw))

    def scores(self, pixels: Tensor) -> Tensor:
        """Scores to search on: logits, with one column for each class."""
        return self.rescale(self.raw(pixels))

    def deployed(self, pixels: Tensor) -> Tensor:
        """Scores to judge by: the model's own, called just as its user would call it, at full precision."""
        with full_precision():
            return self.format.per_class(self.batched(self.call, pixels))

    def batched(self, function: Callable[[Tensor], Tensor], pixels: Tensor) -> Tensor:
        def run() -> Tensor:
            return torch.cat([function(batch) for batch in pixels.tensor_split(-(-len(pixels) // self.batch_size))])

        return within_memory(run, self.halve_batch)

    def halve_batch(self) -> bool:
        self.batch_size, self.halvings = max(1, self.batch_size // 2), self.halvings + 1
        return self.halvings <= MOST_HALVINGS

    def for_model(self, model: Model, role: str) -> ModelAdapter:
        """An adapter for another model on the same images, which shares this one's pass counter."""
        options = replace(self.options, output=None, device=self.call.device, scores=None)
        layouts = list(dict.fromkeys((self.call.layout, "NCHW")))
        other = ModelAdapter(model, self.probes, layouts, options, self.guard.enter_context(ModelGuard()), self.counter)
        if other.classes != self.classes:
            raise InputError(f"A {role} has {other.classes} classes, but the model has {self.classes}.")
        return other

    def _score_probes(self) -> Tensor:
        try:
            with full_precision(), seeded(0):
                return self.batched(self.call, self.probes)
        except InputError:
            raise
        except (RuntimeError, AssertionError, ValueError, IndexError) as error:
            changed = self.guard.changes()
            self.guard.reset()
            if changed:
                raise stateful_error(changed) from error
            raise InputError(
                f"The model took 2 images at once, but failed on {min(self.batch_size, len(self.probes))}: {error}. It "
                "may keep state between calls, or need a fixed batch size."
            ) from error
