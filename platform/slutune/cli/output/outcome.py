"""Formats the results of a sweep and of an ablation."""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence

from slutune.cli.output.rows import Row, align_columns, format_relative_path, label_lines
from slutune.comparison.findings import generate_ablation_caveats
from slutune.core.formatting import format_count, format_duration
from slutune.metrics.objective import ZERO_SHOT_METRIC, Scores
from slutune.results.formatting import (
    format_difference,
    format_metric_name,
    format_params,
    format_scores,
    format_state_counts,
)
from slutune.results.records import qualify_param_name
from slutune.results.summary import AblationRow, AblationTable, ArmScores, SweepSummary
from slutune.storage.paths import StoragePath


def format_summary(summary: SweepSummary, searched_params: Sequence[str]) -> Iterator[Row]:
    """Yield the rows that end the output of a sweep. `summary` must have a best trial."""
    best_trial, test_scores, verdict = summary.best, summary.test, summary.verdict
    assert best_trial is not None
    assert test_scores is not None
    directory = StoragePath.from_uri(summary.directory)

    duration = format_duration(summary.seconds.search)
    if summary.seconds.retraining:
        duration += f", then {format_duration(summary.seconds.retraining)} on fresh seeds"
    yield "Trials", f"{format_state_counts(summary.trials)}, in {duration}"
    best_params = {
        name: value
        for name, value in best_trial.params.items()
        if qualify_param_name(best_trial.candidate, name) in searched_params
    }
    candidate = f" ({best_trial.candidate})" if best_trial.candidate else ""
    yield "Best", f"trial {best_trial.number}{candidate}: {format_params(best_params)}"
    if verdict and verdict.sides:
        arms = {arm.title: arm for arm in verdict.sides.values()}
        yield from _format_mean_scores(arms, summary.objective, len(verdict.seeds))
        yield from _format_subset_scores(arms, summary.trained_languages)
        test_scores = {name: score for name, score in test_scores.items() if "/" not in name}
    else:
        yield "  dev", format_scores(best_trial.dev)
        yield "", "Selecting the best trial biases its dev score upward, but not its test score."
    if verdict:
        yield from label_lines("Verdict", [*verdict.findings, *verdict.caveats])
    yield from _format_candidates(summary)
    yield from _format_pareto_front(summary)
    yield from label_lines("Previous", _describe_previous_version(summary))
    yield "Report", format_relative_path(directory / "report.html")
    yield "MLflow", f"slutune ui {shlex.quote(format_relative_path(directory.parent))}"
    yield "Model", format_relative_path(directory / "model")
    yield from label_lines("", _describe_model(summary))
    yield "  test", format_scores(test_scores)
    origin = "model/"
    if verdict and verdict.sides:
        origin += ", a single run; the table above has means over seeds"
    yield (
        "Result",
        f"test {summary.objective} {test_scores.get(summary.objective, math.nan):.4f} ({origin})",
    )


def format_ablation(table: AblationTable, summary: SweepSummary) -> Iterator[Row]:
    arms = {"the best trial's settings": table.whole, **{row.name: row for row in table.rows}}
    yield from _format_mean_scores(arms, summary.objective, len(table.seeds))
    yield from label_lines("Note", generate_ablation_caveats(table))
    yield "Report", format_relative_path(StoragePath.from_uri(summary.directory) / "report.html")


def _format_candidates(summary: SweepSummary) -> Iterator[Row]:
    """Tabulate the candidates, best first. A sweep of one method shows only the reference."""
    objective = summary.objective
    if summary.best and summary.best.candidate:
        rows = [["", "trials", f"dev {objective}", "latency_ms", "size_mb", ""]]
        for row in sorted(summary.candidates, key=lambda row: -(row.dev or {}).get(objective, -1)):
            score = (row.dev or {}).get(objective)
            costs = (_format_cost(row.latency_ms), _format_cost(row.size_mb))
            note = row.note
            if row.cross_validation:
                note = f"cross-validated {row.cross_validation[objective]:.4f} {note}"
            trials = "" if row.is_reference else str(row.trials)
            rows.append([row.name, trials, "" if score is None else f"{score:.4f}", *costs, note])
        yield from label_lines("Candidates", align_columns(rows, right_aligned=range(1, 5)))
        return
    for row in summary.candidates:
        if row.is_reference and row.dev and summary.best:
            metric = objective if objective in row.dev else "accuracy"
            difference = 100 * (row.dev[metric] - summary.best.dev[metric])
            comparison = f"{abs(difference):.1f} points {'above' if difference > 0 else 'below'}"
            text = f"an untuned linear model has dev {metric} {row.dev[metric]:.4f}"
            yield "Reference", f"{text}, {comparison} the best trial"


