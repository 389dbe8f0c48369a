"""Every feature, through Python and the command line, on a small input and on one ten times as large."""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow
import pyarrow.parquet
import torch
from measuring import Counted, command, machine, median_seconds, stepper, timed
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset
from torchvision import datasets, transforms

import seawall
from seawall.api.predict import predict
from seawall.data.images import from_arrays
from seawall.data.sources import load_test
from seawall.defences.catalogue import find_section, registry
from seawall.report.pages import audit_page
from seawall.report.tables import Table
from seawall.training.recipe import Task
from seawall.training.settings import threat_of

DATA, EPS = "fashion-mnist", 0.06
HEADER = "feature", "input", "Python, s", "floor or peer, s", "command, s", "command's peak, GB"
QUIET = {"progress": False}


def seconds(job):
    return timed(job)[1]


def row(feature, size, python=None, floor=None, line=None):
    whole, peak = command(*line) if line else (None, None)
    cells = [feature, size, *("" if value is None else f"{value:.3g}" for value in (python, floor, whole, peak))]
    print(" | ".join(cells), file=sys.stderr, flush=True)
    return cells


def bare(model, x, backward):
    """The seconds of one image's pass, with nothing around it."""
    x = x.contiguous(memory_format=torch.channels_last)

    def job():
        with torch.set_grad_enabled(backward):
            scores = model(x.requires_grad_(backward))
            if backward:
                torch.autograd.grad(scores.sum(), x)

    return median_seconds({"": job}, 5)[""] / len(x)


def beside_floor(model, x, attack):
    """An attack's seconds, and those of as many bare passes."""
    counted, batch = Counted(model.requires_grad_(False)), x[:64].clone()
    taken = seconds(partial(attack, counted))
    plain = counted.forwards - counted.backwards
    return taken, plain * bare(model, batch, False) + counted.backwards * bare(model, batch, True)


