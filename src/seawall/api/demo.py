"""Train, audit and report on the bundled sample."""

from pathlib import Path
from typing import Any

from seawall.api.audit import audit
from seawall.api.train import train
from seawall.defences.catalogue import find_section
from seawall.report import comparison
from seawall.report.tables import Table
from seawall.runtime.devices import Device, choose_device
from seawall.runtime.outputs import output_folder
from seawall.runtime.progress import tell

EPS, AUDITED_IMAGES = 0.06, 200
NOTE = (
    "A reduced-scale run: small networks, trained briefly on a 6,000-image sample of Fashion-MNIST "
    "(Xiao, Rasul and Vollgraf, 2017)."
)
# The name in the report, the recipe, and its settings.
MODELS: list[tuple[str, str, dict[str, Any]]] = [
    ("plain CNN", "simple", {"network": "cnn", "width": 0.5, "epochs": 5}),
    ("ECOC(16,1)", "ecoc", {"network": "cnn", "width": 0.25, "epochs": 2}),
    ("PGD-trained CNN", "pgd-at", {"width": 0.5, "epochs": 5, "batch_size": 64}),
    ("certified CNN", "certified", {"network": "strided-sparse-cnn", "width": 0.5, "epochs": 4, "batch_size": 64}),
    ("SODEF", "sodef", {"width": 0.5, "epochs": 5, "batch_size": 64}),
]


def demo(out: Path, device: Device = None, fraction: float = 1.0) -> list[Table]:
    """`fraction` shortens every training run and every audit."""
    chosen = choose_device(device)
    with output_folder(out, "demo", files=comparison.FILES) as folder:
        results = {}
        for number, (name, recipe, settings) in enumerate(MODELS, start=1):
            tell(f"[{number}/{len(MODELS)}] {name}")
            settings = settings | {"epochs": settings["epochs"] * fraction, "checks": 1}
            model = train(recipe, "sample", out / "runs" / recipe, settings=settings, device=chosen).to(chosen)
            images = round(AUDITED_IMAGES * fraction)
            results[name] = audit(model, "sample", EPS, out=out / "audits" / recipe, n=images)
        for name, content in comparison.comparison_files(results, "seawall demo", find_section, NOTE).items():
            folder.write(name, content)
    return list(comparison.comparison_tables(results).values())
