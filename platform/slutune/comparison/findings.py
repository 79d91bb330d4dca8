"""States a verdict's findings and caveats as sentences, for the terminal, the report and MLflow."""

from collections.abc import Iterator

from slutune.metrics.objective import ZERO_SHOT_METRIC
from slutune.results.formatting import format_difference, format_metric_name
from slutune.results.records import TrialHistory
from slutune.results.summary import AblationTable, Verdict

MIN_SEED_COUNT = 3
"""The number of seeds that a confidence interval requires."""


def generate_findings(verdict: Verdict, objective: str) -> Iterator[str]:
    """Compare the tuned arm with each other group, in `objective` and in zero-shot accuracy."""
    for group, differences in verdict.differences.items():
        title = verdict.sides[group].title
        if verdict.sides[group].params == verdict.sides["tuned"].params:
            yield f"Tuning found nothing better than {title}."
            continue
        for metric in (objective, ZERO_SHOT_METRIC):
            if difference := differences.get(metric):
                if difference.finding == "no detectable difference":
                    finding = f"There is {difference.finding} between the tuned method and {title}"
                else:
                    finding = f"The tuned method is {difference.finding} than {title}"
                evidence = f"test {format_metric_name(metric)} {format_difference(difference)}"
                yield f"{finding}: {evidence}."


def generate_caveats(
    verdict: Verdict, search_history: TrialHistory, *, is_ensemble: bool
) -> Iterator[str]:
    seed_count, sides, objective = len(verdict.seeds), verdict.sides, search_history.objective
    if verdict.is_outdated:
        yield (
            "This is the earlier verdict, because the time budget ran out during the new one. "
            "Increase search.minutes to finish it."
        )
    elif verdict.is_short:
        yield (
            f"The time budget allowed {seed_count} of {verdict.seeds_asked} fresh seeds. "
            "Increase search.minutes to finish them."
        )
    if errors := [(arm.name, arm.error) for arm in verdict.arms if arm.error]:
        names, first_error = ", ".join(name for name, _ in errors), errors[0][1].splitlines()[-1]
        yield f"Excluded for failing on a fresh seed: {names}. The first error: {first_error}"
    if seed_count < MIN_SEED_COUNT:
        yield f"There is no verdict, because that requires {MIN_SEED_COUNT} fresh seeds."
    elif not sides:
        yield "There is no verdict, because every top trial failed. The same command retries them."
    elif objective not in sides["tuned"].test:
        yield f"There is no verdict, because the test split cannot be scored for {objective}."
    if verdict.is_plain and "baseline" in sides:
        yield f"The tuned parameters are those of {sides['baseline'].title}."
    if {"tuned", "paper"} <= sides.keys():
        tuned_params, paper_params = sides["tuned"].params, sides["paper"].params
        if fixed_changes := [
            f"{name} is {value}, not the paper's {paper_params[name]}"
            for name, value in tuned_params.items()
            if name not in search_history.distributions and value != paper_params[name]
        ]:
            yield (
                "The difference from the paper's settings is not due to tuning alone: "
                f"in every trial, {'; '.join(fixed_changes)}."
            )
    if verdict.shared:
        yield _describe_shared_stage(verdict.shared)
    if verdict.handed_over != "tuned":
        subject = "The best single model" if is_ensemble else "The published model"
        yield f"{subject} is {sides[verdict.handed_over].title}, which was best on dev."
    values = [search_history.get_value(trial) for trial in search_history.trials if trial.dev]
    if len(values) > 1 and len(set(values)) == 1:
        yield f"All {len(values):,} trials tied on dev. Ranking them needs more or harder dev rows."


def generate_ablation_caveats(table: AblationTable) -> Iterator[str]:
    if len(table.seeds) < MIN_SEED_COUNT:
        yield f"There are no intervals, because they require {MIN_SEED_COUNT} fresh seeds."
    if table.shared:
        yield _describe_shared_stage(table.shared)
    for name, error in table.failed.items():
        yield f"'{name}' failed: {error.splitlines()[-1]}"


def _describe_shared_stage(stage_name: str) -> str:
    return f"The seeds share one {stage_name}, so the intervals exclude its variance."
