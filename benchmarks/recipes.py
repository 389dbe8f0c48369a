"""Each recipe on Fashion-MNIST: audited accuracy against training time. Finished runs and audits are reused."""

import argparse
from pathlib import Path

import torch
from measuring import machine

import seawall
from seawall.report import plots, wording
from seawall.report.tables import Table
from seawall.runtime import storage
from seawall.training.runs import read_run

DATA, EPS, IMAGES = "fashion-mnist", 0.06, 1000
# A row's name, its recipe, and its options. Those with epochs are shorter than their default.
ROWS = {
    "ecoc": ("ecoc", {}),
    "ecoc-indadvt": ("ecoc-indadvt", {}),
    "trades": ("trades", {}),
    "pgd-at": ("pgd-at", {}),
    "certified": ("certified", {}),
    "certified short": ("certified", {"epochs": 11}),  # about as long as ecoc-certified takes
    "ecoc-certified": ("ecoc-certified", {}),
    "sodef": ("sodef", {}),
    "sodef on trades": ("sodef", {"backbone": "trades"}),
    "odenet": ("odenet", {"epochs": 2}),
    "tisode": ("tisode", {"epochs": 2}),
    "ecoc-quick": ("ecoc-quick", {}),
    "ecoc-regadvt": ("ecoc-regadvt", {"epochs": 1}),
    "simple": ("simple", {"epochs": 1}),
    "ensemble": ("ensemble", {"epochs": 0.3}),
}
# The full-width ensembles are slow to attack. The recommended recipes get the whole test set.
OTHER_SIZES = {"ecoc-quick": 200, "ensemble": 200} | {
    name: 10_000 for name in ROWS if name == "trades" or "certified" in name
}


def train(name, work):
    recipe, options = ROWS[name]
    folder, seconds = work / "runs" / name.replace(" ", "-"), 0
    if backbone := options.get("backbone"):
        options, seconds = options | {"backbone": work / "runs" / backbone}, train(backbone, work)[1]
    model = seawall.train(recipe, DATA, folder, **options)
    return model, seconds + read_run(folder).seconds


def measure(name, work):
    model, seconds = train(name, work)
    folder = work / "audits" / name.replace(" ", "-")
    result = seawall.audit(model, DATA, EPS, n=OTHER_SIZES.get(name, IMAGES), out=folder)
    return result, seconds, seawall.audit(model, DATA, 0, progress=False).clean_accuracy


def draw(measured):
    figure, (axes,) = plots.canvas(note=f"Fashion-MNIST, Linf {EPS}; CPU threads: {torch.get_num_threads()}")
    figure.set_size_inches(7.5, 4.2)
    handles = []
    for index, (result, seconds, _) in enumerate(measured.values()):
        accuracy, (low, high) = result.robust_accuracy, result.interval
        look = {"color": plots.style(index)["color"], "marker": "os"[index // len(plots.COLOURS)]}
        handles.append(
            axes.errorbar(
                seconds / 60,
                100 * accuracy,
                [[100 * (accuracy - low)], [100 * (high - accuracy)]],
                linestyle="",
                **look,
            )
        )
    axes.set(xlabel="training time, minutes", ylabel="audited robust accuracy, %", xscale="log", ylim=(0, 100))
    axes.xaxis.set_major_formatter("{x:g}")
    plots.legend(axes, handles, list(measured), loc="center left", bbox_to_anchor=(1, 0.5))
    return plots.as_png(figure)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/recipes"), help="where the runs and audits are kept")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS), help="the rows to run")
    options = parser.parse_args()
    print(machine())
    measured = {name: measure(name, options.work) for name in options.only}
    rows = [
        (
            name,
            f"{read_run(options.work / 'runs' / name.replace(' ', '-')).plan.settings['epochs']:g}",
            f"{seconds / 60:.1f}",
            wording.percent(clean),
            wording.percent(result.robust_accuracy),
            wording.span(result.interval),
            "" if result.certified is None else wording.percent(result.certified_accuracy),
            f"{result.images:,}",
            wording.standing(result),
        )
        for name, (result, seconds, clean) in measured.items()
    ]
    header = "recipe", "epochs", "minutes", "clean", "robust", "95% interval", "proved", "images", "figure"
    print(Table(header, rows).markdown())
    storage.write_atomically(options.work / "recipes.png", draw(measured))


if __name__ == "__main__":
    main()
