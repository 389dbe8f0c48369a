"""The command that attacks a model."""

import json
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from seawall.cli import options
from seawall.cli.options import NamedModel
from seawall.cli.printing import print_table, show
from seawall.runtime.errors import InputError

if TYPE_CHECKING:
    from seawall.auditing.result import AuditResult

TOO_LOW, UNRELIABLE = 3, 4


def audit(
    model: options.Model,
    data: options.Data,
    eps: Annotated[
        list[str] | None,
        Option(help="The radius in pixel units, such as 8/255. Several give a curve, and none each image's distance."),
    ] = None,
    out: Annotated[
        Path, Option(help="The folder for result.json and report.html. Repeat a command to resume it.")
    ] = Path("seawall-audit"),
    norm: Annotated[str, Option(help="linf, l2, l1, or l0, which counts pixels.")] = "linf",
    n: Annotated[int | None, Option(help="Audit a sample of this many images.")] = None,
    sample: Annotated[str, Option(help="The seed of that sample, or 'first' for the first images.")] = "0",
    targets: Annotated[
        list[str] | None,
        Option(help="Only this wrong answer counts: CLASS, or LABEL=CLASS for one label. Repeat it, or use commas."),
    ] = None,
    reject: Annotated[str | None, Option(help="The class that means 'do not know': no error under attack.")] = None,
    classes: Annotated[
        list[str] | None, Option(help="The classes that the model may answer with. Repeat it, or use commas.")
    ] = None,
    split_of: Annotated[Path | None, Option(help="Use the images that this run held out, at its image size.")] = None,
    effort: Annotated[str, Option(help="quick, standard or thorough.")] = "standard",
    protocol: Annotated[str, Option(help="seawall, autoattack, ecoc-paper or sodef-paper.")] = "seawall",
    minutes: Annotated[float | None, Option(help="Stop after this long, with a result labelled as cut short.")] = None,
    prove: Annotated[float, Option(help="Seconds of proof search for each image that cheap bounds leave open.")] = 0,
    no_proofs: Annotated[bool, Option("--no-proofs", help="Prove nothing, and attack every image.")] = False,
    surrogate: Annotated[list[str] | None, Option(help="Another model, whose gradients may guide attacks.")] = None,
    attack: Annotated[list[str] | None, Option(help="Your own attack, as file.py:function. It runs last.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
    save_images: Annotated[bool, Option("--save-images", help="Also write the counterexamples as PNG.")] = False,
    fail_under: Annotated[
        float | None, Option(help="Exit with status 3 below this robust accuracy, or 4 if it is not reliable.")
    ] = None,
    weights: options.Weights = None,
    mean: options.Mean = None,
    std: options.Std = None,
    size: options.Size = None,
    output: options.Output = None,
    scores: options.Scores = None,
    backbone: options.Code = None,
    recipe: options.OwnRecipe = None,
    network: options.OwnNetwork = None,
    batch_size: Annotated[int | None, Option(help="By default, fitted to the model and the device.")] = None,
    seed: options.Seed = 0,
    device: options.Device = None,
    devices: options.Devices = 1,
) -> None:
    """Measure a model's robust accuracy."""
    from seawall.auditing.stored import load_audit

    if fail_under is not None and not 0 <= fail_under <= 1:
        raise InputError(f"--fail-under takes a share between 0 and 1, such as 0.5, not {fail_under:g}.")
    if fail_under is not None and not eps:
        raise InputError("--fail-under needs a robust accuracy to judge. Give an --eps.")
    job = partial(
        _audit,
        NamedModel(model, weights, mean, std, size, backbone, recipe, network),
        surrogate or [],
        attack or [],
        device,
        (targets or [], classes or []),
        data=data,
        eps=_radii(eps) if eps else None,
        norm=norm,
        effort=effort,
        seed=seed,
        out=out,
        save_images=save_images,
        n=n,
        sample=int(sample) if sample.isdecimal() else sample,
        reject=reject,
        split_of=split_of,
        minutes=minutes,
        prove=prove,
        proofs=not no_proofs,
        protocol=protocol,
        output=output,
        scores=scores,
        batch_size=batch_size,
    )
    if not options.run_on(devices, job):
        return
    result = load_audit(out)
    if as_json:
        show(json.dumps(result.summary(), indent=1))
    else:
        print_result(result, out)
    if fail_under is not None and (result.robust_accuracy < fail_under or not result.reliable):
        raise Exit(TOO_LOW if result.robust_accuracy < fail_under else UNRELIABLE)


def _audit(
    model: NamedModel,
    surrogates: list[str],
    attacks: list[str],
    device: str | None,
    question: tuple[list[str], list[str]],
    **named: Any,
) -> None:
    from seawall.api.audit import audit
    from seawall.models.about import about
    from seawall.runtime.user_code import import_function

    opened = model.open(device)
    names = about(opened).class_names
    audit(
        opened,
        targets=options.targets(question[0], names),
        classes=options.classes(question[1], names) or None,
        surrogates=[NamedModel(name).open(device) for name in surrogates],
        attacks=[import_function(name) for name in attacks],
        **named,
    )


def _radii(texts: list[str]) -> list[str]:
    if ambiguous := [text for text in texts if re.fullmatch(r"\s*\d+,\d+\s*", text)]:
        raise InputError(f"--eps {ambiguous[0]} is ambiguous. Write decimals with a point, or repeat --eps.")
    return [value for text in texts for value in text.split(",")]


def print_result(result: AuditResult, out: Path) -> None:
    from seawall.report import summary, terminal, wording

    for table in terminal.audit_tables(result):
        print_table(table.header, table.rows, table.caption)
    for check in result.checks:
        show(terminal.check_line(check))
    took = f"{wording.duration(result.seconds)} on {result.provenance.versions['device']}"
    show(f"\nThe figure is {wording.standing(result)}. The audit took {took}.")
    if not result.has_eps:
        show(f"Median {result.threat.title} distance from an error, with its 95% interval: {summary.median(result)}")
    for words in summary.question(result), "" if result.sample.labelled else summary.OWN_PREDICTIONS:
        if words:
            show(words)
    if bounds := wording.both_bounds(result):
        show(bounds)
    for finding in result.findings:
        show(f"- {finding}")
    show(f"Report: {(out / 'report.html').resolve()}")
