"""Hyperparameter search for spoken language understanding that survives ASR errors.

Public names are imported on first use, so importing slutune loads neither torch nor Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from slutune.core.errors import (
    SlutuneError,
    StorageError,
    SweepError,
    SweepInterruptedError,
    UserError,
)
from slutune.core.version import __version__

if TYPE_CHECKING:
    from slutune.api import load, sweep
    from slutune.cli.output.progress import ConsoleCallback
    from slutune.model import Model
    from slutune.results.summary import SweepSummary

__all__ = [
    "ConsoleCallback",
    "Model",
    "SlutuneError",
    "StorageError",
    "SweepError",
    "SweepInterruptedError",
    "SweepSummary",
    "UserError",
    "__version__",
    "load",
    "sweep",
]

_LAZY_MODULES = {
    "ConsoleCallback": "slutune.cli.output.progress",
    "Model": "slutune.model",
    "SweepSummary": "slutune.results.summary",
    "load": "slutune.api",
    "sweep": "slutune.api",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'slutune' has no attribute '{name}'")
    return getattr(import_module(_LAZY_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
