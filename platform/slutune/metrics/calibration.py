"""Fits a model's temperature and N-best weights on dev.

After temperature scaling (Guo et al. 2017), 80% of predictions with confidence 0.8 are correct.
"""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax

from slutune.inference.nbest import NbestLists, NbestWeights

_MAX_LOG_TEMPERATURE = math.log(20)
# The standard deviation of a Gaussian prior that keeps N-best weights near uniform on few rows.
_NBEST_PRIOR_STD = 2.0
_MIN_PROBABILITY = 1e-9


def fit_temperature(logits: NDArray[np.float32], gold_indices: NDArray[np.int64]) -> float:
    """Return the temperature that minimizes the cross-entropy. It changes no predicted intent.

    `logits` has shape [row_count, intent_count]. Rows whose gold index is at least `intent_count`
    have an intent that the model lacks, and are ignored.
    """
    rows = np.flatnonzero(gold_indices < logits.shape[1])
    if not len(rows):
        return 1.0
    logits, gold_indices = logits[rows].astype(np.float64), gold_indices[rows]
    # Platt's label smoothing. Without it, a dev split with no errors would yield confidences of 1.
    smoothing = 1 / (len(rows) + 2)

    def compute_loss(log_temperature: float) -> float:
        log_probs = log_softmax(logits / math.exp(log_temperature), axis=-1)
        gold_log_probs = log_probs[np.arange(len(gold_indices)), gold_indices]
        return -(1 - smoothing) * gold_log_probs.mean() - smoothing * log_probs.mean()

    bounds = (-_MAX_LOG_TEMPERATURE, _MAX_LOG_TEMPERATURE)
    return math.exp(minimize_scalar(compute_loss, bounds=bounds).x)


def fit_nbest_weights(
    lists: NbestLists,
    logits: NDArray[np.float32],
    gold_indices: NDArray[np.int64],
    temperature: float,
) -> NbestWeights:
    """Return the weights that minimize the cross-entropy of the lists' combined predictions.

    `logits` has a row per distinct text, and `gold_indices` has an item per list.
    """
    probabilities = lists.compute_probabilities(logits, temperature)
    is_gold = gold_indices[lists.list_indices, None] == np.arange(logits.shape[1])
    gold_probabilities = (probabilities * is_gold).sum(-1)
    # Recognizers' scores have different scales, so the prior applies in units of the typical gap.
    gaps = -lists.score_gaps[lists.score_gaps < 0]
    score_scale = 1 / float(np.median(gaps)) if len(gaps) else 0.0

    def create_weights(values: NDArray[np.float64]) -> NbestWeights:
        return NbestWeights(score=values[0] * score_scale, rank=values[1])

    def compute_loss(values: NDArray[np.float64]) -> float:
        weights = lists.compute_weights(create_weights(values))
        likelihoods = np.add.reduceat(weights * gold_probabilities, lists.starts)
        penalty = np.square(values / _NBEST_PRIOR_STD).sum() / 2
        return penalty - np.log(likelihoods + _MIN_PROBABILITY).sum()

    return create_weights(minimize(compute_loss, np.zeros(2), bounds=[(0, None)] * 2).x)
