"""The audit against AutoAttack on a published network, at its own image size and with all its classes."""

import argparse

from measuring import machine, timed

import seawall


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", help="a folder of photos. Without labels, the model's own predictions are attacked")
    parser.add_argument("--model", default="timm:resnet18.a1_in1k")
    parser.add_argument("--eps", default="0.25/255", help="one that leaves about half standing")
    parser.add_argument("--n", type=int, default=100, help="how many photos to audit")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    model = seawall.load(options.model).to(options.device)

    def audit(n=options.n, **choices):
        return timed(lambda: seawall.audit(model, options.photos, options.eps, n=n, progress=False, **choices))

    print(machine())
    audit(n=1, effort="quick")  # the first audit pays for imports
    results = {"standard": audit(), "AutoAttack": audit(protocol="autoattack", proofs=False)}
    peer, peer_seconds = results["AutoAttack"]
    for name, (result, seconds) in results.items():
        print(
            f"{name}: {int(result.robust.sum())} of {result.images} stand, of which the peer broke "
            f"{int((result.robust & ~peer.robust).sum())}; {result.passes / result.images:,.0f} passes an image; "
            f"{seconds:.1f} s; {peer_seconds / seconds:.0f}x"
        )


if __name__ == "__main__":
    main()
