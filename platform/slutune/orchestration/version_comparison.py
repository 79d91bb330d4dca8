"""Compares the published model with the previous version of its registered model."""

import numpy as np

from slutune.comparison.interval import compute_difference
from slutune.core.errors import SweepError
from slutune.execution.executor import RayExecutor
from slutune.execution.worker_tasks import compute_version_counts
from slutune.metrics.scorer import Scorer
from slutune.orchestration.arm_evaluation import ArmEvaluator
from slutune.results.artifacts import REGISTRATION_DIRECTORY_PREFIX
from slutune.results.summary import VersionComparison
from slutune.results.sweep_directory import SweepDirectory


def compare_with_previous_version(
    evaluator: ArmEvaluator, executor: RayExecutor, directory: SweepDirectory
) -> VersionComparison | None:
    """Return None if there is no previous version. Raise `SweepError` if it can't be compared."""
    from slutune.tracking.previous_version import download_previous_version  # It imports MLflow.

    scheduler = evaluator.scheduler
    name = scheduler.resolved_spec.spec.registered_name
    previous_directory = directory / f"{REGISTRATION_DIRECTORY_PREFIX}previous"
    try:
        if (previous := download_previous_version(name, directory, previous_directory)) is None:
            return None
        test_table = evaluator.test_table.filter(evaluator.test_table["intent"].is_valid())
        is_trained = previous.find_trained_rows(test_table)
        if is_trained is None:
            raise SweepError(
                f"The training texts of version {previous.version} are unknown. "
                f"Run the sweep {previous.sweep_name} again to record them."
            )
        if is_trained.all():
            raise SweepError(f"Version {previous.version} was trained on every test row.")
        test_table = test_table.filter(~is_trained)
        methods = {c.method_name: c.method for c in scheduler.resolved_spec.candidates}
        counts, previous_counts = (
            executor.run_task(scheduler.context, compute_version_counts, path, test_table, methods)
            for path in (directory / "model", previous_directory)
        )
    finally:
        previous_directory.remove_tree()
    sentence_ids = Scorer(test_table, scheduler.context.task.intents).get_sentence_ids()
    metrics = [metric for metric in counts if metric in previous_counts]
    return VersionComparison(
        version=previous.version,
        sweep=previous.sweep_name,
        rows=len(test_table),
        excluded_rows=int(np.sum(is_trained)),
        previous_test={metric: previous_counts[metric].value for metric in metrics},
        test={metric: counts[metric].value for metric in metrics},
        differences={
            # Two equal runs of each model have no variance over seeds.
            metric: compute_difference(
                [counts[metric]] * 2, [previous_counts[metric]] * 2, sentence_ids
            )
            for metric in metrics
            if len(counts[metric].rows)
        },
    )
