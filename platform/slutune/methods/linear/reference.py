"""The reference that a sweep of any method reports: an untuned linear model without noise."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from slutune.data.table import get_intents, get_languages, select_splits
from slutune.methods.linear.params import LinearParams
from slutune.methods.linear.svm import fit_svm
from slutune.methods.linear.training_set import build_training_set
from slutune.metrics.objective import Scores
from slutune.metrics.scorer import Scorer

# The training time is proportional to rows * (intents + _FEATURE_EXTRACTION_COST).
_FEATURE_EXTRACTION_COST = 30
_MAX_COST = 3_000_000  # about 20 CPU seconds
_MIN_SAMPLED_ROWS_PER_INTENT = 10


@dataclass(frozen=True)
class LinearReference:
    dev: Scores
    test: Scores
    train_row_count: int
    """It is below the number of labeled train rows if the model was trained on a sample."""


def score_linear_reference(table: pa.Table) -> LinearReference | None:
    """Train on the train split of a sweep's `table`, and score its dev and test splits.

    The result is deterministic, and needs no torch. A large train split is sampled. Return None if
    that sample would have too few rows per intent to be informative.
    """
    train = select_splits(table, "train")
    train, intents = train.filter(train["intent"].is_valid()), get_intents(train)
    max_row_count = _MAX_COST // (len(intents) + _FEATURE_EXTRACTION_COST)
    if len(train) > max_row_count:
        if max_row_count < _MIN_SAMPLED_ROWS_PER_INTENT * len(intents):
            return None
        train = train.take(np.random.default_rng(0).permutation(len(train))[:max_row_count])
    params = LinearParams()
    training_set = build_training_set(train, intents, 0, params.max_features, seed=0)
    predictor = fit_svm(training_set, len(intents), params.c, params.max_weights, seed=0)
    trained_languages = get_languages(select_splits(table, "train", "dev"))

    def score_split(split: str) -> Scores:
        scorer = Scorer(select_splits(table, split), intents, trained_languages)
        return scorer.compute_scores(predictor.predict(scorer.texts))

    return LinearReference(score_split("dev"), score_split("test"), len(train))
