"""How `search.minutes` limits the search."""

import threading
import time

import pytest

from slutune.orchestration.session import create_schedulers
from slutune.search.failures import WorkerFailure
from slutune.training.protocol import EpochResult


def create_epoch(number):
    return EpochResult(number, {}, {"accuracy": 0.1 * number}, 0.0)


def complete_cohort(scheduler):
    """Report one epoch for each trial of a new cohort, and complete the trials."""
    epochs = dict.fromkeys(scheduler.assign_cohort("tune-trial").members, create_epoch(1))
    scheduler.report_epochs(epochs)
    for number, epoch in epochs.items():
        scheduler.complete_trial(number, epoch)
    scheduler.release_cohort("tune-trial")


def test_exhausted_budget_does_not_finish_a_trial_during_a_replay(create_harness):
    scheduler = create_harness("search={trials: 1, minutes: 1e-9}").create_scheduler()
    scheduler.assign_cohort("tune-trial")
    for number in (1, 2, 3):
        scheduler.report_epochs({0: create_epoch(number)})
    decisions = [scheduler.report_epochs({0: create_epoch(number)}) for number in (1, 2, 3)]
    assert [decision.should_finish for decision in decisions] == [False, False, True]


def test_exhausted_budget_completes_trials_and_persists_across_invocations(create_harness):
    harness = create_harness("search={minutes: 1e-6, cohort: 2}", "params.epochs=1000")
    trials = harness.run_search().trials
    assert [(trial.state, len(trial.epochs)) for trial in trials] == [("complete", 1)] * 2
    assert trials[0].note == "The time budget ran out."
    assert not harness.create_scheduler().has_work


def test_resumed_sweep_reserves_time_at_the_throughput_of_its_earlier_workers(create_harness):
    harness = create_harness("search={minutes: 10, cohort: 1}")
    scheduler = harness.create_scheduler()
    scheduler.flops_per_second = 1e6
    complete_cohort(scheduler)
    resumed_budget = harness.create_scheduler().time_budget
    assert resumed_budget.finalization_seconds == scheduler.time_budget.finalization_seconds


@pytest.mark.parametrize(("fold_seconds", "is_reserved"), [(100, True), (400, False)])
def test_time_is_reserved_only_for_cross_validation_that_can_finish(
    create_harness, monkeypatch, fold_seconds, is_reserved
):
    scheduler = create_harness("search={minutes: 10, cohort: 1}").create_scheduler()
    monkeypatch.setattr(scheduler, "_estimate_fold_seconds", lambda trials: fold_seconds)
    complete_cohort(scheduler)
    assert (scheduler.time_budget.finalization_seconds > fold_seconds) == is_reserved


def get_verdict_reservation(scheduler):
    return scheduler.time_budget.training_seconds - scheduler.remaining_seconds


def test_search_reserves_time_per_verdict_run_up_to_half_of_the_budget(create_harness):
    harness = create_harness("search.trials=2", "search.minutes=100", "params.epochs=1")
    scheduler = harness.create_scheduler()
    complete_cohort(scheduler)
    scheduler.study.record_elapsed_seconds(20)  # 10 s per trial, and the verdict has 15 runs.
    assert get_verdict_reservation(harness.create_scheduler()) == pytest.approx(150, abs=1)
    scheduler.study.record_elapsed_seconds(2000)
    assert get_verdict_reservation(harness.create_scheduler()) == pytest.approx(3000, rel=0.01)


def test_search_reserves_time_per_verdict_cohort_if_its_cohorts_are_large(create_harness):
    harness = create_harness("search={trials: 8, cohort: 8, minutes: 100}", "params.epochs=1")
    scheduler = harness.create_scheduler()
    complete_cohort(scheduler)
    scheduler.study.record_elapsed_seconds(20)  # 20 s per cohort, and the verdict has 6 cohorts.
    assert get_verdict_reservation(scheduler) == pytest.approx(120, abs=1)


def test_time_before_training_counts_in_this_invocation_and_in_later_ones(create_harness):
    harness = create_harness("search={minutes: 100, verdict: off}")
    scheduler, _ = create_schedulers(
        harness.resolved_spec,
        harness.task,
        harness.directory,
        threading.Event(),
        started_at=time.time() - 4000,
    )
    complete_cohort(scheduler)
    for budget in (scheduler.time_budget, harness.create_scheduler().time_budget):
        assert budget.remaining_seconds == pytest.approx(2000, abs=60)
        assert budget.training_seconds < budget.remaining_seconds - 10


def test_trial_finishes_if_its_next_epoch_would_end_after_the_budget(create_harness):
    harness = create_harness("search={minutes: 100, verdict: off, cohort: 1}")
    scheduler = harness.create_scheduler()
    scheduler.assign_cohort("tune-trial")
    scheduler.study.record_elapsed_seconds(3500)
    scheduler = harness.create_scheduler()
    scheduler.assign_cohort("tune-trial")
    epoch = EpochResult(1, {}, {"accuracy": 0.5}, scheduler.trials[0].started_at + 3500)
    assert scheduler.report_epochs({0: epoch}).should_finish
    scheduler.complete_trial(0, epoch)
    scheduler.release_cohort("tune-trial")
    assert scheduler.remaining_seconds > 2000
    assert not scheduler.has_work  # A new trial could not finish an epoch either.


def test_pretraining_does_not_count_as_the_duration_of_an_epoch(create_harness):
    scheduler = create_harness("search={minutes: 10, verdict: off, cohort: 1}").create_scheduler()
    scheduler.assign_cohort("tune-trial")
    trials = scheduler.study.trials
    trials[0] = trials[0].model_copy(update={"started_at": time.time() - 3500})
    scheduler._training_clock._start_time -= 3500
    scheduler.working("")
    epoch = EpochResult(1, {}, {"accuracy": 0.5}, time.time() + 1)
    assert not scheduler.report_epochs({0: epoch}).should_finish


def test_cohort_past_the_deadline_is_aborted_without_failing_and_is_resumable(create_harness):
    harness = create_harness("search={minutes: 100, verdict: off, cohort: 1}")
    scheduler = harness.create_scheduler()
    scheduler.assign_cohort("slow")
    scheduler.study.record_total_seconds(7000)
    assert not harness.create_scheduler().is_deadline_exceeded  # There is no model to publish yet.
    complete_cohort(scheduler)
    scheduler.time_budget.limit_seconds = 1e-6
    assert scheduler.is_deadline_exceeded
    scheduler.release_cohort("slow", WorkerFailure.from_exception(TimeoutError()))
    assert [trial.state for trial in scheduler.trials] == ["running", "complete"]
    assert not scheduler.has_work
    assert list(harness.create_scheduler().assign_cohort("tune-trial").members) == [0]
