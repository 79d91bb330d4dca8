"""The Python API. The command line calls the same functions."""

import logging
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from slutune.core.errors import SweepInterruptedError
from slutune.orchestration.driver_client import run_in_driver
from slutune.orchestration.jobs import download_registered_model, run_sweep

if TYPE_CHECKING:
    from slutune.events import SweepCallback, SweepEvent
    from slutune.methods.base import Method
    from slutune.model import Model
    from slutune.results.summary import SweepSummary


def sweep(
    spec: str | os.PathLike[str] | Mapping[str, Any],
    *,
    out: str | os.PathLike[str] = "results",
    overrides: Mapping[str, Any] | Sequence[str] = (),
    callbacks: Iterable[SweepCallback] = (),
    stop_event: threading.Event | None = None,
) -> SweepSummary:
    """Run, resume or extend a sweep, and return its summary.

    The sweep runs in a child process, so any thread may call this function any number of times.

    Args:
        spec: A YAML file, the name of a shipped spec, `env:NAME`, or a mapping of spec keys.
        out: The directory or `s3://` URI for the results of all sweeps.
        overrides: Values by dotted key, such as `{"search.minutes": 10}`, or `KEY=VALUE` strings.
        callbacks: Functions that receive each event of `slutune.events`, in the calling thread.
            An exception in one stops the sweep gracefully, and is then raised again. Without
            callbacks, warnings go to the `slutune` logger.
        stop_event: Setting it stops the sweep gracefully, as a `KeyboardInterrupt` does.

    Raises:
        UserError: The spec, the data or the environment is invalid.
        SweepError: The sweep failed.
        SweepInterruptedError: The sweep was stopped. The same call resumes it.
    """
    job = partial(run_sweep, _to_picklable(spec), _to_picklable(overrides), os.fspath(out))
    return run_in_driver(job, list(callbacks) or [_log_warning], stop_event)


def load(
    model: str | os.PathLike[str],
    *,
    method: Method[Any] | str | None = None,
    out: str | os.PathLike[str] = "results",
) -> Model:
    """Load a model for prediction.

    Args:
        model: A sweep's `model/` directory or URI, or `models:/NAME@ALIAS` in MLflow's registry.
        method: The custom method that trained the model, as an instance or `module:Class`. It is
            required for such a model, because a model's files never select the code to run.
        out: The results directory whose `mlflow.db` resolves `models:/...`, unless
            `MLFLOW_TRACKING_URI` is set.

    Raises:
        UserError: The model is missing or corrupt.
    """
    from slutune.methods.registry import load_method
    from slutune.model import Model

    uri = os.fspath(model)
    method = load_method(method) if isinstance(method, str) else method
    if not uri.startswith("models:/"):
        return Model.load(uri, method=method)
    with TemporaryDirectory() as destination:
        # In this process, importing MLflow would configure logging and could send telemetry.
        job = partial(download_registered_model, uri, os.fspath(out), Path(destination))
        try:
            model_directory = run_in_driver(job)
        except SweepInterruptedError:
            raise KeyboardInterrupt from None
        return Model.load(model_directory, method=method)


def _to_picklable(value: Any) -> Any:
    if isinstance(value, Mapping):
        from slutune.spec.document import to_plain_value

        return to_plain_value(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _log_warning(event: SweepEvent) -> None:
    from slutune.events import Message, SweepStarted

    logger = logging.getLogger("slutune")
    if isinstance(event, SweepStarted):
        for text in event.overview.data.warnings:
            logger.warning("%s: %s", event.overview.data_path, text)
    elif isinstance(event, Message) and event.level == "warning":
        logger.warning(event.text)
