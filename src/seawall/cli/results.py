"""Commands that use finished models and audits."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from seawall.cli import options
from seawall.cli.options import NamedModel
from seawall.cli.printing import file_or_stdout, print_table, show

NOT_CONFIRMED = 3


def predict(
    model: options.Model,
    images: Annotated[list[Path], Argument(help="Image files, or folders of them.")],
    out: Annotated[Path | None, Option(help="A .csv or .json file. By default, CSV on standard output.")] = None,
    as_json: Annotated[bool, Option("--json", help="Write JSON.")] = False,
    weights: options.Weights = None,
    mean: options.Mean = None,
    std: options.Std = None,
    size: options.Size = None,
    output: options.Output = None,
    scores: options.Scores = None,
    backbone: options.Code = None,
    recipe: options.OwnRecipe = None,
    network: options.OwnNetwork = None,
    device: options.Device = None,
) -> None:
    """Classify image files."""
    from seawall.api.predict import predict
    from seawall.report.tables import Table

    header = "file", "label", "class", "confidence"
    with file_or_stdout(out) as write:
        opened = NamedModel(model, weights, mean, std, size, backbone, recipe, network).open(device)
        found = predict(opened, images, output=output, scores=scores)
        rows = [(row.file, row.label, row.name, row.confidence) for row in found]
        if as_json or (out and out.suffix.lower() == ".json"):
            write(json.dumps([dict(zip(header, row, strict=True)) for row in rows], indent=1) + "\n")
        else:
            write(Table(header, [list(map(str, row)) for row in rows]).csv())


def compare(
    audits: Annotated[list[Path], Argument(help="Two or more audit folders, of the same images and threat.")],
    out: Annotated[
        Path | None, Option(help="A folder for the page, and the tables in Markdown, LaTeX and CSV.")
    ] = None,
    names: Annotated[list[str] | None, Option("--name", help="One for each audit. By default, its folder's.")] = None,
    data: Annotated[
        str | None, Option(help="The audited data, for the page's galleries. By default, found by its name or path.")
    ] = None,
) -> None:
    """Put several audits side by side."""
    from seawall.api.compare import compare

    found = compare(audits, out, names=names, data=data)
    for table in found.models, found.differences, found.recipes:
        if table.rows:
            print_table(table.header, table.rows, table.caption)
    show(found.verdict)
    if out:
        show(f"Report: {(out / 'report.html').resolve()}")


def verify(
    audit: Annotated[Path, Argument(help="An audit's folder.")],
    model: Annotated[str | None, Option(help="By default the audited model, unless it can run code.")] = None,
    data: Annotated[str | None, Option(help="The audited data. By default, found by its name or its path.")] = None,
    prove: Annotated[float, Option(help="The most seconds for each proof that needed a search.")] = 120,
    weights: options.Weights = None,
    backbone: options.Code = None,
    recipe: options.OwnRecipe = None,
    network: options.OwnNetwork = None,
    device: options.Device = "cpu",
) -> None:
    """Check an audit against its model, and attack it afresh. Exits with status 3 if the figure is not confirmed."""
    from seawall.api.load import load
    from seawall.api.verify import recorded_model, recorded_weights, verify
    from seawall.auditing.stored import load_audit
    from seawall.report import terminal, wording

    result = load_audit(audit)
    stored = result.provenance.opened_with
    opened = load(
        model or recorded_model(result),
        device,
        weights=weights or recorded_weights(result),
        mean=stored.get("mean"),
        std=stored.get("std"),
        backbone=backbone,
        recipe=recipe,
        network=network,
    )
    found = verify(result, opened, data, prove=prove)
    if found.curve:
        table = terminal.verification_table(result, found)
        print_table(table.header, table.rows)
    if found.problems:
        verdict = "Not confirmed."
    elif result.draws:
        verdict = f"Confirmed, and {wording.standing(result)}: new draws give the audit's expected accuracies."
    else:
        verdict = (
            f"Confirmed, and {wording.standing(result)}: all {found.counterexamples:,} counterexamples are within the "
            "threat, and are misclassified."
        )
    if found.proofs and not found.problems:
        verdict += f" {found.proofs:,} images were proved again."
    show("\n- ".join([f"\n{verdict}", *found.problems, *found.notes]))
    show("\n- ".join(["\nNot checked:", *found.not_checked]))
    if found.problems:
        raise Exit(NOT_CONFIRMED)


def export(
    model: options.Model,
    out: Annotated[
        Path, Option(help="An .onnx or a .pt2 file; .pt or .safetensors for a tuned backbone's state dict.")
    ],
    weights: options.Weights = None,
    mean: options.Mean = None,
    std: options.Std = None,
    size: options.Size = None,
    output: options.Output = None,
    backbone: options.Code = None,
    recipe: options.OwnRecipe = None,
    network: options.OwnNetwork = None,
) -> None:
    """Write a model as one file that runs without seawall."""
    from seawall.api.export import export

    difference = export(
        NamedModel(model, weights, mean, std, size, backbone, recipe, network).open("cpu"), out, output=output
    )
    show(f"Wrote {out}. Its scores are within {difference:.2g} of the model's.")
