"""`progress.json`: a recent copy of a sweep's studies.

`status` and `report` read it, so they need no database and never contend with the driver for one.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Literal

from pydantic import Field

from slutune.core.errors import SweepError, SweepInterruptedError, UserError
from slutune.core.periodic import run_periodically
from slutune.results.artifacts import read_recomputable_record
from slutune.results.records import SWEEP_FORMAT, Record, TrialHistory
from slutune.results.sweep_directory import SweepDirectory

SNAPSHOT_FILE = "progress.json"
_MIN_INTERVAL_SECONDS = 2
_MAX_INTERVAL_SECONDS = 30
_MAX_TIME_FRACTION = 0.02  # A long history is written less often, to stay below this overhead.

DriverState = Literal["running", "finished", "stopped", "failed"]


class ProgressSnapshot(Record):
    format: int = SWEEP_FORMAT
    search: TrialHistory
    retraining: Annotated[TrialHistory, Field(alias="fresh")]
    budget: int | None = None
    """The trial budget. None if only `search.minutes` limits the sweep."""
    state: DriverState = "running"
    error: str = ""


def validate_no_lost_trials(directory: SweepDirectory, history: TrialHistory) -> None:
    """Refuse a study with fewer trials than its snapshot: another database, or an old backup."""
    snapshot = read_recomputable_record(directory, SNAPSHOT_FILE, ProgressSnapshot)
    if snapshot and len(history.trials) < len(snapshot.search.trials):
        raise UserError(
            f"{directory} has had {len(snapshot.search.trials)} trials, but its database holds "
            f"{len(history.trials)}. Use the database that it started with, or start a new sweep "
            "under another name."
        )


@contextmanager
def write_snapshots(
    directory: SweepDirectory,
    get_snapshot: Callable[[], ProgressSnapshot],
    verify_ownership: Callable[[], None],
) -> Iterator[None]:
    """Write a snapshot periodically, and one with the final state when the context exits."""
    last_snapshot: ProgressSnapshot | None = None
    next_write_time = 0.0

    def write_snapshot(state: DriverState = "running", error: str = "") -> None:
        nonlocal last_snapshot, next_write_time
        start_time = time.monotonic()
        snapshot = get_snapshot().model_copy(update={"state": state, "error": error})
        is_due = start_time >= next_write_time or state != "running"
        if is_due and snapshot.search.trials and snapshot != last_snapshot:
            with suppress(SweepError):  # A persistent error also fails the next study write.
                verify_ownership()
                directory.write_record(SNAPSHOT_FILE, snapshot, indent=None)
                interval = (time.monotonic() - start_time) / _MAX_TIME_FRACTION
                next_write_time = start_time + min(interval, _MAX_INTERVAL_SECONDS)
                last_snapshot = snapshot

    try:
        with run_periodically(_MIN_INTERVAL_SECONDS, write_snapshot):
            yield
    except SweepInterruptedError:
        write_snapshot("stopped")
        raise
    except Exception as error:
        write_snapshot("failed", str(error))
        raise
    write_snapshot("finished")
