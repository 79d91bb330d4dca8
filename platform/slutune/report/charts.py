"""Builds the report's charts as Plotly JSON. All use SVG, because some browsers lack WebGL."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from optuna.distributions import BaseDistribution, json_to_distribution

from slutune.methods.figures import Dot
from slutune.metrics.objective import Objective
from slutune.report.candidate_charts import build_time_chart
from slutune.report.plot_style import (
    BLUE,
    COLORS,
    GRAY,
    ORANGE,
    Chart,
    Layout,
    Trace,
    assign_styles,
    build_layout,
    build_score_layout,
    escape_label,
    format_objective_title,
)
from slutune.results.formatting import (
    format_param_name,
    format_param_value,
    format_params,
)
from slutune.results.records import TrialHistory, TrialRecord

_SYMBOLS = ["circle", "star", "square-open", "diamond-open", "x-thin-open", "triangle-up-open"]
_MAX_LINE_COUNT = 200
_MAX_LEGEND_LABEL_LENGTH = 44


def build_search_charts(
    history: TrialHistory, candidate_history: TrialHistory, selected_number: int | None
) -> dict[str, Chart]:
    """Return the charts by HTML element id, with the trial `selected_number` highlighted.

    The parallel coordinates show only `candidate_history`.
    """
    scored_trials = [trial for trial in history.trials if trial.dev]
    if not scored_trials:
        return {}
    line_trials = _sample_line_trials(history, scored_trials, selected_number)
    charts = {
        "history": _build_history_chart(history, scored_trials, selected_number),
        "time": build_time_chart(history),
        "curves": _build_learning_curves(history, line_trials, selected_number),
    }
    if candidate_history.distributions:
        scored_trials = [trial for trial in candidate_history.trials if trial.dev]
        line_trials = _sample_line_trials(history, scored_trials, selected_number)
        charts["parallel"] = _build_parallel_coordinates(
            candidate_history, line_trials, selected_number
        )
    return charts


def build_scatter_chart(dots: Sequence[Dot]) -> Chart:
    colors = assign_styles((dot.colour for dot in dots), COLORS)
    symbols = assign_styles((dot.shape for dot in dots), _SYMBOLS)
    point_trace: Trace = {
        "x": [dot.x for dot in dots],
        "y": [dot.y for dot in dots],
        "text": [escape_label(f"{dot.shape}: {dot.text}") for dot in dots],
        "marker": {
            "size": 11,
            "color": [colors[dot.colour] for dot in dots],
            "symbol": [symbols[dot.shape] for dot in dots],
        },
        "showlegend": False,
    }
    legend_markers = [
        *((name, {"symbol": symbol, "color": "#333"}) for name, symbol in symbols.items()),
        *((name, {"symbol": "square", "color": color}) for name, color in colors.items()),
    ]
    legend_traces = (
        {
            "x": [None],
            "y": [None],
            "name": escape_label(name[:_MAX_LEGEND_LABEL_LENGTH]),
            "marker": marker,
        }
        for name, marker in legend_markers
    )
    traces = [
        {"mode": "markers", "hoverinfo": "text", **trace} for trace in (point_trace, *legend_traces)
    ]
    layout = build_layout("first component", "second component", height=400)
    return {"data": traces, "layout": layout}


def _sample_line_trials(
    history: TrialHistory, trials: Sequence[TrialRecord], selected_number: int | None
) -> list[TrialRecord]:
    """Return at most `_MAX_LINE_COUNT` trials at evenly spaced ranks, in drawing order.

    Better trials are drawn over worse ones, and the selected trial is drawn last.
    """
    ranked_trials = Objective(history.objective).rank_items(trials[::-1], lambda trial: trial.dev)
    ranked_trials.sort(key=lambda trial: trial.number != selected_number)
    stride = math.ceil(len(ranked_trials) / _MAX_LINE_COUNT)
    return ranked_trials[::stride][::-1]


def _build_history_chart(
    history: TrialHistory, trials: Sequence[TrialRecord], selected_number: int | None
) -> Chart:
    def build_marker_trace(
        name: str, trace_trials: Sequence[TrialRecord], color: str, size: int = 7
    ) -> Trace:
        return {
            "name": name,
            "x": [trial.number for trial in trace_trials],
            "y": [history.get_value(trial) for trial in trace_trials],
            "text": [_format_hover_text(history, trial) for trial in trace_trials],
            "hoverinfo": "text",
            "mode": "markers",
            "marker": {"color": color, "size": size},
        }

    def select_better_trial(best_trial: TrialRecord, trial: TrialRecord) -> TrialRecord:
        is_better = Objective(history.objective).is_better(trial.dev, best_trial.dev)
        return trial if is_better else best_trial

    running_best = itertools.accumulate(trials, select_better_trial)
    running_best_trace = {
        "name": "best so far",
        "x": [trial.number for trial in trials],
        "y": [history.get_value(trial) for trial in running_best],
        "hoverinfo": "skip",
        "mode": "lines",
        "line": {"shape": "hv", "color": BLUE, "width": 1},
    }
    pruned_trials = [trial for trial in trials if trial.state == "pruned"]
    unpruned_trials = [trial for trial in trials if trial.state != "pruned"]
    selected_trials = [trial for trial in trials if trial.number == selected_number]
    traces = [
        running_best_trace,
        build_marker_trace("pruned", pruned_trials, GRAY),
        build_marker_trace("not pruned", unpruned_trials, BLUE),
        build_marker_trace("selected", selected_trials, ORANGE, size=11),
    ]
    return {"data": traces, "layout": _build_step_layout(history, "trial", len(history.trials))}


def _build_learning_curves(
    history: TrialHistory, trials: Sequence[TrialRecord], selected_number: int | None
) -> Chart:
    traces = [
        _build_line_style(history, trial, selected_number)
        | {
            "x": [epoch.number for epoch in trial.epochs],
            "y": [epoch.dev[history.objective] for epoch in trial.epochs],
        }
        for trial in trials
    ]
    epoch_count = max(len(trial.epochs) for trial in trials)
    return {"data": traces, "layout": _build_step_layout(history, "epoch", epoch_count)}


def _build_parallel_coordinates(
    history: TrialHistory, trials: Sequence[TrialRecord], selected_number: int | None
) -> Chart:
    axes = {
        format_param_name(name): _scale_axis(
            json_to_distribution(distribution), [trial.params[name] for trial in trials]
        )
        for name, distribution in history.distributions.items()
    }
    objective_values = [history.get_value(trial) for trial in trials]
    axes[format_objective_title(history.objective)] = _scale_axis(None, objective_values)
    axis_indices = list(range(len(axes)))
    traces = [
        _build_line_style(history, trial, selected_number)
        | {"x": axis_indices, "y": [positions[index] for positions, _ in axes.values()]}
        for index, trial in enumerate(trials)
    ]
    layout = build_layout("", "", height=360)
    layout["xaxis"] |= {
        "tickvals": axis_indices,
        "ticktext": [escape_label(title) for title in axes],
        "gridcolor": "#555e68",
        "range": [-0.5, len(axes) - 0.7],
    }
    layout["yaxis"] = {"visible": False}
    tick_style = {"showarrow": False, "xanchor": "right", "xshift": -4, "bgcolor": "#ffffffd0"}
    layout["annotations"] = [
        {**tick_style, "x": index, "y": position, "text": escape_label(format_param_value(value))}
        for index, (_, ticks) in enumerate(axes.values())
        for position, value in ticks.items()
    ]
    return {"data": traces, "layout": layout}


def _scale_axis(
    distribution: BaseDistribution | None, values: Sequence[Any]
) -> tuple[list[float], dict[float, Any]]:
    """Return the position of each of `values` in [0, 1], and the tick values by position."""
    if choices := getattr(distribution, "choices", None):
        ticks = {index / (len(choices) - 1): choice for index, choice in enumerate(choices)}
        return [choices.index(value) / (len(choices) - 1) for value in values], ticks
    low = getattr(distribution, "low", min(values))
    high = getattr(distribution, "high", max(values))
    transform = math.log if getattr(distribution, "log", False) else float
    span = transform(high) - transform(low)
    positions = [(transform(value) - transform(low)) / span if span else 1 for value in values]
    return positions, {0: low, 1: high} if span else {1: high}


def _build_line_style(
    history: TrialHistory, trial: TrialRecord, selected_number: int | None
) -> Trace:
    is_selected = trial.number == selected_number
    color = ORANGE if is_selected else GRAY if trial.state == "pruned" else BLUE
    return {
        "mode": "lines+markers",
        "line": {"color": color, "width": 3 if is_selected else 1},
        "marker": {"size": 3},
        "opacity": 1 if is_selected else 0.55,
        "text": _format_hover_text(history, trial),
        "hoverinfo": "text",
        "showlegend": False,
    }


def _build_step_layout(history: TrialHistory, x_title: str, step_count: int) -> Layout:
    layout = build_score_layout(history.objective, x_title)
    if step_count <= 12:
        layout["xaxis"]["dtick"] = 1
    return layout


def _format_hover_text(history: TrialHistory, trial: TrialRecord) -> str:
    params_label = escape_label(f"{trial.candidate} {format_params(trial.params)}".strip())
    return f"{trial.name}: {history.get_value(trial):.4f}<br>{params_label}"
