"""Formats parameters, scores and differences for the terminal, the report and MLflow."""

from collections.abc import Collection, Mapping
from typing import Any

from slutune.core.formatting import GREEK_TO_PARAM_NAME, escape_control_characters
from slutune.metrics.objective import ZERO_SHOT_METRIC
from slutune.results.summary import Difference

_PARAM_SYMBOLS = {name: symbol for symbol, name in GREEK_TO_PARAM_NAME.items()}
_METRIC_LABELS = {
    "accuracy_clean": "accuracy on clean text",
    "accuracy_noisy": "accuracy on the noisiest quarter",
    ZERO_SHOT_METRIC: "zero-shot accuracy",
    "macro_f1": "macro-F1",
    "span_f1": "span F1",
    "span_f1_clean": "span F1 on clean text",
    "slu_f1_clean": "SLU-F1 on clean text",
    "slu_f1": "SLU-F1",
    "accuracy_1best": "accuracy on the first hypothesis",
    "span_f1_1best": "span F1 on the first hypothesis",
    "slu_f1_1best": "SLU-F1 on the first hypothesis",
    "accuracy_unseen": "accuracy on texts not in train",
    "span_f1_unseen": "span F1 on texts not in train",
    "slu_f1_unseen": "SLU-F1 on texts not in train",
}


def format_param_name(name: str) -> str:
    return _PARAM_SYMBOLS.get(name, name)


def format_param_value(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def format_params(params: Mapping[str, Any]) -> str:
    return " ".join(
        f"{format_param_name(name)}={format_param_value(value)}" for name, value in params.items()
    )


def format_scores(scores: Mapping[str, float]) -> str:
    return "  ".join(
        f"{escape_control_characters(name)} {score if isinstance(score, int) else f'{score:.4f}'}"
        for name, score in scores.items()
    )


def format_state_counts(state_counts: Mapping[Any, int]) -> str:
    return ", ".join(f"{count} {state}" for state, count in state_counts.items() if count)


def format_metric_name(name: str, trained_languages: Collection[str] = ()) -> str:
    """Return the label of a metric, such as `slu_f1` or `accuracy/ta-IN`."""
    metric, _, subset = name.partition("/")
    label = _METRIC_LABELS.get(metric, metric)
    if not subset:
        return label
    return f"{label}, {subset}{' (seen in training)' if subset in trained_languages else ''}"


def format_difference(difference: Difference, *, is_brief: bool = False) -> str:
    """Return the difference and its interval in percentage points."""
    values = (difference.difference, difference.low, difference.high)
    mean, low, high = (f"{100 * value:+.1f}".replace("-", "−") for value in values)
    if is_brief:
        return f"{mean} ({low} to {high})"
    return f"{mean} points (95% interval {low} to {high})"
