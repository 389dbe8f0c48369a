"""An ONNX file as a module. onnxruntime gives its scores, and a PyTorch copy the gradients that guide an attack."""

import hashlib
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from seawall.models.about import About
from seawall.models.libraries import Foreign
from seawall.models.score_format import probe_images
from seawall.runtime.errors import InputError, import_extra

INPUT_TYPES = {"tensor(float)": torch.float32, "tensor(float16)": torch.float16, "tensor(double)": torch.float64}
# Of the scores' spread: how closely the copy must follow the file. An int8 model's rounding moves it this much.
COPY_TOLERANCE = 0.05
PROBE_SHAPE = 3, 64, 64


class _Session:
    """It cannot be copied, and holds no state, so copies of a model share it."""

    def __init__(self, path: Path) -> None:
        runtime = import_extra("onnxruntime")
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        # Its idle threads would take the cores from torch's.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.inputs, self.outputs = self.session.get_inputs(), [one.name for one in self.session.get_outputs()]

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __call__(self, pixels: Tensor) -> list[Tensor]:
        outputs = self.session.run(None, {self.inputs[0].name: pixels.detach().cpu().contiguous().numpy()})
        return [torch.as_tensor(output).to(pixels.device) for output in outputs]


class OnnxModel(nn.Module):
    """Only a call that asks for a gradient runs the copy, so every verdict is onnxruntime's."""

    def __init__(self, session: _Session, digest: bytes) -> None:
        super().__init__()
        batch, *sides = session.inputs[0].shape
        self.session, self.input_type = session, INPUT_TYPES[session.inputs[0].type]
        self.fixed_batch = batch if isinstance(batch, int) and batch > 0 else None
        self.channels_last = sides[2] in (1, 3) and sides[0] not in (1, 3)
        sides = [sides[2], *sides[:2]] if self.channels_last else sides
        self.sides = [side if isinstance(side, int) and side > 0 else None for side in sides]
        self.copy: nn.Module | None = None
        # An audit knows a model by its tensors.
        self.register_buffer("digest", torch.tensor(list(digest), dtype=torch.uint8))

    def forward(self, pixels: Tensor) -> Tensor | dict[str, Tensor]:
        is_search = self.copy is not None and pixels.requires_grad and torch.is_grad_enabled()
        outputs = self.outputs(self.run_copy if is_search else self.session, pixels)
        return outputs[0] if len(outputs) == 1 else dict(zip(self.session.outputs, outputs, strict=True))

    def outputs(self, run: Callable[[Tensor], list[Tensor]], pixels: Tensor) -> list[Tensor]:
        given = (pixels.permute(0, 2, 3, 1) if self.channels_last else pixels).to(self.input_type)
        if not (size := self.fixed_batch):
            return run(given)
        padded = torch.cat([given, given[:1].expand(-len(given) % size, *given.shape[1:])])
        return [torch.cat(parts)[: len(given)] for parts in zip(*map(run, padded.split(size)), strict=True)]

    def run_copy(self, pixels: Tensor) -> list[Tensor]:
        assert self.copy is not None
        with warnings.catch_warnings(action="ignore"):  # the converter talks of torch's internals
            outputs = self.copy(pixels)
        return outputs if isinstance(outputs, list) else [outputs]


def open_onnx(path: Path) -> Foreign:
    onnx, converter = import_extra("onnx"), import_extra("onnx2pytorch")
    if not path.is_file():
        raise InputError(f"There is no model at {path}.")
    try:
        graph, session = onnx.load(path), _Session(path)
    except InputError:
        raise
    except Exception as error:  # both libraries have error types of their own
        raise InputError(f"onnxruntime cannot open {path}: {' '.join(str(error).split())[:400]}") from None
    if len(session.inputs) != 1 or len(session.inputs[0].shape) != 4 or session.inputs[0].type not in INPUT_TYPES:
        takes = "; ".join(f"{one.name} as {one.type} {one.shape}" for one in session.inputs)
        raise InputError(f"{path} must take one batch of float images, but it takes {takes}.")
    model, found = OnnxModel(session, hashlib.sha256(graph.SerializeToString()).digest()), []
    try:
        with warnings.catch_warnings(action="ignore"):
            model.copy = converter.ConvertModel(graph).eval()
        _require_alike(model)
    except Exception as error:  # the converter may fail in any way
        model.copy, reason = None, " ".join(str(error).split())[:200].rstrip(".")
        found.append(f"The ONNX file has no PyTorch copy to give gradients, so the search is far weaker: {reason}.")
    channels, height, width = model.sides
    shape = (channels, height, width) if channels and height and width else None
    return Foreign(model, About(shape=shape, class_names=_class_names(graph), warnings=tuple(found)))


@torch.no_grad()
def _require_alike(model: OnnxModel) -> None:
    assert model.copy is not None
    pixels, running = (
        probe_images(tuple(side or usual for side, usual in zip(model.sides, PROBE_SHAPE, strict=True)))[:3],
        [""],
    )
    hooks = [
        layer.register_forward_pre_hook(lambda *_, name=name: running.append(name.partition("_")[0]))
        for name, layer in model.copy.named_children()
    ]
    try:
        copied = model.outputs(model.run_copy, pixels)
    except Exception as error:
        raise ValueError(f"the operator {running[-1]} fails in the copy, with {error}") from error
    for hook in hooks:
        hook.remove()
    for ours, theirs in zip(copied, model.outputs(model.session, pixels), strict=True):
        if (
            theirs.is_floating_point()
            and not (ours - theirs).abs().max() <= COPY_TOLERANCE * (theirs.max() - theirs.min()) + 1e-6
        ):
            raise ValueError("the copy gives other scores than onnxruntime")


def _class_names(graph: Any) -> tuple[str, ...]:
    """As `seawall export` writes them."""
    try:
        names = json.loads(next((entry.value for entry in graph.metadata_props if entry.key == "classes"), "[]"))
    except ValueError:
        return ()
    return tuple(map(str, names)) if isinstance(names, list) else ()
