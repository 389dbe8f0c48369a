"""Commands that train, or that describe what can be trained."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from seawall.cli import options
from seawall.cli.options import NamedModel
from seawall.cli.printing import file_or_stdout, print_table, show
from seawall.runtime.errors import InputError, look_up

LONGEST_PRINTED = 30
DEMO_COLUMNS = "model", "clean", "proved", "robust", "95% interval", "figure"
Paper = Annotated[bool, Option("--paper", help="Use the published settings, and not the best that we know.")]


def demo(
    out: Annotated[Path, Option(help="The folder for the runs, the audits and the report.")] = Path("seawall-demo"),
    device: options.Device = None,
) -> None:
    """Train, audit and report on the bundled sample."""
    from seawall.api.demo import demo

    overview = demo(out, device)[0]
    show()
    columns = [overview.header.index(name) for name in DEMO_COLUMNS]
    print_table(DEMO_COLUMNS, [[row[column] for column in columns] for row in overview.rows], overview.caption)
    show(f"Report: {(out / 'report.html').resolve()}")


def train(
    recipe: Annotated[str, Argument(help="A name from `seawall recipes`, or your own as file.py:function.")],
    data: options.Data,
    out: Annotated[Path, Option(help="The run's folder. Repeat a command to resume it.")],
    epochs: Annotated[float | None, Option(help="May be a fraction.")] = None,
    eps: Annotated[str | None, Option(help="The radius of adversarial training, such as 8/255.")] = None,
    paper: Paper = False,
    changes: Annotated[list[str] | None, Option("--set", help="key=value. See `seawall recipes RECIPE`.")] = None,
    backbone: Annotated[str | None, Option(help="A trained model to start from, named as for `audit`.")] = None,
    weights: options.Weights = None,
    mean: options.Mean = None,
    std: options.Std = None,
    size: options.Size = None,
    enlarge: Annotated[
        bool, Option(help="Enlarge small images inside the model, to suit a library's backbone.")
    ] = True,
    tensorboard: Annotated[Path | None, Option(help="Also write the metrics to this folder, for TensorBoard.")] = None,
    seed: options.Seed = 0,
    device: options.Device = None,
    devices: options.Devices = 1,
) -> None:
    """Train a model."""
    from seawall.training.runs import read_run

    if backbone is None and (weights or mean or std):
        raise InputError("--weights, --mean and --std describe a backbone. Name one with --backbone.")
    job = partial(
        _train,
        backbone=NamedModel(backbone, weights, mean, std) if backbone else None,
        recipe=recipe,
        data=data,
        out=out,
        epochs=epochs,
        eps=eps,
        paper=paper,
        settings=options.settings(changes),
        size=options.shape(size),
        enlarge=enlarge,
        seed=seed,
        device=device,
        tensorboard=tensorboard,
    )
    if not options.run_on(devices, job):
        return
    run = read_run(out)
    accuracy = run.kept.clean_accuracy if run.kept else 0
    show(f"Trained {recipe} in {run.seconds:.0f} s, to {accuracy:.1%} on the validation images. The run is in {out}")


def _train(backbone: NamedModel | None, **named: Any) -> None:
    from seawall.api.train import train

    train(backbone=backbone.open("cpu") if backbone else None, **named)


def reproduce(
    experiment: Annotated[str | None, Argument(help="Leave it out to list the experiments.")] = None,
    out: Annotated[Path, Option(help="Experiments that share this folder share their runs.")] = Path("runs/reproduce"),
    scale: Annotated[str, Option(help="smoke (a test), small (under an hour on two cores), large or paper.")] = "small",
    data: Annotated[str | None, Option(help="A name or a path, in place of the experiment's own data.")] = None,
    estimate_only: Annotated[bool, Option("--estimate", help="Print the time estimate, and stop.")] = False,
    device: options.Device = None,
) -> None:
    """Reproduce a table or a figure of the papers. Repeat a command to resume it."""
    from seawall.experiments.reproduce import EXPERIMENTS, estimate, open_workspace, reproduce

    if experiment is None:
        print_table(("", ""), [(name, entry.title) for name, entry in EXPERIMENTS.items()])
        return
    workspace = open_workspace(experiment, out, scale, data, device)
    if estimate_only:
        show(estimate(experiment, workspace))
        return
    for table in reproduce(experiment, workspace):
        if len(table.rows) <= LONGEST_PRINTED:
            print_table(table.header, table.rows, table.caption)
    show(f"Tables and plots: {out.resolve()}")


def recipes(
    name: Annotated[str | None, Argument(help="Show this recipe's settings.")] = None,
    data: Annotated[str, Option(help="The named data set to show the settings for.")] = "fashion-mnist",
    paper: Paper = False,
) -> None:
    """List the recipes, or one recipe's settings."""
    from seawall.defences.catalogue import registry
    from seawall.training.config import effective_settings, make_recipe, open_recipe
    from seawall.training.recipe import NAMED_TASKS
    from seawall.training.settings import as_typed

    known = registry()
    if name is None:
        print_table(("", ""), [(key, _summary(function)) for key, function in known.recipes.items()])
        return
    source, task = open_recipe(name, known), replace(look_up("data set", data, NAMED_TASKS), paper=paper)
    settings = effective_settings(make_recipe(source, task, known), task.classes, None, known)
    if summary := _summary(known.recipes[source] if isinstance(source, str) else source):
        show(f"{summary}\n")
    print_table(("", ""), [(key, as_typed(value)) for key, value in settings.items()])


def _summary(recipe: object) -> str:
    return (recipe.__doc__ or "").strip().partition("\n")[0]


def codes(
    classes: Annotated[int, Option(help="The number of rows.")] = 10,
    bits: Annotated[int, Option(help="The number of columns.")] = 16,
    paper: Annotated[bool, Option("--paper", help="Use the paper's guided random search.")] = False,
    thresholds: Annotated[str | None, Option(help="That search's row, column and complement distances.")] = None,
    seconds: Annotated[float, Option(help="That search's time limit.")] = 30,
    check: Annotated[Path | None, Option(help="Read and measure your own matrix.")] = None,
    out: Annotated[Path | None, Option(help="Write the matrix to this CSV file.")] = None,
    seed: options.Seed = 0,
) -> None:
    """Design an error-correcting output code, or measure one."""
    from seawall.defences.ecoc.code_design import design_code
    from seawall.defences.ecoc.code_search import search_code
    from seawall.defences.ecoc.codes import Distances, distances, format_code, read_code

    if (wanted := options.numbers("thresholds", thresholds)) and (len(wanted) != 3 or any(n % 1 for n in wanted)):
        raise InputError(f"--thresholds takes three whole numbers, such as 8,3,3, not {thresholds!r}.")
    with file_or_stdout(out) as write:
        if check:
            code = read_code(check)
        elif paper or wanted:
            code = search_code(classes, bits, Distances(*map(int, wanted)) if wanted else None, seed, seconds)
        else:
            code = design_code(classes, bits, seed)
        write(format_code(code))
    reached = distances(code)
    show(
        f"{len(code)} classes and {code.shape[1]} bits. Distances: rows {reached.rows}, columns {reached.columns}, "
        f"complements {reached.complements}. Wrong bits corrected: {reached.correctable}.",
        file=sys.stdout if out else sys.stderr,
    )
