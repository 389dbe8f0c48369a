"""The batch size and the memory format at which a model runs fastest."""

import torch
from torch import Tensor

from seawall.models.call import ModelCall

# What one batch may keep for its backward pass. A CPU is fastest when that stays near its cache.
CPU_BATCH_BYTES = 24 * 2**20
CPU_MOST_BYTES = 768 * 2**20
GPU_BATCH_BYTES = 4 * 2**30


def fit_batch_size(call: ModelCall, pixels: Tensor) -> int:
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            kept[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            call(pixels.clone().requires_grad_())
    except Exception:  # a model without gradients may fail in any way here; the probes deal with that
        kept.clear()
    per_image = max(sum(kept.values()), 8 * pixels.nbytes) // len(pixels)
    if call.device.type != "cpu":
        return max(2, min(2048, GPU_BATCH_BYTES // per_image))
    # The engine holds a dozen copies of each row, which counts where the images are large and the model is small.
    most = CPU_MOST_BYTES // (per_image + 12 * pixels[0].nbytes)
    return max(2, min(256, max(48, CPU_BATCH_BYTES // per_image), most))


def fastest_memory_format(call: ModelCall, pixels: Tensor, expected: Tensor) -> torch.memory_format:
    try:
        with torch.enable_grad():
            tracked = pixels.clone().requires_grad_()
            scores = call(tracked, torch.channels_last)
            torch.autograd.grad(scores.sum(), tracked)
    except Exception:  # for one, `view` refuses a channels-last tensor
        return torch.contiguous_format
    # Against their spread, since an offset common to all scores would hide any difference.
    scale = (expected - expected.mean()).abs().max()
    return torch.channels_last if (scores - expected).abs().max() <= 1e-3 * scale else torch.contiguous_format
