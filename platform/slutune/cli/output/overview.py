"""Formats the description of a sweep that is printed before training, and by `--dry-run`."""

from collections.abc import Iterator

from slutune.cli.output.data_summary import format_data_summary
from slutune.cli.output.rows import Row, format_relative_path, label_lines
from slutune.core.formatting import format_count, format_duration
from slutune.results.formatting import format_params
from slutune.results.overview import DryRunPlan, SweepOverview
from slutune.spec.schema import VerdictConfig


def format_overview(overview: SweepOverview) -> Iterator[Row]:
    search = overview.search
    yield "Sweep", f"{overview.name}: {overview.method}{', resumed' if overview.is_resumed else ''}"
    yield "Data", f"{overview.data_path}: {format_data_summary(overview.data)}"
    yield from label_lines("", overview.data.warnings)
    objectives = ", ".join([search.objective, *search.secondary_objectives])
    yield "Search", f"{_format_budget(overview)} by {search.sampler}, for dev {objectives}"
    if search.limits:
        yield "", ", ".join(f"{name} at most {limit:g}" for name, limit in search.limits.items())
    yield from label_lines("", overview.notes)
    yield from label_lines("Candidates", (f"{k}: {v}" for k, v in overview.candidates.items()))
    if changes := overview.default_trial_changes:
        yield "", f"trial 0 has the paper's settings except for {format_params(changes)}"


def format_dry_run(plan: DryRunPlan) -> Iterator[Row]:
    yield from format_overview(plan.overview)
    dimensions = (f"{name}: {dimension}" for name, dimension in plan.search_space.items())
    yield from label_lines("Searched", dimensions)
    yield "Fixed", format_params(plan.fixed_params)
    yield "Verdict", _format_verdict_config(plan.overview.search.verdict, plan.baseline_title)
    yield "Resources", plan.resources
    yield from label_lines("Cached", plan.cache_entries)
    yield "Results", format_relative_path(plan.directory)


def _format_budget(overview: SweepOverview) -> str:
    limits = []
    if overview.trial_budget is not None:
        suffix = " (exhaustive)" if overview.is_exhaustive else ""
        limits.append(format_count(overview.trial_budget, "trial") + suffix)
    if overview.search.minutes:
        limits.append(format_duration(60 * overview.search.minutes))
    return " or ".join(limits)


def _format_verdict_config(config: VerdictConfig | None, baseline_title: str | None) -> str:
    if config is None:
        return "off"
    arms = [f"the best {format_count(config.top, 'trial')}", "the paper's settings"]
    if baseline_title is not None:
        arms.append(f"{baseline_title} at {format_count(config.rates, 'learning rate')}")
    return f"on {format_count(config.seeds, 'fresh seed')}: {', '.join(arms)}"
