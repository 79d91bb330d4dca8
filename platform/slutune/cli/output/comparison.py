"""Formats the output of `slutune compare`."""

import json
from collections.abc import Sequence
from typing import Any

from slutune.cli.output.rows import align_columns
from slutune.core.formatting import format_duration
from slutune.report.sweep_comparison import SweepComparison
from slutune.report.table_formats import (
    format_csv_table,
    format_latex_table,
    format_markdown_table,
)
from slutune.results.formatting import format_difference, format_metric_name
from slutune.results.summary import Difference

_SHOWN_METRICS = ("accuracy", "macro_f1", "slu_f1")
_TEXT_COLUMNS = ("sweep", "method", "baseline")


def format_comparison(comparisons: Sequence[SweepComparison], table_format: str) -> str:
    if table_format == "json":
        return json.dumps([comparison.model_dump() for comparison in comparisons], indent=2)
    if table_format == "csv":
        return format_csv_table(_build_csv_rows(comparisons))
    records = list(map(_format_cells, comparisons))
    header = [name for name in records[0] if any(record[name] for record in records)]
    rows = [header, *([record[name] for name in header] for record in records)]
    right_aligned = {index for index, name in enumerate(header) if name not in _TEXT_COLUMNS}
    if table_format == "markdown":
        return format_markdown_table(rows, right_aligned)
    if table_format == "latex":
        return format_latex_table(rows, right_aligned)
    lines = align_columns(rows, right_aligned=right_aligned)
    if "baseline" in header:
        lines += [
            "",
            "Scores are percentages on test. A difference is in points, over the baseline: the "
            "first sweep with the same test rows.",
            "Its 95% interval covers the sampling of test sentences, but not of training seeds.",
        ]
    elif len(comparisons) > 1:
        metric_name = format_metric_name(comparisons[0].metric)
        lines += ["", f"No two sweeps have {metric_name} on the same test rows, so none is paired."]
    return "\n".join(lines)


def _format_cells(comparison: SweepComparison) -> dict[str, str]:
    """Map each column heading to its cell, which is empty if the sweep has no such value."""
    test, difference = comparison.test, comparison.difference
    return {
        "sweep": comparison.sweep,
        "method": comparison.method,
        "test rows": f"{comparison.test_rows:,}",
        **{
            format_metric_name(metric): f"{100 * test[metric]:.1f}" if metric in test else ""
            for metric in (*_SHOWN_METRICS, comparison.metric)
        },
        f"{format_metric_name(comparison.metric)} difference": (
            format_difference(difference, is_brief=True) if difference else ""
        ),
        "baseline": comparison.baseline or "",
        "latency, ms": "" if comparison.latency_ms is None else f"{comparison.latency_ms:,.2f}",
        "size, MB": "" if comparison.size_mb is None else f"{comparison.size_mb:,.1f}",
        "trials": f"{comparison.trials:,}",
        "training": format_duration(comparison.training_seconds),
    }


def _build_csv_rows(comparisons: Sequence[SweepComparison]) -> list[list[Any]]:
    """Flatten the JSON records: `difference` becomes its four fields, and `test` `test.METRIC`."""
    records = [
        comparison.model_dump(exclude={"test", "difference"})
        | dict(comparison.difference or dict.fromkeys(Difference.model_fields))
        | {f"test.{metric}": score for metric, score in comparison.test.items()}
        for comparison in comparisons
    ]
    header = list(dict.fromkeys(name for record in records for name in record))
    return [header, *([record.get(name) for name in header] for record in records)]
