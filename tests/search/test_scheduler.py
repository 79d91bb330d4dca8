"""The search scheduler with the real training loop and a real Optuna study, without Ray."""

import itertools

import optuna
import pytest
from optuna.trial import TrialState

from slutune.data.table import select_splits
from slutune.model import Model
from slutune.results.records import COMPLETE_STATES, rank_trials, select_best_trial
from slutune.storage.uris import build_sqlite_url
from slutune.training.protocol import EpochResult


def create_epoch(number, accuracy):
    return EpochResult(number, {}, {"accuracy": accuracy}, 0.0)


def get_outcomes(scheduler):
    return [(trial.state, trial.params, trial.best_epoch.dev) for trial in scheduler.trials]


def test_search_starts_at_the_papers_params_prunes_and_stores_best_values(finished_search):
    harness, scheduler = finished_search
    storage = build_sqlite_url(harness.path / "optuna.db")
    optuna_trials = optuna.load_study(study_name="tiny", storage=storage).trials
    paper_params = {"lambda": 0.5, "tau": 0.5, "margin": 1.0, "unsupervised_weight": 1.0}
    assert optuna_trials[0].params == paper_params
    assert len({str(trial.params) for trial in optuna_trials}) == len(optuna_trials) == 8
    assert {trial.state for trial in optuna_trials} == {TrialState.COMPLETE, TrialState.PRUNED}
    for record, optuna_trial in zip(scheduler.trials, optuna_trials, strict=True):
        assert optuna_trial.value == max(epoch.dev["accuracy"] for epoch in record.epochs)
        assert len(record.epochs) == (4 if record.state == "complete" else 2)

    history = scheduler.study.history
    best_trial = select_best_trial(history, COMPLETE_STATES)
    assert history.get_value(best_trial) == max(trial.value for trial in optuna_trials)


def test_only_the_three_best_trials_keep_their_models(finished_search):
    harness, scheduler = finished_search
    ranked_trials = rank_trials(scheduler.study.history, COMPLETE_STATES)
    assert len(ranked_trials) > 3
    expected_names = sorted(str(trial.number) for trial in ranked_trials[:3])
    assert harness.context.trials_directory.list_names() == expected_names


def test_training_context_excludes_the_test_split(finished_search):
    harness, _ = finished_search
    assert set(harness.context.task.table["split"].to_pylist()) == {"train", "dev"}


def test_saved_model_is_from_the_best_epoch_rather_than_the_last(create_harness):
    harness = create_harness(
        "search.trials=1",
        "params.learning_rate=0.2",
        "params.schedule=constant",
        "params.epochs=12",
    )
    [trial] = harness.run_search().trials
    assert trial.dev["accuracy"] > trial.epochs[-1].dev["accuracy"]
    model = Model.load(harness.context.get_model_directory(0))
    assert model.evaluate(select_splits(harness.resolved_spec.table, "dev")) == trial.dev


def test_early_stopping_completes_a_trial(create_harness):
    harness = create_harness("search.trials=1", "params.epochs=99", "params.patience=2")
    [trial] = harness.run_search().trials
    assert (trial.state, len(trial.epochs)) == ("complete", trial.best_epoch.number + 2)


@pytest.mark.parametrize("checkpoint_seconds", [0, 1000])
@pytest.mark.parametrize(
    "last_report",
    [1, 3, 4, 6],
    ids=["before_rung", "after_rung", "at_last_epoch", "at_rung_of_second_cohort"],
)
def test_killed_search_resumes_to_the_same_result(
    create_harness, finished_search, last_report, checkpoint_seconds
):
    harness = create_harness(
        "params.epochs=4", f"resources.checkpoint_seconds={checkpoint_seconds}"
    )
    scheduler, report_numbers = harness.create_scheduler(), itertools.count(1)
    report_epochs = scheduler.report_epochs

    def report_then_exit(epochs):
        decision = report_epochs(epochs)
        if next(report_numbers) == last_report:
            raise SystemExit
        return decision

    scheduler.report_epochs = report_then_exit
    with pytest.raises(SystemExit):
        harness.run_search(scheduler)
    resumed, reloaded = harness.run_search(), harness.create_scheduler()
    assert get_outcomes(resumed) == get_outcomes(finished_search[1]) == get_outcomes(reloaded)
    assert [t.epochs for t in reloaded.trials] == [t.epochs for t in resumed.trials]


def test_replayed_epoch_does_not_change_the_study(create_harness):
    harness = create_harness("search.trials=1")
    scheduler = harness.create_scheduler()
    scheduler.assign_cohort("tune-trial")
    for number, accuracy in [(1, 0.6), (2, 0.9), (1, 0.95), (2, 0.1), (3, 0.7)]:
        scheduler.report_epochs({0: create_epoch(number, accuracy)})
    [trial] = harness.create_scheduler().trials
    assert trial.epochs == (create_epoch(1, 0.6), create_epoch(2, 0.9), create_epoch(3, 0.7))
    assert trial.best_epoch == create_epoch(2, 0.9)
