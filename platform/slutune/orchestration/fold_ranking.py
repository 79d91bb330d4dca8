"""Ranks the best candidates by cross-validation, for data whose dev split is too small for that."""

from collections.abc import Callable, Sequence

from slutune.core.errors import DeviceError, StorageError, SweepError, UserError
from slutune.execution.cross_validation import cross_validate
from slutune.execution.executor import RayExecutor
from slutune.metrics.objective import Scores
from slutune.results.artifacts import read_recomputable_record
from slutune.results.records import Record, TrialRecord
from slutune.results.sweep_directory import SweepDirectory
from slutune.search.search_scheduler import SearchScheduler

_FOLDS_FILE = "folds.json"


class _StoredScores(Record):
    fold_count: int
    scores: dict[int, Scores]
    """By trial number."""


def cross_validate_top_trials(
    search: SearchScheduler,
    executor: RayExecutor,
    directory: SweepDirectory,
    ranked_trials: Sequence[TrialRecord],
    on_warning: Callable[[str], object],
) -> dict[int, Scores]:
    """Return the cross-validated scores of the top candidates' best trials, by trial number.

    The result is empty if there is nothing to rank, or too little time to score all of them.
    """
    fold_count = search.resolved_spec.spec.search.folds
    if not fold_count or not (top_trials := search.select_cross_validation_trials(ranked_trials)):
        return {}
    stored = read_recomputable_record(directory, _FOLDS_FILE, _StoredScores)
    scores = dict(stored.scores) if stored and stored.fold_count == fold_count else {}
    missing_trials = [trial for trial in top_trials if trial.number not in scores]
    if missing_trials and not search.has_time_for_folds(missing_trials):
        on_warning("There is no time for cross-validation, so the candidates are ranked on dev.")
        return {}
    for trial in missing_trials:
        context, params = search.contexts[trial.candidate], search.get_params(trial)
        try:
            scores[trial.number] = executor.run_task(context, cross_validate, params, fold_count)
        except StorageError, DeviceError:
            raise
        except (SweepError, UserError) as error:
            on_warning(f"Cross-validation failed, so the candidates are ranked on dev. {error}")
            return {}
        directory.write_record(_FOLDS_FILE, _StoredScores(fold_count=fold_count, scores=scores))
    return {
        trial.number: scores[trial.number]
        for trial in top_trials
        if search.study.objective.name in scores[trial.number]
    }
