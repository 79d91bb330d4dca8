"""Decides how the trials of a failed cohort are retried, and when a sweep stops retrying."""

import math
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from slutune.results.records import TrialRecord
from slutune.search.failures import WorkerFailure

_MAX_CONSECUTIVE_FAILURES = 8
_CRASHES_BEFORE_SPLITTING = 2
_CRASHES_BEFORE_FAILING = 3

RetryAction = Literal["resume", "split", "isolate", "fail"]
"""Resume the cohort, split it in halves, retry each trial alone, or fail its only trial."""


class RetryPolicy:
    def __init__(self) -> None:
        self.max_cohort_size = sys.maxsize
        """It is halved whenever a cohort runs out of memory."""
        self._crash_counts: Counter[object] = Counter()
        self._consecutive_failures: list[TrialRecord] = []

    def select_action(
        self, trials: Sequence[TrialRecord], failure: WorkerFailure, activity: str
    ) -> RetryAction:
        """Return the action for a cohort of `trials` that stopped during `activity`.

        A batched step cannot attribute an exception to one member, so a trial fails only when it
        fails alone. A crash counts against trials only if it recurs without progress, because
        preemption also causes crashes.
        """
        if failure.cause == "crash":
            progress = activity, *((trial.number, len(trial.epochs)) for trial in trials)
            self._crash_counts[progress] += 1
            limit = _CRASHES_BEFORE_SPLITTING if len(trials) > 1 else _CRASHES_BEFORE_FAILING
            if self._crash_counts[progress] < limit:
                return "resume"
        if len(trials) == 1:
            return "fail"
        if failure.cause == "error":
            return "isolate"
        self.max_cohort_size = min(self.max_cohort_size, math.ceil(len(trials) / 2))
        return "split"

    def record_failure(self, trial: TrialRecord) -> None:
        self._consecutive_failures.append(trial)

    def record_success(self) -> None:
        self._consecutive_failures.clear()

    def get_persistent_failure(self) -> TrialRecord | None:
        """Return the first of many consecutive failures, if they span several cohorts."""
        failures = self._consecutive_failures
        if len(failures) < _MAX_CONSECUTIVE_FAILURES:
            return None
        return failures[0] if len({trial.cohort for trial in failures}) > 1 else None
