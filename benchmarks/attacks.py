"""Single attacks against their peers, and the audit against the ECOC paper's attacks."""

import tempfile
from functools import partial

import foolbox
import torch
from cleverhans.torch.attacks.projected_gradient_descent import projected_gradient_descent
from measuring import machine, timed

import seawall
from seawall.data.sources import load_test

DATA, EPS = "fashion-mnist", 0.06


def race(title, model, labels, jobs):
    """The peer comes first."""
    peer_seconds = None
    for name, job in jobs.items():
        points, seconds = timed(job)
        peer_seconds = peer_seconds or seconds
        left = int((model(points.detach()).argmax(1) == labels).sum())
        print(
            f"{title}, {name}: {left} of {len(labels)} left, {seconds:.1f} s, {peer_seconds / seconds:.2f}x", flush=True
        )


def against_cleverhans(title, model, x, y, steps):
    # These are PGD-es's steps and its stop, without the rest of an audit.
    ours = partial(seawall.attacks.pgd, model, x, y, EPS, steps=steps, step_size=EPS / 3)
    peer = partial(
        projected_gradient_descent, model, x, EPS, EPS / 3, steps, float("inf"), 0, 1, y, sanity_checks=False
    )
    race(f"PGD-es, {steps} steps, {title}", model, y, {"CleverHans": peer, "ours": ours})


def against_foolbox(title, model, x, y, steps=40):
    attack = foolbox.attacks.LinfPGD(rel_stepsize=0.25, steps=steps)
    jobs = {
        "Foolbox": lambda: attack(foolbox.PyTorchModel(model, (0, 1), "cpu"), x, y, epsilons=EPS)[1],
        "ours": partial(seawall.attacks.pgd, model, x, y, EPS, steps=steps),
    }
    race(f"PGD, {steps} steps, {title}", model, y, jobs)


def against_the_paper(model, x, y):
    theirs, ours = (
        seawall.audit(model, (x, y), EPS, protocol=name, progress=False) for name in ("ecoc-paper", "seawall")
    )
    best = min(round(share * len(y)) for name, share in theirs.alone().items() if "C&W" not in name)
    print(
        f"the paper's attacks on {len(y)} images: {best} left by the best, {int(theirs.robust.sum())} by all; "
        f"the audit: {int(ours.robust.sum())}, {theirs.passes / ours.passes:.0f}x in passes, "
        f"{theirs.seconds / ours.seconds:.0f}x in time"
    )


def main():
    print(machine())
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as work:
        train = partial(seawall.train, data=DATA, progress=False)
        # Frozen weights spare the peers their gradients.
        ecoc = train("ecoc-quick", out=f"{work}/ecoc", epochs=0.05).requires_grad_(False)
        narrow = train("ecoc", epochs=0.3, settings={"width": 0.25, "bits": 8}).requires_grad_(False)
        single = train("simple", epochs=0.2).requires_grad_(False)
        robust = train("pgd-at", epochs=0.3, settings={"checks": 1}).requires_grad_(False)
    test = load_test(DATA)
    for images, steps in (32, 200), (100, 40):
        against_cleverhans("Table 5's ECOC(16,1)", ecoc, *test.sample(images, 0).batch(), steps)
    for title, model in ("Table 5's network", single), ("a PGD-trained CNN", robust):
        against_foolbox(title, model, *test.sample(500, 0).batch())
    against_the_paper(narrow, *test.sample(50, 0).batch())


if __name__ == "__main__":
    main()
