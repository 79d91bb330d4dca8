"""`ConsoleCallback` prints each sweep event, in a terminal and in a log."""

import io
from types import SimpleNamespace

import pytest
from rich.console import Console

from slutune import events
from slutune.cli.output import progress
from slutune.cli.output.progress import ConsoleCallback
from slutune.data.summary import DataSummary
from slutune.results.overview import SweepOverview
from slutune.results.records import TrialRecord
from slutune.spec.schema import SearchConfig
from slutune.training.protocol import EpochResult

HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"
EPOCH = EpochResult(number=1, losses={}, dev={"accuracy": 0.75}, time=0.0)
TRIAL = TrialRecord(
    number=4,
    cohort=0,
    seed=7,
    params={"margin": 0.5},
    state="complete",
    epochs=(EPOCH,),
    best_epoch=EPOCH,
)
TRAINING_PROGRESS = events.TrainingProgress(
    finished_count=5,
    trial_budget=8,
    running_count=2,
    activity="epoch 3/12",
    objective="accuracy",
    best_trial=TRIAL,
    remaining_seconds=75,
)


@pytest.fixture
def output():
    return io.StringIO()


@pytest.fixture
def callback(output):
    """A callback whose console is narrow, parses markup and is not interactive."""
    return ConsoleCallback(Console(file=output, width=20, force_terminal=False))


@pytest.fixture
def terminal_callback(output):
    console = Console(file=output, width=100, force_terminal=True, _environ={"TERM": "xterm"})
    with ConsoleCallback(console) as callback:
        yield callback


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    return clock


def test_sweep_started_prints_and_stores_the_overview(callback, output):
    overview = SweepOverview(
        name="calls",
        method="dri-gan",
        is_resumed=True,
        data_path="[red]/calls.csv",
        data=DataSummary(
            rows={"train": 1030, "dev": 2},
            unlabelled=0,
            intents=3,
            slot_types=0,
            wer=0.25,
            hash="",
            warnings=["A warning."],
        ),
        search=SearchConfig(minutes=2),
        trial_budget=8,
        is_exhaustive=True,
        searched_params=["margin"],
        default_trial_changes={"margin": 0.5},
    )
    assert callback.overview is None
    callback(events.SweepStarted(overview))
    assert callback.overview == overview
    assert output.getvalue().splitlines() == [
        "Sweep      calls: dri-gan, resumed",
        "Data       [red]/calls.csv: 1,030 train, 2 dev; 3 intents; WER 25.0%",
        "           A warning.",
        "Search     8 trials (exhaustive) or 2 min 0 s by tpe, for dev accuracy",
        "           trial 0 has the paper's settings except for margin=0.5",
    ]


@pytest.mark.parametrize(
    ("event", "expected_line"),
    [
        (events.Message("[bold]not markup[/] :smile:", "warning"), "[bold]not markup[/] :smile:"),
        (events.StageFinished("Embedding", 61), "Embedding: done in 1 min 1 s"),
        (
            events.TrainingStarted("Searching", 4, "2 CPUs"),
            "Searching in cohorts of up to 4; 2 CPUs",
        ),
        (events.TrialFinished(TRIAL, 0.75), "trial   4  complete  0.7500 in   1 epoch  margin=0.5"),
        (
            events.TrialFinished(TRIAL.model_copy(update={"arm": "trial 4"}), 0.75),
            "seed    7  complete  0.7500 in   1 epoch  trial 4",
        ),
        (
            events.TrialFinished(
                TRIAL.model_copy(update={"state": "failed", "note": "Traceback\nOSError"}), None
            ),
            "trial   4  failed    margin=0.5  OSError",
        ),
        (
            events.TrialFinished(TRIAL.model_copy(update={"params": {}}), 0.75),
            "trial   4  complete  0.7500 in   1 epoch",
        ),
        (
            events.StopRequested(),
            "Saving at the end of this epoch. Press Ctrl-C again to stop now.",
        ),
    ],
)
def test_event_prints_one_unwrapped_line(callback, output, event, expected_line):
    callback(event)
    assert output.getvalue() == expected_line + "\n"


def test_unknown_event_is_ignored(callback, output):
    callback(object())
    assert output.getvalue() == ""


@pytest.mark.parametrize(
    ("event", "expected_line"),
    [
        (events.StageProgress("Downloading a/b"), "Downloading a/b"),
        (events.StageProgress("Embedding", 0, 1200), "Embedding: 0 of 1,200"),
        (
            TRAINING_PROGRESS,
            "5 of 8 done · 2 training (epoch 3/12) · best accuracy 0.7500 (trial 4)"
            " · about 1 min 15 s left",
        ),
        (events.TrainingProgress(0, None, 0, "", "accuracy", None, None), "0 done"),
    ],
)
def test_log_gets_a_status_line_at_most_every_20_seconds(
    callback, output, clock, event, expected_line
):
    for seconds, expected_count in [(0, 0), (19, 0), (21, 1), (40, 1), (42, 2)]:
        clock.seconds = seconds
        callback(event)
        assert output.getvalue().splitlines() == [expected_line] * expected_count


def test_status_interval_restarts_for_each_stage(callback, output, clock):
    callback(events.StageProgress("Embedding"))
    callback(events.StageFinished("Embedding", 1))
    clock.seconds = 100
    callback(TRAINING_PROGRESS)
    assert output.getvalue() == "Embedding: done in 1 s\n"


@pytest.mark.parametrize(
    ("progress_event", "final_event", "expected_status"),
    [
        (events.StageProgress("Tagging", 1, 2), events.StageFinished("Tagging", 1), "1 of 2"),
        (TRAINING_PROGRESS, events.TrainingFinished(), "5 of 8 done"),
    ],
)
def test_terminal_shows_a_spinner_until_the_final_event(
    terminal_callback, output, progress_event, final_event, expected_status
):
    for expected_count in (1, 2):
        terminal_callback(progress_event)
        terminal_callback(progress_event)
        assert expected_status in output.getvalue()
        assert output.getvalue().count(HIDE_CURSOR) == expected_count
        assert output.getvalue().count(SHOW_CURSOR) == expected_count - 1
        terminal_callback(final_event)
        assert output.getvalue().count(SHOW_CURSOR) == expected_count


def test_context_manager_removes_the_spinner_after_an_exception(terminal_callback, output):
    terminal_callback(TRAINING_PROGRESS)
    with pytest.raises(RuntimeError), terminal_callback:
        raise RuntimeError
    assert output.getvalue().count(SHOW_CURSOR) == 1
    terminal_callback.close()
    assert output.getvalue().count(SHOW_CURSOR) == 1
