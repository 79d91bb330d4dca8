"""How the scheduler classifies and retries each cause of failure."""

import itertools

from fault_injection import FAULT_INJECTING_METHOD
from slutune.core.errors import StorageError
from slutune.search.failures import WorkerFailure, select_root_cause
from slutune.training.protocol import EpochResult


def create_epoch(number):
    return EpochResult(number, {}, {"accuracy": 0.5}, 0.0)


def test_divergence_fails_only_the_affected_trial(create_harness):
    params = "params={learning_rate: [0.01, 1e30], width: 8, epochs: 2}"
    trials = create_harness(params, "search.sampler=grid").run_search().trials
    assert [(trial.cohort, trial.state) for trial in trials] == [(0, "complete"), (0, "failed")]
    assert "NaN" in trials[1].note


def test_exception_fails_only_the_affected_trial(create_harness):
    # The default learning rate does not trigger the third fault.
    params = "params={fault: [none, raise, high_learning_rate], width: 8, epochs: 2}"
    harness = create_harness(FAULT_INJECTING_METHOD, params, "search.sampler=grid")
    trials = harness.run_search().trials
    assert [trial.cohort for trial in trials] == [0, 0, 0]
    assert [trial.state for trial in trials] == ["complete", "failed", "complete"]
    assert trials[1].note.endswith("RuntimeError: injected fault")


def test_search_stops_after_consecutive_failures_across_tune_trials(create_harness):
    scheduler = create_harness("search.trials=100").create_scheduler()
    for number in scheduler.assign_cohort("a").members:
        scheduler.complete_trial(number, create_epoch(1))
    for assigned_id, released_id in itertools.cycle(["ab", "ba"]):
        cohort = scheduler.assign_cohort(assigned_id)
        scheduler.release_cohort(released_id, WorkerFailure("error", "a bug"))
        if not cohort and not scheduler.has_work:
            break
    assert len(scheduler.trials) < 20
    assert scheduler.retry_policies[""].get_persistent_failure().note == "a bug"


def test_out_of_memory_splits_a_cohort_in_halves(create_harness, finished_search):
    scheduler = create_harness(
        FAULT_INJECTING_METHOD,
        "params.max_cohort_size=2",
        "params.epochs=4",
        "resources.checkpoint_seconds=0",
    ).run_search()
    assert [trial.cohort for trial in scheduler.trials] == [0, 0, 0, 0, 4, 4, 6, 6]
    assert scheduler.study.history.count_states()["failed"] == 0
    assert scheduler.messages == [
        "Out of memory in the cohort of trial 0. Cohorts now have up to 2 trials."
    ]
    assert scheduler.trials[0].dev == finished_search[1].trials[0].dev


def test_trial_that_never_fits_in_memory_fails_with_the_error(create_harness):
    harness = create_harness(FAULT_INJECTING_METHOD, "params.max_cohort_size=0", "search.trials=1")
    [trial] = harness.run_search().trials
    assert trial.state == "failed"
    assert "can't allocate memory" in trial.note


def test_crashes_count_only_if_they_recur_without_progress(create_harness):
    scheduler = create_harness("search.trials=4", "search.halving=off").create_scheduler()
    for number in range(1, 6):  # A preemption after every epoch.
        assert list(scheduler.assign_cohort("tune-trial").members) == [0, 1, 2, 3]
        scheduler.report_epochs(dict.fromkeys(range(4), create_epoch(number)))
        scheduler.release_cohort("tune-trial")
    attempts = []
    while scheduler.trials[0].state == "running":
        attempts.append(list(scheduler.assign_cohort("tune-trial").members))
        scheduler.release_cohort("tune-trial")
    assert attempts == [[0, 1, 2, 3], [0, 1], [0, 1], [0], [0], [0]]
    assert scheduler.study.history.count_states()["running"] == 3


def test_storage_error_stops_the_sweep_and_fails_no_trial(create_harness):
    harness = create_harness("search.trials=1", "params.epochs=1")
    (harness.path / "trials").write_text("a file where a directory is required")
    scheduler = harness.run_search()
    assert isinstance(scheduler.fatal_error, StorageError)
    assert [trial.state for trial in scheduler.trials] == ["running"]
    (harness.path / "trials").unlink()
    assert [trial.state for trial in harness.run_search().trials] == ["complete"]


def test_lost_peer_is_not_selected_as_the_root_cause():
    lost_peer = RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer")
    errors = [lost_peer, ValueError("NCCL"), MemoryError()]
    failures = [WorkerFailure.from_exception(error) for error in errors]
    assert [failure.cause for failure in failures] == ["crash", "error", "memory"]
    assert select_root_cause(failures).cause == "memory"
