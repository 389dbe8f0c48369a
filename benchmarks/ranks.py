"""Two single-thread ranks against one, and against one process with two threads."""

import tempfile
from pathlib import Path

from measuring import command, machine

import seawall
from seawall.training.runs import read_run

FORMS = {"one thread": (1, 1), "two ranks": (2, 2), "two threads": (2, 1)}
DATA = "--data", "fashion-mnist"
WIDE = "--set", "network=smooth-resnet", "--set", "batch_size=256"


def main():
    print(machine())
    with tempfile.TemporaryDirectory() as work:
        jobs = {
            "ecoc": ("train", "ecoc", *DATA, "--epochs", 0.2, "--set", "checks=1"),
            "pgd-at": ("train", "pgd-at", *DATA, "--epochs", 0.3, "--set", "checks=1"),
            "pgd-at, wide": ("train", "pgd-at", *DATA, "--epochs", 0.1, "--set", "checks=1", *WIDE),
            "audit": ("audit", Path(work, "pgd-at", "one thread"), *DATA, "--eps", 0.06, "--n", 1000),
        }
        for name, line in jobs.items():
            times = {}
            for form, (threads, ranks) in FORMS.items():
                out = Path(work, name, form)
                whole = command(*line, "--out", out, "--device", "cpu", "--devices", ranks, threads=threads)[0]
                times[form] = (seawall.load_audit if name == "audit" else read_run)(out).seconds
                ratio = times["one thread"] / times[form]
                print(f"{name}, {form}: {times[form]:.1f} s, {ratio:.2f}x; the whole command {whole:.1f} s", flush=True)


if __name__ == "__main__":
    main()
