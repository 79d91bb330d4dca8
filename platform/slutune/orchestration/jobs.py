"""The jobs that a driver process runs.

The calling process imports this module to pickle a job, so each job imports its code lazily.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slutune.core.errors import SweepInterruptedError, UserError

if TYPE_CHECKING:
    from slutune.events import SweepCallback
    from slutune.orchestration.session import SweepSession
    from slutune.results.summary import AblationTable, SweepSummary
    from slutune.results.sweep_directory import SweepDirectory
    from slutune.spec.document import Overrides, SpecSource
    from slutune.spec.resolved import ResolvedSpec


@dataclass
class DriverContext:
    emit_event: SweepCallback
    stop_event: threading.Event = field(default_factory=threading.Event)
    is_session_open: bool = False
    """Whether a sweep is polling `stop_event`, and will save its state before it stops."""
    started_at: float = field(default_factory=time.time)
    """The Unix time from which `search.minutes` counts."""


@dataclass(frozen=True)
class JobResult:
    value: Any = None
    error: BaseException | None = None


def run_sweep(
    spec: SpecSource, overrides: Overrides, output_uri: str, context: DriverContext
) -> SweepSummary:
    from slutune.events import SweepStarted
    from slutune.orchestration.planning import build_overview, resolve_sweep

    resolved_spec, directory = resolve_sweep(spec, overrides, output_uri)
    context.emit_event(SweepStarted(build_overview(resolved_spec, directory)))
    with _open_session(resolved_spec, directory, context) as session:
        return session.run_sweep()


def run_ablation(
    sweep: str | None, overrides: Overrides, output_uri: str, context: DriverContext
) -> tuple[AblationTable, SweepSummary]:
    from slutune.orchestration.ablation import list_ablation_arms
    from slutune.orchestration.status import find_single_sweep
    from slutune.results.artifacts import read_summary
    from slutune.results.identity import SPEC_FILE
    from slutune.spec.resolved import read_spec, resolve_spec

    directory = find_single_sweep(sweep, output_uri, overrides)
    with (directory / SPEC_FILE).as_local_path() as spec_path:
        resolved_spec = resolve_spec(
            read_spec(spec_path, overrides), directory.read_normalization()
        )
    summary = read_summary(directory)
    if not summary or not summary.best:
        raise UserError(f"{directory} holds no finished sweep. Run `slutune sweep` first.")
    arms = list_ablation_arms(resolved_spec, summary.best)
    with _open_session(resolved_spec, directory, context) as session:
        return session.run_ablation(arms, summary), summary


def download_registered_model(
    uri: str, output_uri: str, destination: Path, context: DriverContext
) -> Path:
    from slutune.storage.paths import StoragePath
    from slutune.tracking.registry import download_model_version

    return download_model_version(uri, StoragePath.from_uri(output_uri), destination)


@contextmanager
def _open_session(
    resolved_spec: ResolvedSpec, directory: SweepDirectory, context: DriverContext
) -> Iterator[SweepSession]:
    from slutune.orchestration.session import open_session

    with open_session(
        resolved_spec, directory, context.emit_event, context.stop_event, context.started_at
    ) as session:
        context.is_session_open = True
        try:
            yield session
        except KeyboardInterrupt:  # The session records an aborted sweep as stopped, too.
            raise SweepInterruptedError from None