class Bench:
    def __init__(self, work):
        self.work, self.numbers, self.test = work, count(), load_test(DATA)
        self.run = work / "run"
        self.model = seawall.train("pgd-at", DATA, self.run, epochs=0.2, settings={"width": 0.5, "checks": 1}, **QUIET)

    def new(self, suffix=""):
        return self.work / f"{next(self.numbers)}{suffix}"

    def folders(self, images, size=None):
        folder = self.new()
        for index, (pixels, label) in enumerate(zip(images.pixels, images.labels.tolist(), strict=True)):
            (folder / str(label)).mkdir(parents=True, exist_ok=True)
            image = Image.fromarray(pixels[0].numpy())
            (image.resize(size).convert("RGB") if size else image).save(
                folder / f"{label}/{index}.{'jpg' if size else 'png'}"
            )
        return folder

    def startup(self):
        def run(*line):
            return median_seconds({"": partial(subprocess.run, [sys.executable, *line], capture_output=True)}, 3)[""]

        yield ["--help", "", "", f"{run('-c', 'import typer'):.2g}", f"{run('-m', 'seawall', '--help'):.2g}", ""]
        yield row(
            "codes",
            "10 classes, 64 bits",
            seconds(partial(seawall.design_code, 10, 64)),
            run("-c", "import torch"),
            ["codes", "--bits", 64],
        )
        yield row(
            "codes",
            "1,000 classes",
            seconds(partial(seawall.design_code, 1000, 64)),
            None,
            ["codes", "--classes", 1000, "--bits", 64],
        )

    def data(self):
        """The peer is torchvision's ImageFolder. The command is an audit at eps 0."""

        def peer(folder, side):
            steps = transforms.Resize(side), transforms.CenterCrop(side), transforms.PILToTensor()
            return seconds(lambda: list(DataLoader(datasets.ImageFolder(folder, transforms.Compose(steps)), 64)))

        for size in 1000, 10_000:
            images = self.test.subset(slice(size))
            folder, arrays, table = self.folders(images), self.new(".npz"), self.new(".parquet")
            np.savez_compressed(arrays, x=images.pixels.numpy(), y=images.labels.numpy())
            files = sorted(folder.glob("*/*"))
            columns = {
                "image": [{"bytes": f.read_bytes()} for f in files],
                "label": [int(f.parent.name) for f in files],
            }
            pyarrow.parquet.write_table(pyarrow.table(columns), table)
            floors = {folder: peer(folder, 28), arrays: seconds(lambda path=arrays: np.load(path)["x"]), table: None}
            for source, floor in floors.items():
                line = "audit", self.run, "--data", source, "--eps", 0, "--out", self.new()
                yield row(
                    f"read {source.suffix or 'PNG folders'}",
                    f"{size:,}",
                    seconds(partial(load_test, source)),
                    floor,
                    line,
                )
            loader = DataLoader(TensorDataset(images.pixels, images.labels), 64)
            yield row(
                "read a DataLoader", f"{size:,}", seconds(partial(load_test, loader)), seconds(partial(list, loader))
            )
            python = seconds(lambda at=folder: list(predict(self.model, [at])))
            floor = floors[folder] + size * bare(self.model, images.batch(slice(64))[0], False)
            yield row("predict", f"{size:,}", python, floor, ["predict", self.run, folder])
            photos = self.folders(images.subset(slice(size // 25)), (1600, 1200))
            yield row(
                "read 2-megapixel JPEGs at 224",
                f"{size // 25}",
                seconds(partial(load_test, photos, (3, 224, 224))),
                peer(photos, 224),
            )

    def steps(self):
        """The floor is the model's own forward and backward pass on one batch."""
        large = from_arrays(torch.rand(1000, 3, 32, 32), torch.arange(1000) % 100)
        photos = from_arrays(torch.rand(16, 3, 224, 224), torch.arange(16) % 2)
        cases = [(name, "28 pixels", self.test, {}) for name in registry().recipes]
        cases += [("ecoc", "64 bits, 100 classes", large, {"bits": 64}), ("trades", "224 pixels", photos, {})]
        for name, size, images, settings in cases:
            adversarial = {"eps": EPS} if threat_of(registry().recipe(name, Task()).objective) else {}
            step = stepper(name, images, settings | adversarial)
            x = images.batch(slice(step.batch_size))[0]
            times = median_seconds({"ours": step, "floor": lambda step=step, x=x: step.model(x).sum().backward()}, 3)
            yield row(f"step, {name}", size, *times.values())

    def attacks(self):
        """The floor is as many bare passes."""
        functions = {
            "fgsm": seawall.attacks.fgsm,
            "pgd": partial(seawall.attacks.pgd, steps=20),
            "apgd": partial(seawall.attacks.apgd, steps=20),
            "square": partial(seawall.attacks.square, queries=40),
            "carlini_wagner": lambda *given: seawall.attacks.carlini_wagner(*given[:3], steps=10, searches=2),
        }
        for name, function in functions.items():
            for size in 200, 2000:
                x, y = self.test.batch(slice(size))
                yield row(
                    name,
                    f"{size:,}",
                    *beside_floor(self.model, x, lambda model, f=function, x=x, y=y: f(model, x, y, EPS)),
                )

    def audits(self):
        for size in 1000, 10_000:
            images, out = self.test.subset(slice(size)), self.new()
            times = beside_floor(
                self.model, images.batch()[0], partial(seawall.audit, data=images, eps=EPS, effort="quick", **QUIET)
            )
            line = "audit", self.run, "--data", DATA, "--n", size, "--eps", EPS, "--effort", "quick", "--out", out
            yield row("audit, quick", f"{size:,}", *times, line)
            result = seawall.load_audit(out)
            python = seconds(partial(seawall.verify, result, self.model))
            yield row("verify", f"{size:,}", python, times[1], ["verify", out])
            yield row("report", f"{size:,}", seconds(partial(audit_page, result, find_section)))
            python = seconds(partial(seawall.compare, [result, result], self.new(), names=["a", "b"]))
            yield row(
                "compare",
                f"{size:,}",
                python,
                None,
                ["compare", out, out, "--name", "a", "--name", "b", "--out", self.new()],
            )
        for size, shape, classes in ("1,000 classes", (300, 3, 32, 32), 1000), ("224 pixels", (10, 3, 224, 224), 10):
            x, y = torch.rand(shape), torch.arange(shape[0]) * classes // shape[0]
            y[-1] = classes - 1
            model = stepper("simple", from_arrays(x, y), {"network": "cnn"}).model.eval()
            data = x, model(x).argmax(1)
            yield row(
                "audit, untrained CNN",
                size,
                *beside_floor(model, x, partial(seawall.audit, data=data, eps=1e-3, **QUIET)),
            )

    def share(self):
        """Here the floor is the time spent inside the model's forward and backward passes."""
        settings = {"network": "table5", "batch_size": 48, "attack_steps": 1, "step_size": 1.25, "checks": 1}
        model, inside = seawall.train("pgd-at", DATA, epochs=0.1, settings=settings, **QUIET), []

        def clocked(function):
            def call(*arguments, **named):
                output, taken = timed(partial(function, *arguments, **named))
                inside.append(taken)
                return output

            return call

        with (
            mock.patch.object(model, "forward", clocked(model.forward)),
            mock.patch("torch.autograd.grad", clocked(torch.autograd.grad)),
        ):
            taken = seconds(partial(seawall.audit, model, self.test.subset(slice(200)), EPS, **QUIET))
        yield row("audit, Table 5's network", "200", taken, sum(inside))

    def exports(self):
        for suffix in ".pt2", ".onnx":
            python = seconds(partial(seawall.export, self.model, self.new(suffix)))
            yield row(f"export {suffix}", "", python, None, ["export", self.run, "--out", self.new(suffix)])


def main():
    groups = "startup", "data", "steps", "attacks", "audits", "share", "exports"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=groups, default=groups)
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as work:
        bench = Bench(Path(work))
        print(Table(HEADER, [cells for group in options.only for cells in getattr(bench, group)()]).markdown())


if __name__ == "__main__":
    main()
