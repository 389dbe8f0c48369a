"""How much of an ECOC ensemble's error correction can be proved: its bits one by one, against the decoded class."""

import argparse

import torch

import seawall
from seawall.data.sources import load_test
from seawall.defences.ecoc.codes import distances


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run of ecoc-certified, with one bit for each member")
    parser.add_argument("--data", default="fashion-mnist")
    parser.add_argument("--eps", default="0.06")
    parser.add_argument("--n", type=int, default=2000)
    options = parser.parse_args()

    model, (x, y) = seawall.load(options.run), load_test(options.data).sample(options.n, seed=0).batch()
    whole = seawall.audit(model, (x, y), options.eps, progress=False)
    bits = [
        seawall.audit(member, (x, (member.columns[y, 0] > 0).long()), options.eps, effort="quick", progress=False)
        for member in model.members
    ]
    unproved, broken = (torch.stack([~getattr(bit, name) for bit in bits]).sum(0) for name in ("certified", "robust"))
    correctable = distances(model.code).correctable
    shares = {
        "every bit is proved": unproved == 0,
        f"at most {correctable} bits are not proved": unproved <= correctable,
        "the class is proved": whole.certified,
        "the class is proved, though an attack flips a bit": whole.certified & (broken > 0),
        "the class is not broken": whole.robust,
    }
    for name, flags in shares.items():
        print(f"{name}: {flags.float().mean():.1%}")


if __name__ == "__main__":
    main()
