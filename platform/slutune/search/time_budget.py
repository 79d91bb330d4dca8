"""Measures a sweep's time against `search.minutes`, over all invocations of the sweep."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from slutune.search.study_store import StudyStore

_GRACE_FRACTION = 0.04
_MAX_RESERVED_FRACTION = 0.5


class TimeBudget:
    """Its clock starts with the command, and stops only while a cluster has no workers."""

    def __init__(
        self, minutes: float | None, search: StudyStore, retraining: StudyStore, started_at: float
    ) -> None:
        """`started_at` is the Unix time at which this invocation started."""
        self.limit_seconds = 60 * minutes if minutes else math.inf
        self.finalization_seconds = 0.0
        """The estimated time to publish and register the model."""
        self._study = search
        earlier_seconds = max(search.total_seconds, search.seconds + retraining.seconds)
        self._start_time = time.monotonic() - (time.time() - started_at) - earlier_seconds

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    @property
    def remaining_seconds(self) -> float:
        """The time until the command must end."""
        return self.limit_seconds - self.elapsed_seconds

    @property
    def training_seconds(self) -> float:
        """The time until all training must end."""
        return self.remaining_seconds - min(self.finalization_seconds, self.max_reserved_seconds)

    @property
    def max_reserved_seconds(self) -> float:
        return _MAX_RESERVED_FRACTION * self.limit_seconds

    @property
    def grace_seconds(self) -> float:
        """How long an epoch may run past its deadline before it is aborted."""
        return _GRACE_FRACTION * self.limit_seconds

    def record_elapsed_seconds(self) -> None:
        self._study.record_total_seconds(self.elapsed_seconds)

    @contextmanager
    def pause_clock(self) -> Iterator[None]:
        paused_at = time.monotonic()
        try:
            yield
        finally:
            self._start_time += time.monotonic() - paused_at


class TrainingClock:
    """Measures a study's training time. It runs only while a cohort is assigned."""

    def __init__(self, study: StudyStore) -> None:
        self._study = study
        self._start_time: float | None = None

    def start_clock(self) -> None:
        if self._start_time is None:
            self._start_time = time.monotonic() - self._study.seconds

    def record_elapsed_seconds(self) -> None:
        if self._start_time is not None:
            self._study.record_elapsed_seconds(time.monotonic() - self._start_time)

    def stop_clock(self) -> None:
        self.record_elapsed_seconds()
        self._start_time = None
