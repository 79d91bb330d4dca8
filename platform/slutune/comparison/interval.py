"""The 95% confidence interval of the difference between two arms, over sentences and seeds."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from slutune.metrics.counts import MetricCounts
from slutune.results.summary import Difference, Finding


def compute_difference(
    first_runs: Sequence[MetricCounts],
    second_runs: Sequence[MetricCounts],
    sentence_ids: NDArray[np.int64],
) -> Difference:
    """Return the first arm's metric minus the second's, paired by seed and by sentence.

    Each arm has one run per seed. `sentence_ids` has one id per test row.
    """
    pairs = list(zip(first_runs, second_runs, strict=True))
    seed_differences = np.array([first.value - second.value for first, second in pairs])
    influences = [
        first.compute_influence(sentence_ids) - second.compute_influence(sentence_ids)
        for first, second in pairs
    ]
    sentence_count = max(2, len(np.unique(sentence_ids[first_runs[0].rows])))
    # The last term is a pseudo-count of one differing sentence. Without it, a few sentences with
    # equal differences would have zero variance.
    sentence_variance = (np.mean(influences, 0) ** 2).sum() * (sentence_count - 1) / sentence_count
    sentence_variance += sentence_count**-2
    seed_variance = seed_differences.var(ddof=1) / len(pairs)
    # Cochran and Cox's t. In simulation, Welch's covers only 93% when the variance of three seeds
    # dominates.
    weighted_quantiles = sentence_variance * stdtrit(sentence_count - 1, 0.975)
    weighted_quantiles += seed_variance * stdtrit(len(pairs) - 1, 0.975)
    half_width = float(weighted_quantiles / math.sqrt(sentence_variance + seed_variance))
    mean = float(seed_differences.mean())
    finding: Finding = "no detectable difference"
    if abs(mean) > half_width:
        finding = "better" if mean > 0 else "worse"
    low, high = max(-1.0, mean - half_width), min(1.0, mean + half_width)
    return Difference(difference=mean, low=low, high=high, finding=finding)
