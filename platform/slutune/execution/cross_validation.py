"""A worker task that scores one parameter set by cross-validation over the train and dev rows."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from slutune.data import arrays
from slutune.data.sentence_groups import group_rows
from slutune.data.table import count_rows, replace_column
from slutune.execution.worker_tasks import SilentMonitor
from slutune.metrics.objective import Scores
from slutune.spec.space import ParamValues
from slutune.storage.paths import StoragePath
from slutune.training.protocol import Cohort, EpochDecision, EpochResult, TrainingContext

if TYPE_CHECKING:
    from slutune.compute.device import Device


def cross_validate(
    context: TrainingContext, device: Device, params: ParamValues, fold_count: int
) -> Scores:
    """Return the mean scores of the folds, weighted by their rows. Empty if training diverges.

    Each fold is scored after its last epoch. Selecting its best epoch would favor long training.
    """
    from slutune.compute.distributed import ProcessGroup
    from slutune.training.loop import train_cohort

    cohort = Cohort(context.task.seed, {0: params | {"patience": None}})
    weighted_scores = defaultdict(list)
    # An intent that only dev has is not in `task.intents`, so it has no logit to train.
    rows = context.task.table
    is_unlabeled = arrays.to_mask(rows["intent"].is_null())
    rows = rows.filter(is_unlabeled | arrays.is_in(rows["intent"], context.task.intents))
    for table in generate_folds(rows, fold_count):
        reporter = _LastEpochReporter()
        with TemporaryDirectory() as directory:
            fold_context = replace(
                context,
                task=replace(context.task, table=table),
                trials_directory=StoragePath.from_path(Path(directory)),
                checkpoint_seconds=math.inf,
            )
            train_cohort(cohort, fold_context, reporter, device, ProcessGroup())
        if not reporter.scores:
            return {}
        for metric, score in reporter.scores.items():
            weighted_scores[metric].append((score, count_rows(table)["dev"]))
    return {
        metric: float(np.average([score for score, _ in pairs], weights=[n for _, n in pairs]))
        for metric, pairs in weighted_scores.items()
    }


def generate_folds(table: pa.Table, fold_count: int) -> Iterator[pa.Table]:
    """Yield `table` with each fold as its dev split. The rows of one sentence share a fold.

    Unlabeled rows stay in train, as do those of an intent that train would otherwise lack.
    """
    group_ids, keys = group_rows(table)
    folds = (np.random.default_rng(0).permutation(len(keys)) % fold_count)[group_ids]
    intent_codes = arrays.encode_categories(table["intent"])
    for fold in range(fold_count):
        trained_codes = intent_codes[(folds != fold) & (intent_codes >= 0)]
        is_held_out = (folds == fold) & np.isin(intent_codes, trained_codes)
        if is_held_out.any():
            yield replace_column(table, "split", pa.array(np.where(is_held_out, "dev", "train")))


class _LastEpochReporter(SilentMonitor):
    """The `TrialReporter` of a cohort with one trial."""

    def __init__(self) -> None:
        self.scores: Scores = {}

    def report_progress(self, trial_numbers: Collection[int], epochs_done: float) -> None:
        pass

    def report_epochs(self, epochs: Mapping[int, EpochResult]) -> EpochDecision:
        self.scores = epochs[0].dev if epochs else {}
        return EpochDecision(frozenset(epochs))

    def complete_trial(self, trial_number: int, best_epoch: EpochResult) -> None:
        pass

    def fail_trial(self, trial_number: int, error: str) -> None:
        pass
