import numpy as np
import pytest
from scipy.special import expit

from slutune.comparison.interval import compute_difference
from slutune.metrics.counts import MetricCounts


def build_accuracy_counts(is_correct):
    """Return one `MetricCounts` per seed. `is_correct` has the shape [seeds, rows]."""
    return [MetricCounts.from_rows(np.arange(len(row)), row) for row in np.asarray(is_correct)]


def build_macro_f1_counts(gold, predicted):
    return MetricCounts.from_rows(np.arange(len(gold)), gold == predicted, parts=[gold, predicted])


def test_interval_matches_a_manual_calculation():
    better = build_accuracy_counts([[1] * count + [0] * (100 - count) for count in (20, 30, 40)])
    worse = build_accuracy_counts(np.zeros((3, 100)))
    result = compute_difference(better, worse, np.arange(100))
    # Averaged over the seeds, 20 sentences differ by 1, 10 by 2/3, 10 by 1/3 and 60 by 0.
    sentence_variance = (20 + 10 * 4 / 9 + 10 / 9 - 100 * 0.3**2) / 99 / 100 + 1 / 100**2
    seed_variance = 0.1**2 / 3
    # The 97.5% quantiles of Student's t with 99 and 2 degrees of freedom.
    weighted_quantiles = 1.98422 * sentence_variance + 4.30265 * seed_variance
    half_width = weighted_quantiles / (sentence_variance + seed_variance) ** 0.5
    assert (result.low, result.difference, result.high) == pytest.approx(
        (0.3 - half_width, 0.3, 0.3 + half_width), abs=1e-5
    )
    assert result.finding == "better"
    assert compute_difference(worse, better, np.arange(100)).finding == "worse"


def test_three_sentences_with_equal_differences_are_not_significant():
    better, worse = build_accuracy_counts(np.ones((3, 3))), build_accuracy_counts(np.zeros((3, 3)))
    assert compute_difference(better, worse, np.arange(3)).finding == "no detectable difference"


@pytest.mark.parametrize(
    ("sentence_count", "rows_per_sentence", "seed_noise", "sentence_noise"),
    [(500, 1, 0, 1), (500, 1, 0.3, 0.3), (2000, 1, 0.6, 1), (60, 1, 0.1, 1), (100, 8, 0.1, 3)],
)
def test_accuracy_interval_has_nominal_coverage_in_simulation(
    sentence_count, rows_per_sentence, seed_noise, sentence_noise
):
    """The logit of a row being correct sums a sentence effect, a sentence-by-method interaction
    and a seed effect. Gauss-Hermite quadrature gives the true difference."""
    rng = np.random.default_rng(0)
    sentence_ids = np.arange(sentence_count).repeat(rows_per_sentence)
    logit_std = np.hypot(2, np.hypot(seed_noise, sentence_noise))
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    node_differences = expit(2.3 + logit_std * nodes) - expit(2 + logit_std * nodes)
    true_difference = weights @ node_differences / weights.sum()

    def simulate_runs(sentence_effects):
        logits = (sentence_effects + rng.normal(0, sentence_noise, sentence_count))[sentence_ids]
        probabilities = expit(logits + rng.normal(0, seed_noise, (3, 1)))
        return build_accuracy_counts(rng.random(probabilities.shape) < probabilities)

    is_covered = []
    for _ in range(600):
        effects = rng.normal(2, 2, sentence_count)
        better, worse = simulate_runs(effects + 0.3), simulate_runs(effects)
        result = compute_difference(better, worse, sentence_ids)
        is_covered.append(result.low <= true_difference <= result.high)
    assert 0.935 <= np.mean(is_covered) < 1  # 600 samples have a standard error of 0.009.


def test_macro_f1_interval_has_nominal_coverage_with_rare_classes():
    rng, class_weights = np.random.default_rng(0), 1 / np.arange(1, 61) ** 1.5

    def simulate_runs(gold):
        predicted = np.where(rng.random(300) < 0.8, gold, rng.integers(60, size=300))
        return [build_macro_f1_counts(gold, predicted)] * 3

    findings = [
        compute_difference(simulate_runs(gold), simulate_runs(gold), np.arange(300)).finding
        for gold in rng.choice(60, (300, 300), p=class_weights / class_weights.sum())
    ]
    assert findings.count("no detectable difference") >= 0.93 * 300


def test_macro_f1_standard_error_matches_the_bootstrap():
    rng = np.random.default_rng(0)
    gold = rng.choice(3, 600, p=[0.7, 0.2, 0.1])
    predicted = np.where(rng.random(600) < 0.7, gold, rng.integers(3, size=600))
    # With 3,000 resamples, the bootstrap's standard deviation has a relative error of 1.3%.
    resamples = rng.integers(600, size=(3000, 600))
    values = [build_macro_f1_counts(gold[rows], predicted[rows]).value for rows in resamples]
    influence = build_macro_f1_counts(gold, predicted).compute_influence(np.arange(600))
    assert np.linalg.norm(influence) == pytest.approx(np.std(values), rel=0.05)
