"""Process-wide settings. Only entry points apply them, so an import has no global side effect."""

import atexit
import gc
import logging
import os
import sys

_ENVIRONMENT_DEFAULTS = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # the next synchronization repeats a failed request
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_LOGGING_LEVEL": "CRITICAL",  # MLflow also raises the errors that it logs
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def disable_info_logs() -> None:
    """Suppress the INFO records of Optuna and Alembic, which set their own levels at import."""
    logging.disable(logging.INFO)


def configure_process() -> None:
    """Set the libraries' environment variables and reduce the frequency of garbage collection.

    Call it before importing huggingface_hub, transformers or MLflow, which read their variables
    at import time. It is idempotent.
    """
    for name, value in _ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

    # With default settings, garbage collection takes a fifth of the time to import torch, Ray and
    # MLflow, and a fifth of the time to exit.
    gc.set_threshold(50_000)
    atexit.unregister(_skip_final_collection)
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    if "triton" not in sys.modules:  # It prints every object that is not collected as a leak.
        gc.freeze()
