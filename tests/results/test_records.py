from slutune.results.records import (
    COMPLETE_STATES,
    SCORED_STATES,
    TrialHistory,
    TrialRecord,
    select_best_trial,
)
from slutune.training.protocol import EpochResult


def select_best_number(states, *outcomes):
    """Return the best trial's number. Each outcome is a state and a macro-F1 score, or None."""
    trials = []
    for number, (state, score) in enumerate(outcomes):
        # Accuracy has the opposite order, and must not affect the selection.
        epoch = None
        if score is not None:
            epoch = EpochResult(1, {}, {"accuracy": 1 - score, "macro_f1": score}, 0.0)
        trials.append(
            TrialRecord(number=number, cohort=0, seed=0, params={}, state=state, best_epoch=epoch)
        )
    best_trial = select_best_trial(TrialHistory(objective="macro_f1", trials=trials), states)
    return best_trial and best_trial.number


def test_select_best_trial_considers_only_the_requested_states():
    outcomes = [("complete", 0.4), ("complete", 0.5), ("pruned", 0.6), ("running", 0.7)]
    assert select_best_number(COMPLETE_STATES, *outcomes) == 1
    assert select_best_number(SCORED_STATES, *outcomes[:3]) == 2
    assert select_best_number(SCORED_STATES, *outcomes) == 3


def test_select_best_trial_prefers_the_lower_number_in_a_tie():
    outcomes = [("complete", 0.1), ("complete", 0.5), ("complete", 0.5)]
    assert select_best_number(COMPLETE_STATES, *outcomes) == 1


def test_select_best_trial_never_selects_a_failed_trial():
    assert select_best_number({"complete", "failed"}, ("failed", 0.9), ("complete", 0.0)) == 1


def test_select_best_trial_returns_none_if_no_trial_has_a_score():
    assert select_best_number(SCORED_STATES) is None
    assert select_best_number(SCORED_STATES, ("running", None), ("failed", 0.9)) is None
