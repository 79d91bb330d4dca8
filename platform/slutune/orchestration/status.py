"""Finds stored sweeps and reads their progress, without Ray or MLflow."""

import time
from pathlib import Path

from slutune.core.errors import UserError
from slutune.metrics.objective import Objective
from slutune.results.artifacts import SUMMARY_FILE, read_recomputable_record
from slutune.results.records import SCORED_STATES, select_best_trial
from slutune.results.snapshot import SNAPSHOT_FILE, ProgressSnapshot
from slutune.results.status import BestTrialStatus, SweepStatus
from slutune.results.summary import SweepSummary
from slutune.results.sweep_directory import RETRAINING_STUDY, SEARCH_STUDY, SweepDirectory
from slutune.spec.document import Overrides, list_shipped_specs, read_spec_document
from slutune.storage.lease import list_lease_owners
from slutune.storage.paths import StoragePath
from slutune.storage.uris import is_uri


def find_sweeps(
    sweep: str | None, output_uri: str, overrides: Overrides = ()
) -> list[SweepDirectory]:
    """Resolve `sweep`, which is a directory, a name or a spec. None means all in `output_uri`."""
    paths = [StoragePath.from_uri(sweep or output_uri)]
    if sweep and not is_uri(sweep) and not Path(sweep).is_absolute():
        paths.append(StoragePath.from_uri(output_uri) / Path(sweep).as_posix())
    for path in paths:
        if directories := SweepDirectory.find_sweeps(path):
            return directories
    if sweep and (Path(sweep).is_file() or sweep in list_shipped_specs()):
        name = read_spec_document(sweep, overrides)["name"]
        paths = [StoragePath.from_uri(output_uri) / str(name)]
        if directories := SweepDirectory.find_sweeps(paths[0]):
            return directories
    raise UserError(f"There is no sweep in {' or '.join(dict.fromkeys(map(str, paths)))}.")


def find_single_sweep(
    sweep: str | None, output_uri: str, overrides: Overrides = ()
) -> SweepDirectory:
    directories = find_sweeps(sweep, output_uri, overrides)
    if len(directories) > 1:
        names = ", ".join(directory.name for directory in directories)
        output_directory = directories[0].output_directory
        raise UserError(f"{output_directory} holds several sweeps. Name one: {names}.")
    return directories[0]


def read_snapshot(directory: SweepDirectory) -> ProgressSnapshot:
    """Return the content of `progress.json`. If it is missing or corrupt, read the studies."""
    if snapshot := read_recomputable_record(directory, SNAPSHOT_FILE, ProgressSnapshot):
        return snapshot

    from slutune.search.study_store import StudyStore

    manifest = directory.read_manifest()
    assert manifest is not None
    objective = Objective(manifest.identity["search.objective"])
    return ProgressSnapshot(
        search=StudyStore(directory, SEARCH_STUDY, objective).history,
        retraining=StudyStore(directory, RETRAINING_STUDY, objective).history,
        state="finished" if (directory / SUMMARY_FILE).exists() else "running",
    )


def get_sweep_status(directory: SweepDirectory) -> SweepStatus:
    snapshot, owners = read_snapshot(directory), list_lease_owners(directory.lease_directory)
    host = next((owner.host for owner in owners if owner.is_alive(time.time())), None)
    state = "running" if host else "killed" if snapshot.state == "running" else snapshot.state
    search, retraining = snapshot.search, snapshot.retraining
    leader = None
    if trial := select_best_trial(search, SCORED_STATES):
        value = trial.dev[search.objective]
        leader = BestTrialStatus(
            number=trial.number, candidate=trial.candidate, dev=value, params=trial.params
        )
    summary = read_recomputable_record(directory, SUMMARY_FILE, SweepSummary)
    verdict = summary.verdict if summary and state == "finished" else None
    return SweepStatus(
        name=directory.name,
        state=state,
        host=host,
        error=snapshot.error if state == "failed" else None,
        objective=search.objective,
        budget=snapshot.budget,
        trials=search.count_states(),
        fresh_seeds=retraining.count_states(),
        seconds=search.seconds + retraining.seconds,
        unfinished={
            trial.name: len(trial.epochs)
            for trial in (*search.trials, *retraining.trials)
            if trial.state == "running"
        },
        leader=leader,
        findings=verdict.findings if verdict else [],
        caveats=verdict.caveats if verdict else [],
    )
