"""Begins a search with the best trials of an earlier sweep."""

from dataclasses import replace

from slutune.core.errors import UserError
from slutune.orchestration.status import find_single_sweep, read_snapshot
from slutune.results.artifacts import SUMMARY_FILE, read_recomputable_record
from slutune.results.identity import get_identity_prefix
from slutune.results.records import COMPLETE_STATES, TrialRecord, rank_trials
from slutune.results.summary import SweepSummary
from slutune.results.sweep_directory import SweepDirectory
from slutune.spec.candidates import Candidate
from slutune.spec.resolved import ResolvedSpec
from slutune.spec.space import ParamValues

_INITIAL_SAMPLE_COUNT = 3


def find_warm_start_sweep(
    resolved_spec: ResolvedSpec, directory: SweepDirectory
) -> SweepDirectory | None:
    """Return the sweep in `search.warm_start`. It may be gone once `directory` has started."""
    if not (location := resolved_spec.spec.search.warm_start):
        return None
    try:
        return find_single_sweep(location, str(directory.output_directory))
    except UserError as error:
        if directory.read_manifest():
            return None
        raise UserError(f"search.warm_start: {error}") from None


def apply_warm_start(resolved_spec: ResolvedSpec, directory: SweepDirectory) -> ResolvedSpec:
    """Give each candidate the best samples of the earlier sweep's matching candidate.

    Candidates match by method, and also by name if the earlier sweep has that name.
    """
    source_sweep = find_warm_start_sweep(resolved_spec, directory)
    if source_sweep is None or (manifest := source_sweep.read_manifest()) is None:
        return resolved_spec
    ranked_trials = rank_trials(read_snapshot(source_sweep).search, COMPLETE_STATES)
    summary = read_recomputable_record(source_sweep, SUMMARY_FILE, SweepSummary)
    members = summary.model.members if summary and summary.model else []
    selected_trial_numbers = {member.trial for member in members} | {
        t.number for t in ranked_trials[:1]
    }

    def warm_start_candidate(candidate: Candidate) -> Candidate:
        trials = [
            trial
            for trial in ranked_trials
            if manifest.identity[f"{get_identity_prefix(trial.candidate)}method"]
            == candidate.method_name
        ]
        if candidate.key in manifest.identity.get("candidates", ()):
            trials = [trial for trial in trials if trial.candidate == candidate.key]
        return replace(
            candidate,
            initial_samples=[_convert_sample(t, candidate) for t in trials[:_INITIAL_SAMPLE_COUNT]],
            has_priority=any(
                trial.number in selected_trial_numbers and trial.candidate in ("", candidate.key)
                for trial in trials
            ),
        )

    candidates = list(map(warm_start_candidate, resolved_spec.candidates))
    if not any(c.initial_samples for c in candidates) and not directory.read_manifest():
        raise UserError(
            f"search.warm_start: {source_sweep} has no complete trial of this spec's methods."
        )
    return replace(resolved_spec, candidates=candidates)


def _convert_sample(trial: TrialRecord, candidate: Candidate) -> ParamValues:
    """Return the sample of `candidate` that is nearest to `trial`, whose space may differ."""
    return {
        name: candidate.space.searched[name].find_nearest(trial.params.get(name, default))
        for name, default in candidate.space.get_default_sample().items()
    }
