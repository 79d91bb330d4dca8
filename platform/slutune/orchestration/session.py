"""One invocation of a sweep, from a validated spec to its results. A later one resumes it."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from slutune.comparison.arms import Arm
from slutune.core.errors import SweepError, UserError
from slutune.data.table import select_splits
from slutune.events import Message, SweepCallback
from slutune.execution.executor import RayExecutor
from slutune.methods.base import Task
from slutune.metrics.objective import Objective
from slutune.orchestration.ablation import compute_ablation_table
from slutune.orchestration.arm_evaluation import ArmEvaluator
from slutune.orchestration.encoders import resolve_encoders
from slutune.orchestration.finalization import SweepFinalizer
from slutune.report.render import write_report
from slutune.results.artifacts import remove_temporary_directories
from slutune.results.identity import (
    initialize_sweep,
    validate_resumable,
)
from slutune.results.snapshot import ProgressSnapshot, validate_no_lost_trials, write_snapshots
from slutune.results.summary import AblationTable, SweepSummary
from slutune.results.sweep_directory import (
    DATABASE_URL_VARIABLE,
    RETRAINING_STUDY,
    SEARCH_STUDY,
    SweepDirectory,
)
from slutune.search.retrain_scheduler import RetrainScheduler
from slutune.search.search_scheduler import SearchScheduler
from slutune.search.study_store import StudyStore
from slutune.search.time_budget import TimeBudget
from slutune.spec.resolved import ResolvedSpec
from slutune.tracking.store import get_configured_uri
from slutune.tracking.tracker import Tracker
from slutune.training.protocol import TrainingContext


@dataclass(frozen=True)
class SweepSession:
    """An open sweep, whose lease this process holds."""

    finalizer: SweepFinalizer
    tracker: Tracker
    emit_event: SweepCallback

    def run_sweep(self) -> SweepSummary:
        finalizer, search = self.finalizer, self.finalizer.search
        with finalizer.executor as executor:
            finalizer.costs.exclude_candidates()
            if search.has_work:
                self._emit_search_start_messages()
            if finalizer.has_incomplete_verdict():  # It has priority for any added time budget.
                finalizer.finalize_sweep()
            executor.run_trials(search, "Searching")
            summary = finalizer.finalize_sweep()
        write_report(finalizer.directory, search.study.history)
        self.tracker.summary = summary
        if not summary.best:
            trial = next(trial for trial in search.trials if trial.state == "failed")
            raise SweepError(f"No trial completed. The first error, in {trial.name}:\n{trial.note}")
        return summary

    def run_ablation(self, arms: Sequence[Arm], summary: SweepSummary) -> AblationTable:
        finalizer = self.finalizer
        with finalizer.executor:
            finalizer.verify_edited_model()
            self.tracker.summary = summary
            table = compute_ablation_table(arms, finalizer.evaluator, finalizer.directory, summary)
        write_report(finalizer.directory, finalizer.search.study.history)
        return table

    def _emit_search_start_messages(self) -> None:
        """Report the skipped candidates and the reference, before any time is spent on trials."""
        search = self.finalizer.search
        for key, reason in search.excluded_candidates.items():
            self.emit_event(Message(f"The candidate {key} is skipped. {reason}", "warning"))
        if (reference := self.finalizer.reference) and reference.dev:
            score = f"dev accuracy {reference.dev['accuracy']:.4f}"
            self.emit_event(Message(f"For reference, an untuned linear model has {score}."))


@contextmanager
def open_session(
    resolved_spec: ResolvedSpec,
    directory: SweepDirectory,
    emit_event: SweepCallback,
    stop_event: threading.Event,
    started_at: float | None = None,
) -> Iterator[SweepSession]:
    """Acquire the lease, and keep `progress.json` and MLflow current until the context exits.

    `started_at` is the Unix time at which the command started.
    """

    def emit_warning(text: str) -> None:
        emit_event(Message(text, "warning"))

    _validate_services(directory)
    with directory.acquire_lease(emit_warning) as lease:
        validate_resumable(directory, resolved_spec)
        # A sweep that has started tolerates an MLflow outage.
        if get_configured_uri() and not directory.read_manifest():
            from slutune.tracking.client import validate_tracking_store  # It imports MLflow.

            validate_tracking_store(resolved_spec.spec.name, directory.output_directory)
        remove_temporary_directories(directory)
        encoders, unavailable_candidates = resolve_encoders(resolved_spec, directory, emit_event)
        task = resolved_spec.create_task(encoders, directory.stage_directory)
        search, retraining = create_schedulers(
            resolved_spec, task, directory, stop_event, lease.verify_ownership, started_at
        )
        search.excluded_candidates |= unavailable_candidates
        if directory.read_manifest():
            initialize_sweep(directory, resolved_spec, encoders)
        executor = RayExecutor(
            resolved_spec,
            search.context,
            directory,
            lease.path,
            emit_event,
            stop_event,
            search.time_budget,
        )
        evaluator = ArmEvaluator(retraining, executor, task)

        def get_snapshot() -> ProgressSnapshot:
            return ProgressSnapshot(
                search=search.study.history,
                retraining=retraining.study.history,
                budget=int(search.trial_budget) if search.trial_budget < math.inf else None,
            )

        tracker = Tracker(
            resolved_spec, directory, get_snapshot, lease.verify_ownership, emit_warning
        )
        with tracker, write_snapshots(directory, get_snapshot, lease.verify_ownership):
            finalizer = SweepFinalizer(search, evaluator, executor, directory, emit_warning)
            yield SweepSession(finalizer, tracker, emit_event)
        task.stages.evict_entries()


def create_training_context(
    resolved_spec: ResolvedSpec, task: Task, directory: SweepDirectory
) -> TrainingContext:
    """Return the search's context for its first candidate's method. It has no test rows."""
    spec = resolved_spec.spec
    return TrainingContext(
        method_name=resolved_spec.candidates[0].method_name,
        method=resolved_spec.method,
        task=replace(task, table=select_splits(task.table, "train", "dev")),
        objective=Objective(spec.search.objective),
        trials_directory=directory / "trials",
        checkpoint_seconds=spec.resources.checkpoint_seconds,
    )


def create_schedulers(
    resolved_spec: ResolvedSpec,
    task: Task,
    directory: SweepDirectory,
    stop_event: threading.Event,
    verify_ownership: Callable[[], None] = lambda: None,
    started_at: float | None = None,
) -> tuple[SearchScheduler, RetrainScheduler]:
    context = create_training_context(resolved_spec, task, directory)
    search_study = StudyStore(directory, SEARCH_STUDY, context.objective, verify_ownership)
    retrain_study = StudyStore(directory, RETRAINING_STUDY, context.objective, verify_ownership)
    validate_no_lost_trials(directory, search_study.history)
    retrain_context = replace(context, trials_directory=directory / "retraining")
    minutes = resolved_spec.spec.search.minutes
    time_budget = TimeBudget(minutes, search_study, retrain_study, started_at or time.time())
    return (
        SearchScheduler(resolved_spec, search_study, context, stop_event, time_budget),
        RetrainScheduler(resolved_spec, retrain_study, retrain_context, stop_event, time_budget),
    )


def _validate_services(directory: SweepDirectory) -> None:
    output_directory, tracking_uri = directory.output_directory, get_configured_uri()
    if output_directory.scheme and not (directory.uses_database and tracking_uri):
        raise UserError(
            f"SQLite cannot store trials and runs in {output_directory}. "
            f"Set {DATABASE_URL_VARIABLE} and MLFLOW_TRACKING_URI, or set --out to a directory."
        )
