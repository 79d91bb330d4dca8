"""Converts a scheduler's state to progress events."""

import math
import time

from slutune.events import Message, SweepCallback, TrainingProgress, TrialFinished
from slutune.results.records import SCORED_STATES, TrialRecord, select_best_trial
from slutune.search.scheduler import TrialScheduler


class ProgressMonitor:
    """Polls the scheduler without taking its lock, so that it never delays a cohort."""

    def __init__(
        self, scheduler: TrialScheduler, emit_event: SweepCallback, suppressed_messages: set[str]
    ) -> None:
        """`suppressed_messages` were emitted during an earlier phase of the sweep."""
        self._scheduler = scheduler
        self._emit_event = emit_event
        self._suppressed_messages = suppressed_messages
        self._message_count = 0
        self._finished_numbers = {t.number for t in scheduler.trials if t.state != "running"}
        self._start_time = time.monotonic()
        self._initial_progress = self._sum_progress(scheduler.trials)

    def emit_updates(self) -> None:
        """Emit the messages and finished trials since the last call, and a `TrainingProgress`."""
        scheduler, trials = self._scheduler, self._scheduler.trials
        history = scheduler.study.history.model_copy(update={"trials": tuple(trials)})
        for text in scheduler.messages[self._message_count :]:
            self._message_count += 1
            if text not in self._suppressed_messages:
                self._emit_event(Message(text))
        for trial in trials:
            if trial.state != "running" and trial.number not in self._finished_numbers:
                self._finished_numbers.add(trial.number)
                self._emit_event(TrialFinished(trial, history.get_value(trial)))

        running_trials = [trial for trial in trials if trial.state == "running"]
        budget, remaining_seconds = scheduler.trial_budget, self._estimate_remaining_seconds(trials)
        remaining_seconds += scheduler.estimate_post_trial_seconds()
        if math.isfinite(scheduler.remaining_seconds):
            remaining_seconds = max(
                0, min(remaining_seconds, scheduler.time_budget.remaining_seconds)
            )
        self._emit_event(
            TrainingProgress(
                finished_count=len(self._finished_numbers),
                trial_budget=int(budget) if budget < math.inf else None,
                running_count=len(running_trials),
                activity=self._describe_activity(running_trials[-1]) if running_trials else "",
                objective=history.objective,
                best_trial=select_best_trial(history, SCORED_STATES),
                remaining_seconds=remaining_seconds if remaining_seconds < math.inf else None,
            )
        )

    def _describe_activity(self, trial: TrialRecord) -> str:
        scheduler = self._scheduler
        epochs_done = round(scheduler.get_epoch_progress(trial), 1)
        return (
            scheduler.activity or f"epoch {epochs_done:g}/{scheduler.get_params(trial)['epochs']}"
        )

    def _sum_progress(self, trials: list[TrialRecord]) -> float:
        """Return the number of finished trials plus the completed fraction of the running ones."""
        scheduler = self._scheduler
        return sum(
            scheduler.get_epoch_progress(trial) / scheduler.get_params(trial)["epochs"]
            if trial.state == "running"
            else 1
            for trial in trials
        )

    def _estimate_remaining_seconds(self, trials: list[TrialRecord]) -> float:
        scheduler, progress = self._scheduler, self._sum_progress(trials)
        budget_seconds = max(0, scheduler.remaining_seconds)
        if progress <= self._initial_progress:
            if scheduler.activity:  # Pre-training time does not predict the time per epoch.
                self._start_time = time.monotonic()
            return budget_seconds
        elapsed_seconds = time.monotonic() - self._start_time
        seconds_per_trial = elapsed_seconds / (progress - self._initial_progress)
        return min(seconds_per_trial * (scheduler.trial_budget - progress), budget_seconds)
