"""AutoAttack's standard version on the benchmark's cases. It is slow, so its survivors and passes are kept."""

import copy
import json
import math
import time
from pathlib import Path

import torch
from audit_costs import Cost
from audit_models import Case
from measuring import Counted
from pyautoattack import AutoAttack

from seawall.runtime.devices import full_precision
from seawall.runtime.storage import digest


def cache_path(case: Case, work: Path) -> Path:
    """The name depends on the weights, the images and the threat, and so is the same on every machine."""
    content = digest([case.x, case.y, *case.model.state_dict().values()])[:16]
    return work / "autoattack" / f"{content}-{case.norm}-{case.eps:.6g}.json"


def cached_autoattack(case: Case, work: Path, device: str) -> Cost:
    """It has no time, because one from another run or device could not be compared with the audit's."""
    path = cache_path(case, work)
    if not path.exists():
        cost = autoattack(case, device)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"case": case.key, "device": device, "robust": cost.robust, "passes": cost.passes}))
    kept = json.loads(path.read_text())
    return Cost(kept["robust"], kept["passes"], seconds=math.nan)


def autoattack(case: Case, device: str) -> Cost:
    stands, passes, seconds = run_bare(case.model, case.x, case.y, case.norm, case.eps, device)
    return Cost(int(stands.sum()), passes, seconds)


def run_bare(model, x, y, norm: str, eps: float, device: str):
    """Which images stand, the passes and the processor time, with none of seawall's probes and checks around it."""
    # Frozen weights spare it their gradients, which the audit spares itself.
    counted = Counted(copy.deepcopy(model)).to(device).eval().requires_grad_(False)
    attack = AutoAttack(counted, eps=eps, norm=norm.capitalize(), seed=0, device=device)
    # cuDNN refuses a backward pass through an RNN in eval mode.
    torch.backends.cudnn.enabled = not any(isinstance(part, torch.nn.RNNBase) for part in counted.modules())
    started = time.process_time()
    with full_precision():
        predicted = attack.run_standard_evaluation(x.to(device), y.to(device), batch_size=250)[1]
    return predicted.cpu() == y, counted.passes, time.process_time() - started
