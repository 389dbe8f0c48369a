"""Run an experiment by name, and write its tables and plots."""

from pathlib import Path

from seawall.experiments import ecoc_figures, ecoc_tables, sodef_figures, sodef_tables
from seawall.experiments.experiment import Experiment
from seawall.experiments.lab import SCALES, Lab, slug
from seawall.report import plots, wording
from seawall.report.tables import Table
from seawall.runtime import storage
from seawall.runtime.devices import Device, choose_device
from seawall.runtime.errors import look_up
from seawall.runtime.progress import tell

EXPERIMENTS: dict[str, Experiment] = {
    name: experiment
    for module in (ecoc_tables, ecoc_figures, sodef_tables, sodef_figures)
    for name, experiment in module.EXPERIMENTS.items()
}


def open_lab(name: str, out: Path, scale: str, data: str | None, device: Device) -> Lab:
    experiment = look_up("experiment", name, EXPERIMENTS)
    look_up("scale", scale, dict.fromkeys(SCALES))
    if not (out / "runs").is_dir():
        storage.require_vacant(out)
    return Lab(out, scale, data or experiment.data.get(scale, "sample"), choose_device(device))


def estimate(name: str, lab: Lab) -> str:
    """From a trial step of each model that has yet to be trained."""
    experiment, training, attacking = EXPERIMENTS[name], 0.0, 0.0
    needed = {
        lab.folder(trainee): trainee
        for wanted in experiment.trainees(lab)
        for trainee in (wanted.backbone, wanted)
        if trainee
    }
    waiting = [trainee for folder, trainee in needed.items() if not folder.exists()]
    for trainee in waiting:
        step, steps = lab.time_step(trainee.backbone or trainee)
        recipe = lab.plan(trainee.backbone or trainee).recipe
        if trainee.backbone and not trainee.settings.get("finetune"):
            steps = len(lab.splits[0]) // recipe.schedule.batch_size  # the backbone sees each image once
        # A training step costs about as much as three passes of an attack, beside those of its own attack.
        passes = recipe.schedule.batch_size * (3 + 2 * recipe.method.attack_steps * bool(recipe.method.eps))
        training, attacking = training + step * steps, attacking + experiment.passes(lab) * step / passes
    return (
        f"Estimate on {lab.device}, for the {len(waiting)} models that have yet to be trained: "
        f"{wording.duration(training)} to train them, and up to {wording.duration(attacking)} to attack them."
    )


def reproduce(name: str, lab: Lab) -> list[Table]:
    if lab.scale != "smoke":
        tell(estimate(name, lab))
    outputs = EXPERIMENTS[name].run(lab)
    stem = slug(f"{name} {lab.scale} {lab.data_name}")
    for key, table in outputs.tables.items():
        table.write(lab.out, slug(f"{stem} {key}"))
    for key, figure in outputs.plots.items():
        storage.write_atomically(lab.out / f"{slug(f'{stem} {key}')}.png", plots.as_png(figure))
    return list(outputs.tables.values())
