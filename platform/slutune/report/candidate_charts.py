"""Builds the charts that compare candidates: score against latency, and against training time."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from slutune.report.plot_style import (
    BLUE,
    COLORS,
    GRAY,
    ORANGE,
    Chart,
    Trace,
    assign_styles,
    build_score_layout,
    escape_label,
)
from slutune.results.records import TrialHistory
from slutune.results.summary import SweepSummary


class Point(NamedTuple):
    cost: float
    """A latency or a training time."""
    score: float
    label: str


def select_front(points: Iterable[Point]) -> list[Point]:
    """Return, by ascending cost, each point that scores higher than every cheaper one."""
    front: list[Point] = []
    for point in sorted(points, key=lambda point: (point.cost, -point.score)):
        if not front or point.score > front[-1].score:
            front.append(point)
    return front


def build_latency_chart(summary: SweepSummary) -> Chart | None:
    """Return None unless at least two models have a latency."""
    objective, model = summary.objective, summary.model
    best_trials = {candidate.best_trial for candidate in summary.candidates}
    candidate_points = [
        Point(candidate.latency_ms, candidate.dev[objective], candidate.name)
        for candidate in summary.candidates
        if candidate.latency_ms and candidate.dev and objective in candidate.dev
    ]
    trial_points = [
        Point(point.latency_ms, point.dev[objective], f"trial {point.trial} {point.candidate}")
        for point in summary.pareto_front
        if point.trial not in best_trials
    ]
    if model is None or len(candidate_points) + len(trial_points) < 2:
        return None
    model_point = Point(model.latency_ms, model.dev[objective], "model/")
    front = select_front([*candidate_points, *trial_points, model_point])
    label_style = {"mode": "markers+text", "cliponaxis": False}
    traces = [
        _build_trace("Pareto front", front, GRAY) | {"mode": "lines", "hoverinfo": "skip"},
        _build_trace("other trials", trial_points, GRAY) | {"mode": "markers"},
        _build_trace("candidates", candidate_points, BLUE)
        | label_style
        | {"textposition": "bottom center"},
        _build_trace("model/", [model_point], ORANGE)
        | label_style
        | {"textposition": "top center", "marker": {"color": ORANGE, "size": 13, "symbol": "star"}},
    ]
    layout = build_score_layout(objective, "latency on one CPU thread, ms")
    layout["xaxis"] |= {"type": "log", "dtick": "D2", "minorloglabels": "complete"}
    layout["margin"]["t"] = 24
    return {"data": traces, "layout": layout}


def build_time_chart(history: TrialHistory) -> Chart:
    """Plot each candidate's best dev score so far. `history` must have a scored trial."""
    seconds_by_time = compute_training_seconds(history)
    total_seconds = max(seconds_by_time.values())
    unit, unit_seconds = ("minutes", 60) if total_seconds > 180 else ("seconds", 1)
    trials = [trial for trial in history.trials if trial.dev]
    traces = []
    for candidate, color in assign_styles((trial.candidate for trial in trials), COLORS).items():
        front = select_front(
            Point(
                seconds_by_time[epoch.time] / unit_seconds, epoch.dev[history.objective], trial.name
            )
            for trial in trials
            if trial.candidate == candidate
            for epoch in trial.epochs
        )
        points = [*front, front[-1]._replace(cost=total_seconds / unit_seconds)]
        marker = {"color": color, "size": [7] * len(front) + [0]}
        style = {"mode": "lines+markers", "marker": marker, "showlegend": bool(candidate)}
        traces.append(_build_trace(candidate, points, color) | style)
    layout = build_score_layout(history.objective, f"search time, {unit}")
    layout["xaxis"]["rangemode"] = "tozero"
    return {"data": traces, "layout": layout}


def compute_training_seconds(history: TrialHistory) -> dict[float, float]:
    """Map the Unix time of each trial start and epoch end to the search time that had elapsed.

    The pauses between invocations are not recorded, but their sum is: the time span minus
    `history.seconds`. It is subtracted from the longest intervals between consecutive times.
    """
    start_times = [trial.started_at for trial in history.trials]
    times = np.unique([*start_times, *(e.time for trial in history.trials for e in trial.epochs)])
    intervals = np.diff(times, prepend=times[0])
    order = np.argsort(-intervals)
    paused_seconds = max(0, intervals.sum() - history.seconds)
    intervals[order] = np.clip(intervals[order].cumsum() - paused_seconds, 0, intervals[order])
    return dict(zip(times.tolist(), intervals.cumsum().tolist(), strict=True))


def _build_trace(name: str, points: Sequence[Point], color: str) -> Trace:
    return {
        "name": escape_label(name),
        "x": [point.cost for point in points],
        "y": [point.score for point in points],
        "text": [escape_label(point.label) for point in points],
        "hoverinfo": "x+y+text",
        "line": {"shape": "hv", "color": color},
        "marker": {"color": color, "size": 9},
    }
