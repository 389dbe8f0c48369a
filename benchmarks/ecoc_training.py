"""ECOC(16,1) on Fashion-MNIST against the paper's form: one step, the time to 85.2%, and peak memory."""

import tempfile
from functools import partial
from pathlib import Path

import torch
from measuring import command, machine, median_seconds, stepper
from paper_form import AS_THE_PAPER, AS_THE_PAPERS_INDADVT, PaperForm

import seawall
from seawall.data.sources import load_test, load_training

DATA, PAPER_STEPS, EPS = "fashion-mnist", 36_000, 0.06
ROUNDS = 5


def main():
    print(machine())
    with tempfile.TemporaryDirectory() as work:
        seconds, peak = command("train", "ecoc-quick", "--data", DATA, "--out", Path(work, "quick"))
        model = seawall.load(Path(work, "quick"))
        short = "train", "ecoc-quick", "--data", "sample", "--epochs", 0.05, "--set", "batch_size=100"
        peaks = {bits: command(*short, "--set", f"bits={bits}", "--out", Path(work, str(bits)))[1] for bits in (8, 64)}

    images = load_training(DATA)[0]
    pixels, labels = images.batch(slice(100))
    plain = PaperForm(model.code)
    trained = model.state_dict()
    jobs = {
        "baseline": partial(plain.step, pixels, labels),
        "new weights": stepper("ecoc", images, AS_THE_PAPER),
        "trained weights": stepper("ecoc", images, AS_THE_PAPER, trained),
        "IndAdvT baseline": partial(plain.indadvt_step, pixels, labels, EPS, 2),
        "IndAdvT, new weights": stepper("ecoc-indadvt", images, AS_THE_PAPERS_INDADVT),
        "IndAdvT, trained weights": stepper("ecoc-indadvt", images, AS_THE_PAPERS_INDADVT, trained),
    }
    times = median_seconds(jobs, ROUNDS)
    for name, taken in times.items():
        baseline = times["IndAdvT baseline" if "IndAdvT" in name else "baseline"]
        print(f"step, {name}: {taken:.2f} s, {baseline / taken:.2f}x")

    test, labels = load_test(DATA).batch()
    with torch.no_grad():
        accuracy = (torch.cat([model(batch) for batch in test.split(50)]).argmax(1) == labels).float().mean()
    ratio = PAPER_STEPS * times["baseline"] / seconds
    print(f"ecoc-quick: {accuracy:.2%} on the test set in {seconds:.0f} s, {ratio:.0f}x sooner; peak {peak:.2f} GB")
    print("peak memory:", ", ".join(f"{gigabytes:.2f} GB with {bits} members" for bits, gigabytes in peaks.items()))


if __name__ == "__main__":
    main()
