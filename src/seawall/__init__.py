"""Train image classifiers that resist adversarial attacks, and find out how robust any classifier really is."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from seawall.runtime.errors import InputError, TrainingError
from seawall.runtime.version import __version__ as __version__

if TYPE_CHECKING:
    from seawall.api.audit import audit
    from seawall.api.compare import compare
    from seawall.api.export import export
    from seawall.api.load import load
    from seawall.api.predict import predict
    from seawall.api.train import train
    from seawall.api.verify import verify
    from seawall.auditing.result import AuditResult
    from seawall.auditing.stored import load_audit
    from seawall.defences.ecoc.code_design import design_code

__all__ = [
    "AuditResult",
    "InputError",
    "TrainingError",
    "audit",
    "compare",
    "design_code",
    "export",
    "load",
    "load_audit",
    "predict",
    "train",
    "verify",
]

# Imported on first use, so that the command line can show its help without torch.
_HOMES = {
    "AuditResult": "auditing.result",
    "audit": "api.audit",
    "compare": "api.compare",
    "design_code": "defences.ecoc.code_design",
    "export": "api.export",
    "load": "api.load",
    "load_audit": "auditing.stored",
    "predict": "api.predict",
    "train": "api.train",
    "verify": "api.verify",
}


def __getattr__(name: str) -> Any:
    if name in ("attacks", "pieces"):
        return import_module(f"seawall.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'seawall' has no attribute '{name}'")
    return getattr(import_module(f"seawall.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
