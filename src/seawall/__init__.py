"""Train image classifiers that resist adversarial attacks, and find out how robust any classifier really is."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from seawall.core.errors import InputError, TrainingError
from seawall.core.version import __version__ as __version__

if TYPE_CHECKING:
    from seawall.defences.code_design import design_code
    from seawall.evaluation.result import AuditResult, load_audit
    from seawall.recipes.audit import audit
    from seawall.recipes.export import export
    from seawall.recipes.opening import load
    from seawall.recipes.train import train
    from seawall.recipes.verify import verify

__all__ = [
    "AuditResult",
    "InputError",
    "TrainingError",
    "audit",
    "design_code",
    "export",
    "load",
    "load_audit",
    "train",
    "verify",
]

# Imported on first use, so that the command line can show its help without torch.
_HOMES = {
    "AuditResult": "evaluation.result",
    "audit": "recipes.audit",
    "design_code": "defences.code_design",
    "export": "recipes.export",
    "load": "recipes.opening",
    "load_audit": "evaluation.result",
    "train": "recipes.train",
    "verify": "recipes.verify",
}


def __getattr__(name: str) -> Any:
    if name in ("attacks", "pieces"):
        return import_module(f"seawall.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'seawall' has no attribute '{name}'")
    return getattr(import_module(f"seawall.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
