"""The audit against AutoAttack on a published network, at its own image size and with all its classes."""

import argparse
import time

from audit_autoattack import run_bare
from measuring import machine

import seawall
from seawall.data.images import from_arrays


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", help="a folder of photos. Without labels, the model's own predictions are attacked")
    parser.add_argument("--model", default="timm:resnet18.a1_in1k")
    parser.add_argument("--eps", default="0.125/255", help="one that leaves about half standing")
    parser.add_argument("--n", type=int, default=100, help="how many photos to audit")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    model = seawall.load(options.model).to(options.device)

    def audit(n=options.n, **choices):
        started = time.process_time()
        result = seawall.audit(model, options.photos, options.eps, n=n, progress=False, **choices)
        return result, time.process_time() - started

    def show(name, stands, passes, seconds):
        print(f"{name}: {int(stands.sum())} of {len(stands)} stand; {passes:,} passes; {seconds:.1f} s", flush=True)

    print(machine())
    audit(n=1, effort="quick")  # the first audit pays for imports
    ours, our_seconds = audit()
    show("standard", ours.robust, ours.passes, our_seconds)
    x, y = from_arrays(ours.original, ours.labels).batch()
    stands, passes, seconds = run_bare(model, x, y, ours.norm, ours.eps, options.device)
    show("AutoAttack", stands, passes, seconds)
    print(
        f"{passes / ours.passes:.0f} times fewer passes, and {seconds / our_seconds:.0f} times less time. "
        f"AutoAttack broke {int((ours.robust & ~stands).sum())} of the audit's survivors."
    )


if __name__ == "__main__":
    main()
