"""Compares the published models of finished sweeps, from their stored test predictions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from slutune.comparison.interval import compute_difference
from slutune.core.errors import UserError
from slutune.data.arrays import find_indices
from slutune.data.table import get_slots
from slutune.inference.ensemble import ENSEMBLE_METHOD
from slutune.metrics.counts import MetricCounts
from slutune.metrics.objective import SLOT_OBJECTIVES, Scores
from slutune.metrics.scorer import Scorer
from slutune.metrics.slots import compute_slot_counts
from slutune.results.artifacts import read_predictions, read_summary
from slutune.results.records import Record
from slutune.results.summary import Difference, SweepSummary
from slutune.results.sweep_directory import SweepDirectory
from slutune.storage.checksums import CorruptFileError

# Two versions of the normalization spell a few texts of one data set differently.
_MIN_EQUAL_ROW_FRACTION = 0.9


class SweepComparison(Record):
    """One sweep's `model/`. The field names are the keys of `slutune compare --format json`."""

    sweep: str
    method: str
    data_hash: str
    test_rows: int
    test: Scores
    metric: str
    baseline: str | None
    """The first earlier sweep that has `metric` on the same test rows."""
    difference: Difference | None
    """This sweep's `metric` minus that of `baseline`."""
    latency_ms: float | None
    size_mb: float | None
    trials: int
    training_seconds: float


@dataclass(frozen=True)
class FinishedSweep:
    label: str
    summary: SweepSummary
    predictions: pa.Table
    """The test rows that have an intent."""
    normalization: str

    @classmethod
    def read(cls, directory: SweepDirectory, label: str) -> Self | None:
        """Return None if the sweep has not published a model."""
        try:
            summary, predictions = read_summary(directory), read_predictions(directory)
        except CorruptFileError as error:
            raise UserError(f"{error} Run the sweep again to rewrite it.") from error
        if summary is None or summary.test is None or predictions is None:
            return None
        predictions = predictions.filter(predictions["intent"].is_valid())
        return cls(label, summary, predictions, directory.read_normalization())

    @cached_property
    def sentence_ids(self) -> NDArray[np.int64]:
        return Scorer(self.predictions, intents=[]).get_sentence_ids()

    def get_row_keys(self, metric: str) -> list[str]:
        """Return each row's model input and the gold labels that `metric` uses."""
        names = ["text", "asr", "intent", *(["slots"] if metric in SLOT_OBJECTIVES else [])]
        return list(map(repr, self.predictions.select(names).to_pylist()))


def compare_sweeps(sweeps: Sequence[FinishedSweep], metric: str) -> list[SweepComparison]:
    if not any(metric in (sweep.summary.test or {}) for sweep in sweeps):
        raise UserError(f"--metric is {metric}, but none of the sweeps has that test score.")
    baselines: list[FinishedSweep] = []
    comparisons = []
    for sweep in sweeps:
        summary, model = sweep.summary, sweep.summary.model
        assert summary.test is not None
        baseline_label, difference = None, None
        if metric in summary.test:
            for baseline in baselines:
                if difference := _compute_paired_difference(sweep, baseline, metric):
                    baseline_label = baseline.label
                    break
            else:
                baselines.append(sweep)
        comparisons.append(
            SweepComparison(
                sweep=sweep.label,
                method=ENSEMBLE_METHOD if model and len(model.members) > 1 else summary.method,
                data_hash=summary.data.hash,
                test_rows=len(sweep.predictions),
                test=summary.test,
                metric=metric,
                baseline=baseline_label,
                difference=difference,
                latency_ms=model.latency_ms if model else None,
                size_mb=model.size_mb if model else None,
                trials=sum(summary.trials.values()),
                training_seconds=round(summary.seconds.search + summary.seconds.retraining, 1),
            )
        )
    return comparisons


def _compute_paired_difference(
    sweep: FinishedSweep, baseline: FinishedSweep, metric: str
) -> Difference | None:
    """Return None if the two sweeps have different test rows."""
    if (row_indices := _match_rows(sweep, baseline, metric)) is None:
        return None
    counts = _count_metric(sweep.predictions.take(row_indices), metric)
    baseline_counts = _count_metric(baseline.predictions, metric)
    # Each sweep has one model. Two equal runs have no seed variance, leaving that of the sentences.
    return compute_difference([counts] * 2, [baseline_counts] * 2, baseline.sentence_ids)


def _match_rows(
    sweep: FinishedSweep, baseline: FinishedSweep, metric: str
) -> NDArray[np.int64] | None:
    """Return the index in `sweep` of each row of `baseline`, or None if the rows differ."""
    if len(sweep.predictions) != len(baseline.predictions):
        return None
    keys, baseline_keys = (
        np.array(item.get_row_keys(metric), object) for item in (sweep, baseline)
    )
    row_indices = np.argsort(keys, kind="stable")[
        np.argsort(np.argsort(baseline_keys, kind="stable"))
    ]
    if np.array_equal(keys[row_indices], baseline_keys):
        return row_indices
    is_same_data = (
        sweep.normalization != baseline.normalization
        and sweep.predictions["intent"].equals(baseline.predictions["intent"])
        and np.mean(keys == baseline_keys) >= _MIN_EQUAL_ROW_FRACTION
    )
    return np.arange(len(keys)) if is_same_data else None


def _count_metric(predictions: pa.Table, metric: str) -> MetricCounts:
    if metric in SLOT_OBJECTIVES:
        predicted_slots = get_slots(pa.table({"slots": predictions["predicted_slots"]}))
        slots_by_row = {
            row: (gold_slots, predicted_slots[row] or [])
            for row, gold_slots in enumerate(get_slots(predictions))
            if gold_slots is not None
        }
        return compute_slot_counts(slots_by_row)[metric]
    columns = predictions["intent"], predictions["predicted"]
    intents = sorted({intent for column in columns for intent in column.unique().to_pylist()})
    classes = np.stack([find_indices(column, intents) for column in columns])
    parts = classes if metric == "macro_f1" else 0
    return MetricCounts.from_rows(range(len(predictions)), classes[0] == classes[1], parts=parts)
