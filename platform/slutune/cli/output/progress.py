"""The callback that prints the progress events of a sweep."""

import time
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from slutune import events
from slutune.cli.output import rows
from slutune.cli.output.overview import format_overview
from slutune.core.formatting import escape_control_characters, format_count, format_duration
from slutune.results.formatting import format_params
from slutune.results.overview import SweepOverview

STATUS_INTERVAL_SECONDS = 20
"""The minimum interval between status lines on a console that is not interactive."""

_STATE_STYLES = {"pruned": "dim", "failed": "red"}


class ConsoleCallback:
    """A `SweepCallback` that prints what `slutune sweep` prints while it runs.

    In an interactive terminal, the current status is a transient line with a spinner. Elsewhere,
    such as in a log file or a notebook, it is printed at most every 20 seconds. Use the callback
    as a context manager, or call `close`, to remove the spinner if the sweep raises an exception:

        with ConsoleCallback() as callback:
            slutune.sweep("quickstart", callbacks=[callback])
    """

    def __init__(self, console: Console | None = None) -> None:
        self.overview: SweepOverview | None = None
        """The overview of the last `SweepStarted` event."""
        self._console = console or rows.console
        self._spinner = Spinner("dots")
        self._live: Live | None = None
        self._interval_started_at: float | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def __call__(self, event: events.SweepEvent, /) -> None:
        match event:
            case events.SweepStarted(overview):
                self.overview = overview
                rows.print_rows(format_overview(overview), self._console)
            case events.Message(text, level):
                self._print_line(text, "yellow" if level == "warning" else "")
            case events.StageProgress():
                self._update_status(_format_stage_progress(event))
            case events.StageFinished(title, seconds):
                self.close()
                self._print_line(f"{title}: done in {format_duration(seconds)}")
            case events.TrainingStarted(title, cohort_size, resources):
                self._print_line(f"{title} in cohorts of up to {cohort_size}; {resources}", "bold")
            case events.TrainingProgress():
                self._update_status(_format_training_progress(event))
            case events.TrialFinished(trial):
                self._print_line(_format_trial_result(event), _STATE_STYLES.get(trial.state, ""))
            case events.TrainingFinished():
                self.close()
            case events.StopRequested():
                message = "Saving at the end of this epoch. Press Ctrl-C again to stop now."
                self._print_line(message, "yellow")

    def close(self) -> None:
        """Remove the status line. A later progress event starts a new one."""
        if self._live:
            self._live.stop()
        self._live = self._interval_started_at = None

    def _print_line(self, text: str, style: str = "") -> None:
        text = escape_control_characters(text, keep_newlines=True)
        self._console.print(Text(text.rstrip(" "), style), soft_wrap=True)

    def _update_status(self, status: str) -> None:
        if self._console.is_interactive:
            self._spinner.update(text=Text(escape_control_characters(status)))
            if self._live is None:
                self._live = Live(self._spinner, console=self._console, transient=True)
                self._live.start(refresh=True)
            return
        now = time.monotonic()
        if self._interval_started_at is None:
            self._interval_started_at = now
        elif now - self._interval_started_at > STATUS_INTERVAL_SECONDS:
            self._print_line(status)
            self._interval_started_at = now


def _format_stage_progress(event: events.StageProgress) -> str:
    if event.completed_count is None or event.total_count is None:
        return event.title
    return f"{event.title}: {event.completed_count:,} of {event.total_count:,}"


def _format_training_progress(event: events.TrainingProgress) -> str:
    budget = "" if event.trial_budget is None else f" of {event.trial_budget}"
    parts = [f"{event.finished_count}{budget} done"]
    if event.running_count:
        parts.append(f"{event.running_count} training ({event.activity})")
    if trial := event.best_trial:
        parts.append(f"best {event.objective} {trial.dev[event.objective]:.4f} ({trial.name})")
    if event.remaining_seconds is not None:
        parts.append(f"about {format_duration(event.remaining_seconds)} left")
    return " · ".join(parts)


def _format_trial_result(event: events.TrialFinished) -> str:
    # The widths are fixed because each line is printed before the later ones are known.
    trial = event.trial
    fields = [f"seed {trial.seed:>4}" if trial.arm else f"trial {trial.number:>3}"]
    fields.append(f"{trial.state:<8}")
    if event.value is not None:
        fields.append(f"{event.value:.4f} in {format_count(len(trial.epochs), 'epoch'):>9}")
    if trial.candidate:
        fields.append(trial.candidate)
    fields.append(trial.arm or format_params(trial.params))
    if trial.note:
        fields.append(trial.note.splitlines()[-1])
    return "  ".join(fields)
