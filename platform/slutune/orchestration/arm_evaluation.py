"""Retrains arms on fresh seeds, and scores the selected arms on the test split."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from slutune.comparison.arm_results import ArmDevResult, ArmTestResult, DevComparison
from slutune.comparison.arms import Arm, build_verdict_arms, get_fresh_seeds
from slutune.core.errors import SweepError
from slutune.core.formatting import format_count
from slutune.data.leakage import select_test_rows
from slutune.data.table import get_languages
from slutune.execution.executor import RayExecutor
from slutune.execution.worker_tasks import compute_test_counts
from slutune.methods.base import Task
from slutune.metrics.counts import MetricCounts
from slutune.metrics.scorer import Scorer
from slutune.results.records import TrialRecord, TrialRole
from slutune.results.summary import Verdict
from slutune.search.retrain_scheduler import RetrainScheduler
from slutune.search.search_scheduler import SearchScheduler
from slutune.storage.paths import StoragePath


class ArmEvaluator:
    def __init__(self, scheduler: RetrainScheduler, executor: RayExecutor, full_task: Task) -> None:
        """Unlike the task of `scheduler`, `full_task` includes the test rows."""
        self.scheduler = scheduler
        self.test_table = select_test_rows(full_task.table)
        self._executor = executor
        self._full_task = full_task

    @cached_property
    def test_sentence_ids(self) -> NDArray[np.int64]:
        task = self.scheduler.context.task
        return Scorer(self.test_table, task.intents, get_languages(task.table)).get_sentence_ids()

    def compare_arms(
        self, search: SearchScheduler, ranked_trials: Sequence[TrialRecord]
    ) -> DevComparison | None:
        """Retrain the top trials, the paper's settings and the baseline, within the time budget.

        All arms belong to the candidate of the first of `ranked_trials`.
        """
        config = search.resolved_spec.spec.search
        if config.verdict is None:
            return None
        candidate = search.resolved_spec.get_candidate(ranked_trials[0].candidate)
        trials = [trial for trial in ranked_trials if trial.candidate == candidate.key]
        top_params = {
            trial.number: search.get_params(trial) for trial in trials[: config.verdict.top]
        }
        groups = build_verdict_arms(candidate, config.verdict, top_params)
        all_arms = [arm for arms in groups.values() for arm in arms]
        seeds = self.retrain_arms(all_arms, "verdict", is_time_limited=True)
        results = {group: self.get_dev_results(arms, seeds) for group, arms in groups.items()}
        return DevComparison(config.verdict.seeds, seeds, results)

    def retrain_arms(
        self, arms: Sequence[Arm], role: TrialRole, *, is_time_limited: bool = False
    ) -> list[int]:
        """Train `arms` on each fresh seed, and return the seeds on which all have finished."""
        seeds = get_fresh_seeds(self.scheduler.resolved_spec)
        self.scheduler.request_runs(arms, seeds, role, is_time_limited=is_time_limited)
        self._run_requests(f"Retraining on {format_count(len(seeds), 'fresh seed')}")

        def is_run_finished(arm: Arm, seed: int) -> bool:
            run = self.scheduler.find_run(arm, seed)
            return run is not None and run.state != "running"

        return [seed for seed in seeds if all(is_run_finished(arm, seed) for arm in arms)]

    def get_dev_results(self, arms: Sequence[Arm], seeds: Sequence[int]) -> list[ArmDevResult]:
        find_run = self.scheduler.find_run
        return [
            ArmDevResult(arm, [run for seed in seeds if (run := find_run(arm, seed))])
            for arm in arms
        ]

    def evaluate_arms_on_test(
        self, arms: Sequence[Arm], seeds: Sequence[int], role: TrialRole
    ) -> list[ArmTestResult]:
        self.scheduler.request_runs(arms, seeds, role, requires_models=True)
        self._run_requests("Retraining the runs whose models are missing or corrupt")
        results = self.get_dev_results(arms, seeds)
        if error := next((result.error for result in results if result.error), None):
            raise SweepError(f"A run that had completed before has now failed:\n{error}")
        self.run_test_stages(arms[0].candidate)
        numbers = [run.number for run in self.scheduler.trials]
        directories = [self.scheduler.context.get_model_directory(number) for number in numbers]
        counts = self.compute_test_counts(arms[0].candidate, directories)
        counts_by_run = dict(zip(numbers, counts, strict=True))
        return [
            ArmTestResult(result.arm, result.runs, [counts_by_run[r.number] for r in result.runs])
            for result in results
        ]

    def compute_test_counts(
        self, candidate_key: str, model_directories: Sequence[StoragePath]
    ) -> list[dict[str, MetricCounts]]:
        context = self.scheduler.contexts[candidate_key]
        return self._executor.run_task(
            context, compute_test_counts, model_directories, self.test_table
        )

    def retrain_trial(self, trial: TrialRecord) -> StoragePath:
        """Repeat a complete trial of the search on its own seed. Return the model's directory."""
        arm = Arm(trial.name, self.scheduler.get_params(trial), candidate=trial.candidate)
        # The time budget may have ended the trial before its last epoch.
        self.scheduler.request_runs(
            [arm], [trial.seed], "verdict", requires_models=True, epoch_limit=len(trial.epochs)
        )
        self._run_requests(f"Retraining {trial.name}, whose model is missing or corrupt")
        [run] = self.scheduler.trials
        if run.state != "complete":
            raise SweepError(f"A trial that had completed before has now failed:\n{run.note}")
        return self.scheduler.context.get_model_directory(run.number)

    def run_test_stages(self, candidate_key: str) -> None:
        """Run the stages on the test rows. Run earlier, they would share batches with train."""
        resolved_spec = self.scheduler.resolved_spec
        candidate = resolved_spec.get_candidate(candidate_key)
        stages = candidate.get_stages(resolved_spec.select_task(self._full_task, candidate))
        self._executor.run_stages(self.scheduler.contexts[candidate_key], stages, " (test split)")

    def delete_unused_models(self, verdict: Verdict | None) -> None:
        """Keep only the selected arms' models, which an ablation or a later verdict reuses."""
        if verdict and verdict.is_short:  # Any arm may still be selected.
            return
        selected_arms = verdict.sides.values() if verdict else ()
        self.scheduler.delete_models_except({run.run for arm in selected_arms for run in arm.runs})

    def _run_requests(self, title: str) -> None:
        self._executor.run_trials(self.scheduler, title)
        self.scheduler.raise_persistent_failure()
