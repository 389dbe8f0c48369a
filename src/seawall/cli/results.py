"""Commands that use finished models and audits."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from seawall.cli import options
from seawall.cli.printing import deliver, require_new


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
    backbone: options.Code = None,
    device: options.Device = None,
) -> None:
    """Classify image files."""
    from seawall.recipes.predict import predict
    from seawall.report.tables import Table

    require_new(out)
    header = "file", "label", "class", "confidence"
    found = predict(options.open_model(model, device, weights, mean, std, size, backbone), images, output)
    rows = [(row.file, row.label, row.name, row.confidence) for row in found]
    if as_json or (out and out.suffix.lower() == ".json"):
        deliver(json.dumps([dict(zip(header, row, strict=True)) for row in rows], indent=1) + "\n", out)
    else:
        deliver(Table(header, [list(map(str, row)) for row in rows]).csv(), out)
