"""Builds `summary.candidates`: each candidate's best trial, and the `linear` reference."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from slutune.data.table import select_in_scope_rows
from slutune.methods.linear.method import Linear
from slutune.methods.linear.reference import score_linear_reference
from slutune.metrics.cost import ModelCost
from slutune.metrics.objective import Scores
from slutune.orchestration.model_selection import ModelSelector
from slutune.results.records import (
    COMPLETE_STATES,
    TrialRecord,
    rank_trials,
    select_best_per_candidate,
)
from slutune.results.summary import CandidateSummary, ModelSummary
from slutune.search.search_scheduler import SearchScheduler
from slutune.spec.resolved import ResolvedSpec


def summarize_candidates(
    selector: ModelSelector,
    eligible_trials: Sequence[TrialRecord],
    model: ModelSummary,
    fold_scores: Mapping[int, Scores],
) -> Iterator[CandidateSummary]:
    """Yield each candidate with its best trial, preferably one that meets the constraints."""
    search = selector.search
    complete_trials = rank_trials(search.study.history, COMPLETE_STATES)
    best_trials = select_best_per_candidate([*eligible_trials, *complete_trials])
    for candidate in search.resolved_spec.candidates:
        row = CandidateSummary(name=candidate.name, method=candidate.method_name, trials=0)
        if (trial := best_trials.get(candidate.key)) is None:
            yield row.model_copy(update={"note": _explain_missing_trial(search, candidate.key)})
            continue
        # A sweep of one method has measured only `model/`, and need not load another model.
        if [member.candidate for member in model.members] == [candidate.name]:
            cost = ModelCost(model.latency_ms, model.size_mb)
        else:
            cost = selector.measure_trial(trial)
        excess = selector.costs.describe_excess(cost)
        field_updates = {"best_trial": trial.number, "dev": trial.dev, **cost._asdict()}
        field_updates["cross_validation"] = fold_scores.get(trial.number)
        yield row.model_copy(update=field_updates | {"note": f"It has {excess}." if excess else ""})


def update_trial_counts(
    rows: Sequence[CandidateSummary], search: SearchScheduler
) -> list[CandidateSummary]:
    get_candidate = search.resolved_spec.get_candidate
    counts = Counter(get_candidate(t.candidate).name for t in search.trials if t.state != "running")
    return [
        row if row.is_reference else row.model_copy(update={"trials": counts[row.name]})
        for row in rows
    ]


def score_reference(resolved_spec: ResolvedSpec) -> CandidateSummary | None:
    """Return None if `linear` is a candidate, or the data is too large for a quick reference."""
    if any(isinstance(candidate.method, Linear) for candidate in resolved_spec.candidates):
        return None
    if not (reference := score_linear_reference(select_in_scope_rows(resolved_spec.table))):
        return None
    return CandidateSummary(
        name="linear",
        method="linear",
        trials=0,
        dev=reference.dev,
        test=reference.test,
        note=f"An untuned reference, trained on {reference.train_row_count:,} rows.",
        is_reference=True,
    )


def _explain_missing_trial(search: SearchScheduler, key: str) -> str:
    trials = [trial for trial in search.trials if trial.candidate == key]
    if failed_trial := next((trial for trial in trials if trial.state == "failed"), None):
        return f"It failed: {failed_trial.note.splitlines()[-1]}"
    if trials:
        return "The time budget ran out before its first trial completed."
    return search.excluded_candidates.get(key, "The budget was too small for it.")
