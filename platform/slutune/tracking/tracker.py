"""Synchronizes MLflow with a sweep on a background thread, so training never blocks on MLflow.

Each synchronization writes whatever MLflow lacks, including records missed in a crash or an outage.
"""

import threading
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, Self

from slutune.core.errors import SweepInterruptedError
from slutune.results.snapshot import ProgressSnapshot
from slutune.results.summary import SweepSummary
from slutune.results.sweep_directory import SweepDirectory
from slutune.spec.resolved import ResolvedSpec
from slutune.storage.lease import LeaseLostError
from slutune.tracking.store import format_mlflow_error

if TYPE_CHECKING:
    from slutune.tracking.run_sync import RunState, RunSynchronizer

_SYNC_INTERVAL_SECONDS = 3


class Tracker:
    """A context manager that synchronizes periodically, and once more on exit.

    Set `summary` before the context exits to log the sweep's result and register its model.
    """

    def __init__(
        self,
        resolved_spec: ResolvedSpec,
        directory: SweepDirectory,
        get_snapshot: Callable[[], ProgressSnapshot],
        verify_ownership: Callable[[], None],
        on_warning: Callable[[str], None],
    ) -> None:
        self.summary: SweepSummary | None = None
        self._resolved_spec = resolved_spec
        self._directory = directory
        self._get_snapshot = get_snapshot
        self._verify_ownership = verify_ownership
        self._on_warning = on_warning
        self._synchronizer: RunSynchronizer | None = None
        self._reported_error = ""
        """The first error of the current series of failed synchronizations."""
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._sync_periodically, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._stop_event.set()
        if isinstance(error, LeaseLostError) or not self._get_snapshot().search.trials:
            return
        self._thread.join()
        final_state: RunState
        if self.summary:
            final_state = "complete" if self.summary.best else "failed"
        else:
            final_state = "paused" if isinstance(error, SweepInterruptedError) else "failed"
        if error_text := self._sync_once(final_state, self.summary):
            reason = "" if error_text == self._reported_error else f" ({error_text})"
            self._on_warning(
                f"MLflow is out of date{reason}. Run the same command again to update it."
            )

    def _sync_periodically(self) -> None:
        self._sync_once("running")
        while not self._stop_event.wait(_SYNC_INTERVAL_SECONDS):
            self._sync_once("running")

    def _sync_once(self, sweep_state: RunState, summary: SweepSummary | None = None) -> str:
        """Return the error's text, or "" if the synchronization succeeded."""
        try:
            from slutune.tracking.run_sync import RunSynchronizer  # Importing MLflow takes seconds.

            self._verify_ownership()
            if self._synchronizer is None:
                self._synchronizer = RunSynchronizer(self._resolved_spec, self._directory)
            self._synchronizer.sync_runs(self._get_snapshot(), sweep_state, summary)
        except Exception as error:
            error_text = format_mlflow_error(error)
            if not self._reported_error:
                self._reported_error = error_text
                self._on_warning(f"Writing to MLflow failed ({error_text}). The sweep continues.")
            # A write that raised may have been committed, so discard the cached state of the runs.
            self._synchronizer = None
            return error_text
        self._reported_error = ""
        return ""
