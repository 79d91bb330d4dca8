"""Renders `report.html`, a self-contained page that makes no network request."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from slutune.comparison.findings import generate_ablation_caveats
from slutune.data.table import ASR_PREFIX
from slutune.metrics.objective import ZERO_SHOT_METRIC
from slutune.report.breakdowns import compute_breakdown
from slutune.report.candidate_charts import build_latency_chart
from slutune.report.charts import build_scatter_chart, build_search_charts
from slutune.report.importance import MIN_DISTINCT_VALUES, MIN_TRIAL_COUNT, compute_importances
from slutune.results.artifacts import (
    REPORT_FILE,
    read_ablation,
    read_figures,
    read_predictions,
    read_summary,
)
from slutune.results.formatting import (
    format_difference,
    format_metric_name,
    format_param_name,
    format_params,
    format_state_counts,
)
from slutune.results.records import SCORED_STATES, TrialHistory, select_best_trial
from slutune.results.sweep_directory import SweepDirectory
from slutune.storage.paths import StoragePath


def write_report(directory: SweepDirectory, history: TrialHistory) -> StoragePath:
    """Write the report and return its path. Without a summary, it shows only `history`."""
    template = _create_environment().get_template("page.html")
    page = template.render(_build_template_context(directory, history), plotly_js=get_plotlyjs())
    directory.root.write_file(REPORT_FILE, page.encode())
    return directory / REPORT_FILE


def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("slutune.report", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_percent": "{:.1%}".format,
        "format_integer": "{:,}".format,
        "format_difference": format_difference,
        "format_metric_name": format_metric_name,
        "format_param_name": format_param_name,
        "format_params": format_params,
        "format_state_counts": format_state_counts,
    }
    environment.globals |= {
        "ASR_PREFIX": ASR_PREFIX,
        "MIN_DISTINCT_VALUES": MIN_DISTINCT_VALUES,
        "MIN_TRIAL_COUNT": MIN_TRIAL_COUNT,
        "ZERO_SHOT_METRIC": ZERO_SHOT_METRIC,
    }
    return environment


def _build_template_context(directory: SweepDirectory, history: TrialHistory) -> dict[str, Any]:
    summary = read_summary(directory)
    best_trial = summary.best if summary else None
    # Candidates have different parameters, so the parameter charts show one candidate.
    shown_trial = best_trial or select_best_trial(history, SCORED_STATES)
    candidate = shown_trial.candidate if shown_trial else ""
    candidate_history = history.select_candidate(candidate)
    charts = build_search_charts(
        history, candidate_history, best_trial.number if best_trial else None
    )
    finished_count = sum(trial.state != "running" for trial in history.trials)
    context = {
        "sweep_name": directory.name,
        "history": history,
        "summary": summary,
        "best_trial": best_trial,
        "verdict": summary.verdict if summary else None,
        "is_summary_outdated": summary and sum(summary.trials.values()) < finished_count,
        "importances": compute_importances(candidate_history),
        "candidate": candidate,
        "searched_params": list(candidate_history.distributions),
        "failed_trials": [trial for trial in history.trials if trial.state == "failed"],
        "charts": charts,
    }
    if not summary or not best_trial:
        return context
    figures = read_figures(directory)
    ablation = read_ablation(directory, summary)
    predictions = read_predictions(directory)
    breakdown = None
    if predictions is not None:
        rows = predictions.filter(predictions["intent"].is_valid()).to_pylist()
        fills_slots = "span_f1" in (summary.test or {})
        breakdown = compute_breakdown(rows, summary.trained_languages, fills_slots=fills_slots)
    figure_charts = {
        f"figure-{index}": build_scatter_chart(figure.dots)
        for index, figure in enumerate(figures)
        if figure.dots
    }
    if latency_chart := build_latency_chart(summary):
        charts["latency"] = latency_chart
    return context | {
        "leaderboard": sorted(
            summary.candidates, key=lambda item: -(item.dev or {}).get(summary.objective, -1)
        ),
        "tuned_params": {
            name: best_trial.params[name] for name in history.trials[best_trial.number].params
        },
        "ablation": ablation,
        "ablation_caveats": list(generate_ablation_caveats(ablation)) if ablation else [],
        "breakdown": breakdown,
        "figures": figures,
        "charts": charts | figure_charts,
    }
