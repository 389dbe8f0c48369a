"""Run an experiment by name, and write its tables and plots."""

from pathlib import Path

from seawall.experiments import ecoc_claims, ecoc_figures, ecoc_tables, sodef_figures, sodef_tables
from seawall.experiments.experiment import Experiment
from seawall.experiments.workspace import SCALES, Workspace, slug
from seawall.report import plots, wording
from seawall.report.tables import Table
from seawall.runtime.devices import Device, choose_device
from seawall.runtime.errors import look_up
from seawall.runtime.outputs import output_folder
from seawall.runtime.progress import tell
from seawall.training import runs

SUFFIXES = "md", "tex", "csv", "png"
EXPERIMENTS: dict[str, Experiment] = {
    name: experiment
    for module in (ecoc_tables, ecoc_claims, ecoc_figures, sodef_tables, sodef_figures)
    for name, experiment in module.EXPERIMENTS.items()
}


def open_workspace(name: str, out: Path, scale: str, data: str | None, device: Device) -> Workspace:
    experiment = look_up("experiment", name, EXPERIMENTS)
    look_up("scale", scale, dict.fromkeys(SCALES))
    data = data or experiment.data.get("paper" if scale == "large" else scale, "sample")
    return Workspace(out.expanduser(), scale, data, choose_device(device))


def estimate(name: str, workspace: Workspace) -> str:
    """From a trial step of each model that has yet to be trained."""
    experiment, training, attacking = EXPERIMENTS[name], 0.0, 0.0
    needed = {
        workspace.folder(spec): spec
        for wanted in experiment.specs(workspace)
        for spec in (wanted.backbone, wanted)
        if spec
    }
    waiting = [spec for folder, spec in needed.items() if not folder.exists()]
    for spec in waiting:
        config = workspace.config(spec, trained=False)
        # Where only a head is added, most of the time is its backbone's.
        if under_head := None if config.recipe.architecture.tunes_backbone else spec.backbone:
            config = workspace.config(under_head, trained=False)
        step, steps = workspace.time_step(config)
        settings = config.plan.settings
        if under_head and not spec.settings.get("finetune"):
            steps = len(workspace.splits[0]) // settings["batch_size"]  # the backbone sees each image once
        # A training step costs about as much as three passes of an attack, beside those of its own attack.
        passes = settings["batch_size"] * (3 + 2 * settings.get("attack_steps", 0))
        training, attacking = training + step * steps, attacking + experiment.passes(workspace) * step / passes
    return (
        f"Estimate on {workspace.device}, for the {len(waiting)} models that have yet to be trained: "
        f"{wording.duration(training)} to train them, and up to {wording.duration(attacking)} to attack them."
    )


def reproduce(name: str, workspace: Workspace) -> list[Table]:
    stem = slug(f"{name} {workspace.scale} {workspace.data_name}")
    files = [f"{stem}{key}.{suffix}" for key in ("", "-*") for suffix in SUFFIXES]
    with output_folder(workspace.out, "experiment", files=files, adopt=_earlier_outputs) as folder:
        if workspace.scale != "smoke":
            tell(estimate(name, workspace))
        outputs = EXPERIMENTS[name].run(workspace)
        for key, table in outputs.tables.items():
            for file, text in table.files(slug(f"{stem} {key}")).items():
                folder.write(file, text)
        for key, figure in outputs.plots.items():
            folder.write(f"{slug(f'{stem} {key}')}.png", plots.as_png(figure))
    return list(outputs.tables.values())


def _earlier_outputs(folder: Path) -> dict[str, bool] | None:
    """The tables and plots in a folder of seawall 0.1.0, which is known by the names of its runs."""
    if not any(any(folder.glob(f"runs/*-{scale}-*/{runs.RECORD}")) for scale in SCALES):
        return None
    patterns = (f"{name}-{scale}-*.{suffix}" for name in EXPERIMENTS for scale in SCALES for suffix in SUFFIXES)
    return {path.name: False for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
