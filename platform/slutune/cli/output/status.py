"""Formats the output of `slutune status`."""

from collections import Counter
from collections.abc import Iterator, Mapping

from slutune.cli.output.rows import Row, label_lines
from slutune.core.formatting import format_duration
from slutune.results.formatting import format_params, format_state_counts
from slutune.results.records import TrialState
from slutune.results.status import SweepStatus


def format_status(status: SweepStatus) -> Iterator[Row]:
    state: str = status.state
    if state == "running":
        state += f" on {status.host}"
    elif state != "finished":
        state += "; the same command resumes it"
    yield "Sweep", f"{status.name}: {state}"
    yield from label_lines("Error", (status.error or "").splitlines()[-1:])
    yield "Trials", _format_finished_counts(status.trials, status.budget)
    if any(status.fresh_seeds.values()):
        yield "Retrained", _format_finished_counts(status.fresh_seeds, trial_budget=None)
    if trial_counts := sorted(Counter(status.unfinished.values()).items()):
        parts = (f"{trial_count} after epoch {epoch}" for epoch, trial_count in trial_counts)
        yield "Training" if status.host else "Unfinished", ", ".join(parts)
    yield "Time", f"{format_duration(status.seconds)} of training"
    if best_trial := status.leader:
        score = f"dev {status.objective} {best_trial.dev:.4f}"
        name = f"trial {best_trial.number}"
        name += f" ({best_trial.candidate})" if best_trial.candidate else ""
        yield "Leader", f"{name}, {score}: {format_params(best_trial.params)}"
    yield from label_lines("Verdict", [*status.findings, *status.caveats])


def _format_finished_counts(
    state_counts: Mapping[TrialState, int], trial_budget: int | None
) -> str:
    finished_counts = {state: count for state, count in state_counts.items() if state != "running"}
    finished_count = sum(finished_counts.values())
    total = f"{finished_count} of {trial_budget} done" if trial_budget else f"{finished_count} done"
    return f"{total}: {format_state_counts(finished_counts)}" if finished_count else total
