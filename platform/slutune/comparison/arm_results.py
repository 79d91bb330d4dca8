"""The dev and test results of arms that were retrained on fresh seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slutune.comparison.arms import Arm
from slutune.comparison.findings import MIN_SEED_COUNT
from slutune.comparison.interval import compute_difference
from slutune.metrics.counts import MetricCounts
from slutune.metrics.objective import Objective, Scores
from slutune.results.records import TrialRecord
from slutune.results.summary import ArmGroup, ArmScores, Difference, RetrainedArm, RunScores


@dataclass(frozen=True)
class ArmDevResult:
    arm: Arm
    runs: Sequence[TrialRecord]
    """One run per seed."""

    @property
    def error(self) -> str | None:
        return next((run.note for run in self.runs if run.state == "failed"), None)

    @property
    def dev(self) -> Scores:
        """The mean dev scores over the seeds. Empty if a run failed or there are no runs."""
        return {} if self.error or not self.runs else _average_scores([r.dev for r in self.runs])


@dataclass(frozen=True)
class ArmTestResult(ArmDevResult):
    test_counts: Sequence[Mapping[str, MetricCounts]]
    """For each run, the counts of each metric on the test split."""

    def to_record[R: ArmScores](self, record_type: type[R], **fields: Any) -> R:
        """Return the scores as `record_type`, with its additional `fields`."""
        runs = [
            RunScores(
                run=run.number,
                seed=run.seed,
                dev=run.dev,
                test={metric: counts.value for metric, counts in run_counts.items()},
            )
            for run, run_counts in zip(self.runs, self.test_counts, strict=True)
        ]
        test = _average_scores([run.test for run in runs])
        return record_type(params=self.arm.params, dev=self.dev, test=test, runs=runs, **fields)

    def compute_differences(
        self, other: ArmTestResult, sentence_ids: NDArray[np.int64]
    ) -> dict[str, Difference]:
        """Return this arm minus `other` in each shared metric. Empty with too few seeds."""
        if len(self.runs) < MIN_SEED_COUNT:
            return {}
        return {
            metric: compute_difference(
                [run_counts[metric] for run_counts in self.test_counts],
                [run_counts[metric] for run_counts in other.test_counts],
                sentence_ids,
            )
            for metric, counts in self.test_counts[0].items()
            if metric in other.test_counts[0] and len(counts.rows)
        }


@dataclass(frozen=True)
class DevComparison:
    """The dev results of every arm of a verdict. No test score influences a selection."""

    requested_seed_count: int
    seeds: Sequence[int]
    """The seeds on which every arm has finished."""
    groups: Mapping[ArmGroup, Sequence[ArmDevResult]]

    @property
    def is_incomplete(self) -> bool:
        return len(self.seeds) < self.requested_seed_count

    def select_arms(self, objective: Objective) -> dict[ArmGroup, Arm]:
        """Return each group's best arm on dev. The result is empty if no tuned arm has a score."""
        selected_arms = {}
        for group, results in self.groups.items():
            if scored_results := [result for result in results if result.dev]:
                selected_arms[group] = objective.select_best(scored_results, lambda r: r.dev).arm
        return selected_arms if "tuned" in selected_arms else {}

    def to_records(self) -> list[RetrainedArm]:
        return [
            RetrainedArm(
                side=group, name=result.arm.name, dev=result.dev or None, error=result.error
            )
            for group, results in self.groups.items()
            for result in results
        ]


def _average_scores(all_scores: Sequence[Scores]) -> Scores:
    return {metric: fmean(scores[metric] for scores in all_scores) for metric in all_scores[0]}
