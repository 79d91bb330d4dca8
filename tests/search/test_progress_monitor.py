import pytest

from slutune.events import Message, TrainingProgress, TrialFinished
from slutune.search.progress import ProgressMonitor
from slutune.training.protocol import EpochResult


@pytest.fixture
def scheduler(create_harness):
    """A scheduler that has assigned trials 0 to 3, of a budget of 8 trials with 6 epochs each."""
    scheduler = create_harness().create_scheduler()
    scheduler.assign_cohort("tune-trial")
    return scheduler


def create_poller(scheduler, suppressed_messages=frozenset()):
    """Return a function that polls one `ProgressMonitor` and returns the events of that poll."""
    events = []
    monitor = ProgressMonitor(scheduler, events.append, suppressed_messages)

    def poll_events():
        events.clear()
        monitor.emit_updates()
        return list(events)

    return poll_events


def test_progress_has_the_counts_activity_best_trial_and_remaining_time(scheduler):
    poll_events = create_poller(scheduler)
    assert poll_events() == [TrainingProgress(0, 8, 4, "epoch 0/6", "accuracy", None, None)]
    scheduler.working("pre-training")
    assert poll_events()[-1].activity == "pre-training"

    scheduler.working("")
    accuracies = enumerate([0.2, 0.7, 0.4, 0.1])
    scheduler.report_epochs({n: EpochResult(1, {}, {"accuracy": a}, 0.0) for n, a in accuracies})
    scheduler.report_progress(range(4), 1.54)
    [progress] = poll_events()
    assert (progress.activity, progress.best_trial.number) == ("epoch 1.5/6", 1)
    assert progress.remaining_seconds > 0


def test_each_newly_finished_trial_is_emitted_once(scheduler):
    scheduler.fail_trial(0, "failed in an earlier invocation")
    poll_events = create_poller(scheduler)
    scheduler.complete_trial(1, EpochResult(1, {}, {"accuracy": 0.7}, 0.0))
    scheduler.fail_trial(2, "a bug")
    *events, progress = poll_events()
    trials = scheduler.trials
    assert events == [TrialFinished(trials[1], 0.7), TrialFinished(trials[2], None)]
    assert (progress.finished_count, progress.running_count) == (3, 1)
    assert poll_events()[:-1] == []


def test_new_messages_are_emitted_once(scheduler):
    poll_events = create_poller(scheduler, suppressed_messages={"emitted earlier"})
    scheduler.note("emitted earlier")
    scheduler.note("new")
    assert poll_events()[:-1] == [Message("new")]
    assert poll_events()[:-1] == []
