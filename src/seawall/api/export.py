"""A model as one file that runs without seawall: ONNX, or a torch.export program."""

import contextlib
import copy
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol, runtime_checkable

import safetensors.torch
import torch
from torch import Tensor, nn

from seawall.data.images import ImageSet
from seawall.models.about import about
from seawall.models.adapter import CallOptions, adapted
from seawall.models.foreign import CLASSES_FILE
from seawall.models.outputs import Key
from seawall.models.surfaces import Classifier
from seawall.models.surgery import Plain
from seawall.runtime import storage
from seawall.runtime.errors import InputError, TrainingError, import_extra, look_up
from seawall.runtime.outputs import new_file
from seawall.runtime.progress import tell
from seawall.runtime.seeds import stream
from seawall.training.backbones import as_given

STATE_DICTS = ".pt", ".pth", ".safetensors"
CHECKED_BATCHES = 1, 13
# As a share of the largest score. An adaptive solver's own error is far above rounding.
TOLERANCE, ADAPTIVE_TOLERANCE = 1e-3, 5e-2

Writer = Callable[[torch.export.ExportedProgram, str], tuple[bytes, Classifier]]


@runtime_checkable
class _Unrolls(Protocol):
    """A layer whose solver must be swapped for plain steps before it can be exported."""

    @property
    def is_adaptive(self) -> bool: ...

    def unroll(self) -> None: ...


def export(model: nn.Module, out: storage.PathLike, *, output: Key = None) -> float:
    """Write a model as one file that runs without seawall, once a check shows that it gives the model's scores.

    Args:
        model: A model from `train` or `load`, which knows the size of its images.
        out: A new file, whose name ends in .onnx or .pt2. For a network that was trained from a backbone, .pt or
            .safetensors gives a state dict that the backbone's own class loads.
        output: The position or name of the scores, where the model returns several tensors.

    Returns:
        The largest difference between the file's scores and the model's that the check saw.
    """
    suffix = Path(out).suffix.lower()
    look_up("export format", suffix, WRITERS | dict.fromkeys(STATE_DICTS))
    with new_file(out) as write:
        content, difference = (
            (_state_dict(model, suffix), 0.0) if suffix in STATE_DICTS else _convert(model, WRITERS[suffix], output)
        )
        write(content)
    return difference


def _state_dict(model: nn.Module, suffix: str) -> bytes:
    network, record = as_given(model)
    steps = [f"enlarge each image to {record.enlarged_to}, bilinearly"] if record.enlarged_to else []
    if record.mean:
        steps.append(
            f"normalise by the mean {[round(v, 6) for v in record.mean]} and std {[round(v, 6) for v in record.std]}"
        )
    if steps:
        tell(f"The state dict is the network alone. Before it, {', and then '.join(steps)}.")
    weights = {name: value.detach().cpu().clone().contiguous() for name, value in network.state_dict().items()}
    if suffix == ".safetensors":
        return safetensors.torch.save(weights)
    torch.save(weights, file := io.BytesIO())
    return file.getvalue()


def _convert(model: nn.Module, write: Writer, output: Key) -> tuple[bytes, float]:
    """The file's content, and how far its scores are from the model's."""
    known = about(model)
    if known.shape is None:
        raise InputError("The model does not say what size its images are. Give a size when you open it.")
    plain = Plain(copy.deepcopy(model), output).cpu()
    batches = [_pictures(count, known.shape) for count in CHECKED_BATCHES]
    flows = [module for module in plain.modules() if isinstance(module, _Unrolls)]
    tolerance = ADAPTIVE_TOLERANCE if any(flow.is_adaptive for flow in flows) else TOLERANCE
    # The adapter checks that the model takes these images, and puts every module that it calls in eval mode.
    with adapted(plain, ImageSet(batches[-1], torch.zeros(len(batches[-1]))), CallOptions(scores="logits"), seed=0):
        expected = [plain(batch) for batch in batches]
        for flow in flows:
            flow.unroll()
        with _quietly():
            content, exported = write(_trace(plain, batches[-1][:2].clone()), json.dumps(known.class_names))
    difference = max(float((exported(x) - scores).abs().max()) for x, scores in zip(batches, expected, strict=True))
    if not difference <= tolerance * max(float(scores.abs().max()) for scores in expected):
        raise TrainingError(f"The exported scores differ from the model's by {difference:.3g}. Nothing was written.")
    return content, difference


def _trace(model: nn.Module, example: Tensor) -> torch.export.ExportedProgram:
    try:
        return torch.export.export(model, (example,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    except Exception as error:  # it raises many kinds, for code that it cannot follow
        raise InputError(f"torch.export cannot follow this model: {str(error).splitlines()[0]}") from error


def _pictures(count: int, shape: tuple[int, int, int]) -> Tensor:
    """Smooth patches, which a network tells apart better than it does noise."""
    coarse = torch.rand(count, shape[0], 6, 6, generator=stream(count))
    pictures: Tensor = nn.functional.interpolate(coarse, shape[1:], mode="bilinear")
    return pictures.contiguous()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporters talk of their own internals."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _without_paths(program: torch.export.ExportedProgram) -> None:
    """Stack traces would carry this machine's folder names into a shipped file."""
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)


def _as_program(program: torch.export.ExportedProgram, classes: str) -> tuple[bytes, Classifier]:
    file = io.BytesIO()
    _without_paths(program)
    torch.export.save(program, file, extra_files={CLASSES_FILE: classes})
    return file.getvalue(), torch.export.load(io.BytesIO(file.getvalue())).module()


def _as_onnx(program: torch.export.ExportedProgram, classes: str) -> tuple[bytes, Classifier]:
    runtime, _ = import_extra("onnxruntime"), import_extra("onnxscript")
    _without_paths(program)
    converted = torch.onnx.export(
        program, input_names=["pixels"], output_names=["scores"], dynamic_shapes=[{0: "batch"}], verbose=False
    )
    assert converted is not None
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()
    converted.model.metadata_props["classes"] = classes
    content = converted.model_proto.SerializeToString()
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda pixels: torch.from_numpy(session.run(None, {"pixels": pixels.numpy()})[0])


WRITERS: dict[str, Writer] = {".onnx": _as_onnx, ".pt2": _as_program}
