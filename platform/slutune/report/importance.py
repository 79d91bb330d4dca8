"""Estimates the importance of each searched parameter that has enough distinct sampled values."""

import math

import optuna
from optuna.distributions import BaseDistribution, json_to_distribution

from slutune.results.records import TrialHistory

MIN_TRIAL_COUNT = 12
MIN_DISTINCT_VALUES = 6
# Optuna's default of 0.1 selects 2 of 16 trials, whose random similarity dominates the estimate.
_TARGET_QUANTILE = 1 / 3


def compute_importances(history: TrialHistory) -> dict[str, float]:
    """Return Optuna's PED-ANOVA importances, or an empty dict if there is too little data.

    A pruned trial is included with its best score, because complete trials are a biased sample.
    """
    trials = [trial for trial in history.trials if trial.state in ("complete", "pruned")]
    distributions = {}
    for name, distribution_json in history.distributions.items():
        distribution = json_to_distribution(distribution_json)
        distinct_count = len({trial.params[name] for trial in trials})
        if distinct_count >= min(MIN_DISTINCT_VALUES, _count_possible_values(distribution)):
            distributions[name] = distribution
    objective_values = {history.get_value(trial) for trial in trials}
    if len(trials) < MIN_TRIAL_COUNT or len(distributions) < 2 or len(objective_values) < 2:
        return {}
    study = optuna.create_study(direction="maximize")
    study.add_trials(
        optuna.trial.create_trial(
            value=history.get_value(trial),
            params={name: trial.params[name] for name in distributions},
            distributions=distributions,
        )
        for trial in trials
    )
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=_TARGET_QUANTILE)
    return optuna.importance.get_param_importances(study, evaluator=evaluator)


def _count_possible_values(distribution: BaseDistribution) -> float:
    fields = vars(distribution)
    if "choices" in fields:
        return len(fields["choices"])
    if not fields["step"]:
        return math.inf
    step_count: int = round((fields["high"] - fields["low"]) / fields["step"])
    return step_count + 1