def _format_pareto_front(summary: SweepSummary) -> Iterator[Row]:
    rows = [
        [
            f"trial {point.trial} ({point.candidate})",
            f"{point.dev[summary.objective]:.4f}",
            _format_cost(point.latency_ms),
            _format_cost(point.size_mb),
        ]
        for point in summary.pareto_front
    ]
    if rows:
        header = ["", f"dev {summary.objective}", "latency_ms", "size_mb"]
        yield from label_lines("Pareto", align_columns([header, *rows], right_aligned=range(1, 4)))


def _describe_previous_version(summary: SweepSummary) -> Iterator[str]:
    if (previous := summary.previous_version) is None:
        return
    metric = summary.objective if summary.objective in previous.differences else "accuracy"
    difference = previous.differences[metric]
    yield (
        f"test {metric} against version {previous.version} ({previous.sweep}): "
        f"{format_difference(difference)}: {difference.finding}"
    )
    rows = format_count(previous.rows, "row")
    yield f"on {rows}, without the {previous.excluded_rows:,} that it was trained on"


def _describe_model(summary: SweepSummary) -> Iterator[str]:
    if (model := summary.model) is None:
        return
    members = model.members[0].candidate
    if len(model.members) > 1:
        members = " + ".join(
            f"{member.weight:.2f} {member.candidate}"
            if member.weight
            else f"the slots of {member.candidate}"
            for member in model.members
        )
    latency, size = _format_cost(model.latency_ms), _format_cost(model.size_mb)
    yield f"{members}; {latency} ms per utterance, {size} MB"
    if model.note:
        yield model.note


def _format_cost(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _format_mean_scores(
    arms: Mapping[str, ArmScores], objective: str, seed_count: int
) -> Iterator[Row]:
    """Tabulate the dev and test means of `arms`, by title, and an ablation row's differences."""
    metrics = (objective, ZERO_SHOT_METRIC)
    first_arm = next(iter(arms.values()))
    columns = [
        (split, metric)
        for metric in dict.fromkeys(metrics)
        for split in ("dev", "test")
        if metric in _get_split_scores(first_arm, split)
    ]
    rows = [["", *(f"{split} {metric}" for split, metric in columns), ""]]
    for title, arm in arms.items():
        scores = (f"{_get_split_scores(arm, split)[metric]:.4f}" for split, metric in columns)
        differences = arm.differences if isinstance(arm, AblationRow) else {}
        findings = (
            f"{format_difference(difference)}: {difference.finding}"
            for metric in metrics
            if (difference := differences.get(metric))
        )
        rows.append([title, *scores, "  ".join(findings)])
    lines = align_columns(rows, right_aligned=range(1, len(columns) + 1))
    return label_lines(format_count(seed_count, "seed"), lines)


def _format_subset_scores(
    arms: Mapping[str, ArmScores], trained_languages: Sequence[str]
) -> Iterator[Row]:
    """Tabulate the test scores of each language and each ASR column, with one column per arm."""
    rows = [
        [
            format_metric_name(metric, trained_languages),
            *(f"{arm.test.get(metric, math.nan):.4f}" for arm in arms.values()),
        ]
        for metric in next(iter(arms.values())).test
        if "/" in metric
    ]
    if rows:
        lines = align_columns([["", *arms], *rows], right_aligned=range(1, len(arms) + 1))
        yield from label_lines("On test", lines)


def _get_split_scores(arm: ArmScores, split: str) -> Scores:
    return arm.dev if split == "dev" else arm.test
