"""Whether a GPU agrees with the CPU, and its speed against plain float32 loops. Needs no download."""

import argparse
import copy
from functools import partial

import torch
from measuring import median_seconds, stepper, timed
from paper_form import AS_THE_PAPER, AS_THE_PAPERS_INDADVT, PaperForm

import seawall
from seawall.data.images import from_arrays
from seawall.data.sources import load_test

EPS = 0.06


def agreement(device, epochs, images):
    x, y = load_test("sample").sample(images, seed=0).batch()
    for recipe in "ecoc-indadvt", "trades", "sodef":
        model = seawall.train(recipe, "sample", epochs=epochs, device=device, progress=False)
        with torch.no_grad():
            scores = model(x)
            difference = (copy.deepcopy(model).to(device)(x.to(device)).cpu() - scores).abs().max() / scores.abs().max()
        there, here = (seawall.audit(model, (x, y), EPS, device=place, progress=False) for place in (device, "cpu"))
        print(
            f"{recipe}: clean {here.clean_accuracy:.1%}; scores differ by {difference:.0e} of the largest; robust "
            f"{there.robust_accuracy:.1%} on {device}, {here.robust_accuracy:.1%} on the CPU",
            flush=True,
        )
        assert difference < 1e-2
        assert abs(there.robust_accuracy - here.robust_accuracy) <= 0.02


def steps(device, repeats, rounds):
    """Table 5's network for CIFAR-10, on random images."""
    images = from_arrays(torch.randint(256, (2000, 3, 32, 32), dtype=torch.uint8), torch.arange(2000) % 10)
    x, y = (part.to(device) for part in images.batch(slice(100)))
    plain = PaperForm(seawall.design_code(10, 16).to(device), channels=3).to(device)

    def several(step):
        for _ in range(repeats):
            step()
        x.sum().item()  # waits for the device

    for name, baseline, ours in (
        ("ECOC(16,1)", partial(plain.step, x, y), stepper("ecoc", images, AS_THE_PAPER, device=device)),
        (
            "IndAdvT",
            partial(plain.indadvt_step, x, y, EPS, 2),
            stepper("ecoc-indadvt", images, AS_THE_PAPERS_INDADVT, device=device),
        ),
    ):
        theirs, mine = median_seconds(
            {"plain": partial(several, baseline), "ours": partial(several, ours)}, rounds
        ).values()
        print(f"{name} step: {theirs / repeats:.3g} s plain, {mine / repeats:.3g} s ours, {theirs / mine:.1f}x")


def audit(device, epochs, images):
    model = seawall.train(
        "pgd-at", "sample", epochs=epochs, settings={"network": "resnet"}, device=device, progress=False
    )
    run = partial(seawall.audit, model.to(device), "sample", EPS, n=images, progress=False)
    (ours, mine), (peer, theirs) = timed(run), timed(partial(run, protocol="autoattack"))
    print(f"AutoAttack: our {ours.robust_accuracy:.1%} against their {peer.robust_accuracy:.1%}, {theirs / mine:.0f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--smoke", action="store_true", help="the least work that runs every line")
    options = parser.parse_args()
    device, smoke = options.device, options.smoke
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name(device) if 'cuda' in device else device}")
    agreement(device, epochs=0.02 if smoke else 5, images=2 if smoke else 100)
    steps(device, repeats=1 if smoke else 10, rounds=1 if smoke else 5)
    audit(device, epochs=0.02 if smoke else 10, images=1 if smoke else 500)


if __name__ == "__main__":
    main()
