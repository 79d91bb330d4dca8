"""Writes a sweep to MLflow as a parent run, with one child run per trial.

The retraining runs are nested in one more child run, so that the UI shows them collapsed.
"""

import json
import platform
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import PurePosixPath
from typing import Any, Literal, Self

from mlflow.entities import Dataset, DatasetInput, Metric, Param, Run, RunTag

from slutune.core.version import __version__
from slutune.metrics.objective import Objective
from slutune.results.artifacts import REPORT_FILE
from slutune.results.identity import SPEC_FILE
from slutune.results.records import TrialRecord, TrialState
from slutune.results.snapshot import ProgressSnapshot
from slutune.results.summary import SweepSummary
from slutune.results.sweep_directory import SweepDirectory, SweepManifest
from slutune.spec.resolved import ResolvedSpec
from slutune.storage.uris import redact_credentials
from slutune.tracking.client import open_experiment
from slutune.tracking.previous_version import upload_text_digests
from slutune.tracking.registry import register_model

type RunState = TrialState | Literal["paused"]
"""The value of the tag `slutune.state`."""

# MLflow has no status for a pruned run. `slutune.state` distinguishes it from a killed one.
_MLFLOW_STATUSES: dict[RunState, str] = {
    "running": "RUNNING",
    "paused": "SCHEDULED",
    "complete": "FINISHED",
    "pruned": "KILLED",
    "failed": "FAILED",
}
_VERSIONED_LIBRARIES = ("torch", "transformers", "ray", "optuna", "mlflow")
_PARENT_RUN_KEY = "sweep"
_RETRAINING_GROUP_KEY = "retraining"
_MAX_NOTE_LENGTH = 4000
_MAX_DATASET_NAME_LENGTH = 200
# A metric name may include a language or a column name, and MLflow rejects most punctuation.
_INVALID_METRIC_CHARACTER = re.compile(r"[^\w ./-]|(?<![^/])[./]|/$")


@dataclass
class _CachedRun:
    """What has been written to one MLflow run."""

    run_id: str
    status: str
    epoch_count: int
    has_params: bool

    @classmethod
    def from_run(cls, run: Run) -> Self:
        epoch_count = int(run.data.metrics.get("epoch", 0))
        return cls(run.info.run_id, run.info.status, epoch_count, bool(run.data.params))


class RunSynchronizer:
    """Writes the difference between a sweep's records and its runs. Discard it after an error."""

    def __init__(self, resolved_spec: ResolvedSpec, directory: SweepDirectory) -> None:
        self._spec, self._get_candidate = resolved_spec.spec, resolved_spec.get_candidate
        self._directory = directory
        self._objective = Objective(self._spec.search.objective)
        self._table = resolved_spec.table
        self._client, self._experiment_id = open_experiment(
            self._spec.name, directory.output_directory
        )

    def sync_runs(
        self, snapshot: ProgressSnapshot, sweep_state: RunState, summary: SweepSummary | None
    ) -> None:
        """Update every run. If `summary` has a best trial, also upload the report and the model."""
        search_trials = snapshot.search.trials
        if not search_trials:
            return
        parent_run = self._get_or_create_run(
            _PARENT_RUN_KEY, self._spec.name, search_trials[0].started_at, {"slutune.role": "sweep"}
        )
        if not parent_run.has_params:
            self._log_inputs(parent_run, self._manifest.identity)
        if sweep_state == "running":
            self._set_run_state(parent_run, sweep_state)
        for trial in (*search_trials, *snapshot.retraining.trials):
            is_paused = trial.state == "running" and sweep_state != "running"
            self._sync_trial(parent_run, trial, "paused" if is_paused else trial.state)
        if group_run := self._runs_by_key.get(_RETRAINING_GROUP_KEY):
            self._set_run_state(group_run, sweep_state)
        if summary and summary.best:
            # The step is the trial count, so an extended sweep's scores become the latest values.
            self._log_summary(parent_run, summary, step=len(search_trials))
        self._set_run_state(parent_run, sweep_state)
        if summary and summary.best:  # Last, because a server may accept runs but reject artifacts.
            self._upload_artifacts(parent_run)

    @cached_property
    def _manifest(self) -> SweepManifest:
        manifest = self._directory.read_manifest()
        assert manifest, "sweep.json is written before the first trial."
        return manifest

    @cached_property
    def _runs_by_key(self) -> dict[str, _CachedRun]:
        """The sweep's runs, by their tag `slutune.key`."""
        query = f"tags.`slutune.sweep` = '{self._manifest.id}'"
        runs_by_key: dict[str, _CachedRun] = {}
        page_token = None
        while True:
            page = self._client.search_runs([self._experiment_id], query, page_token=page_token)
            runs_by_key |= {run.data.tags["slutune.key"]: _CachedRun.from_run(run) for run in page}
            if not (page_token := page.token):
                return runs_by_key

    def _sync_trial(self, parent_run: _CachedRun, trial: TrialRecord, state: RunState) -> None:
        candidate = self._get_candidate(trial.candidate)
        encoder_names = ", ".join(encoder.model for encoder in candidate.encoders) or "none"
        tags = {
            "mlflow.parentRunId": parent_run.run_id,
            "slutune.method": candidate.method_name,
            "slutune.candidate": candidate.name,
            "slutune.encoders": encoder_names,
            "slutune.role": trial.role,
            "slutune.seed": str(trial.seed),
            **({"slutune.arm": trial.arm} if trial.arm else {"slutune.trial": str(trial.number)}),
        }
        key = f"{trial.role} {trial.number}"
        if trial.role != "trial" and key not in self._runs_by_key:
            tags["mlflow.parentRunId"] = self._get_or_create_retraining_group(parent_run).run_id
        run_name = f"{trial.name} ({trial.candidate})" if trial.candidate else trial.name
        run = self._get_or_create_run(key, run_name, trial.started_at, tags)
        if not run.has_params:
            # The UI's charts group and color runs by their parameters, but not by their tags.
            params = {"candidate": candidate.name, "encoders": encoder_names}
            self._log_inputs(run, params | candidate.space.resolve_params(trial.params))
        if run.epoch_count < len(trial.epochs):
            self._log_batch(run, list(self._generate_epoch_metrics(trial, run.epoch_count)))
            run.epoch_count = len(trial.epochs)
        best_epoch = trial.best_epoch
        if run.status != _MLFLOW_STATUSES[state] and trial.ended_at and best_epoch:
            metrics = _build_metrics("best", best_epoch.dev, trial.ended_at, best_epoch.number)
            self._log_batch(run, metrics)
        self._set_run_state(run, state, trial.ended_at, trial.note)

    def _get_or_create_retraining_group(self, parent_run: _CachedRun) -> _CachedRun:
        tags = {"mlflow.parentRunId": parent_run.run_id, "slutune.role": _RETRAINING_GROUP_KEY}
        return self._get_or_create_run(_RETRAINING_GROUP_KEY, "retraining runs", time.time(), tags)

    def _log_inputs(self, run: _CachedRun, params: Mapping[str, Any]) -> None:
        """Log the data set, which is idempotent, and then `params`, which mark both as logged."""
        source = json.dumps({"uri": self._spec.data.location})
        name = ", ".join(
            PurePosixPath(redact_credentials(path)).name for path in self._spec.data.paths
        )
        dataset = Dataset(
            name[:_MAX_DATASET_NAME_LENGTH], self._manifest.identity["data_hash"], "local", source
        )
        self._client.log_inputs(run.run_id, [DatasetInput(dataset)])
        self._log_batch(run, params=params)

    def _generate_epoch_metrics(self, trial: TrialRecord, start_index: int) -> Iterator[Metric]:
        """Yield the metrics of `trial.epochs[start_index:]`. `objective` is the running best."""
        for index, epoch in enumerate(trial.epochs[start_index:], start_index):
            best_epoch = self._objective.select_best(
                trial.epochs[: index + 1], lambda result: result.dev
            )
            timestamp, step = _to_milliseconds(epoch.time), epoch.number
            # MLflow's UI plots the first metric by default.
            yield Metric("objective", self._objective.get_value(best_epoch.dev), timestamp, step)
            yield from _build_metrics("loss", epoch.losses, epoch.time, step)
            yield from _build_metrics("dev", epoch.dev, epoch.time, step)
            yield Metric("epoch", epoch.number, timestamp, step)

    def _log_summary(self, parent_run: _CachedRun, summary: SweepSummary, step: int) -> None:
        best, verdict = summary.best, summary.verdict
        assert best
        assert summary.basis is not None
        sentences = [*verdict.findings, *verdict.caveats] if verdict else []
        tags = {
            "slutune.basis": summary.basis,
            "slutune.best_trial": str(best.number),
            "mlflow.note.content": "\n\n".join(sentences),
        }
        metrics: list[Metric] = []
        if self._client.get_run(parent_run.run_id).data.tags.get("slutune.basis") != summary.basis:
            scores_by_prefix = {"dev": best.dev, "test": best.test, "model/test": summary.test}
            for prefix, scores in scores_by_prefix.items():
                metrics += _build_metrics(prefix, scores or {}, time.time(), step)
            if model := summary.model:
                costs = {"latency_ms": model.latency_ms, "size_mb": model.size_mb}
                metrics += _build_metrics("model", costs, time.time(), step)
        self._log_batch(parent_run, metrics, tags=tags)

    def _upload_artifacts(self, parent_run: _CachedRun) -> None:
        run_id = parent_run.run_id
        with (self._directory / REPORT_FILE).as_local_path() as report_path:
            self._client.log_artifact(run_id, str(report_path))
        upload_text_digests(self._client, run_id, self._table)
        with (self._directory / "model").as_local_path() as model_directory:
            model_version = register_model(
                self._client, run_id, self._spec.registered_name, model_directory
            )
        self._log_batch(parent_run, tags={"slutune.model_version": model_version})

    def _get_or_create_run(
        self, key: str, run_name: str, started_at: float, run_tags: Mapping[str, str]
    ) -> _CachedRun:
        if key not in self._runs_by_key:
            tags = {
                "slutune.method": self._spec.method or "candidates",
                **run_tags,
                "mlflow.source.name": str(self._directory / SPEC_FILE),
                "mlflow.source.type": "LOCAL",
                "slutune.key": key,
                "slutune.sweep": self._manifest.id,
                "slutune.state": "running",
                "slutune.data_hash": self._manifest.identity["data_hash"],
                **_get_version_tags(),
            }
            start_time = _to_milliseconds(started_at)
            run = self._client.create_run(self._experiment_id, start_time, tags, run_name)
            self._runs_by_key[key] = _CachedRun(
                run.info.run_id, "RUNNING", epoch_count=0, has_params=False
            )
        return self._runs_by_key[key]

    def _set_run_state(
        self, run: _CachedRun, state: RunState, ended_at: float | None = None, note: str = ""
    ) -> None:
        status = _MLFLOW_STATUSES[state]
        if run.status == status:
            return
        note_tags = {"slutune.note": note[-_MAX_NOTE_LENGTH:]} if note else {}
        self._log_batch(run, tags={"slutune.state": state, **note_tags})
        if state in ("running", "paused"):
            self._client.update_run(run.run_id, status)
        else:
            end_time = _to_milliseconds(ended_at) if ended_at else None
            self._client.set_terminated(run.run_id, status, end_time)
        run.status = status

    def _log_batch(
        self,
        run: _CachedRun,
        metrics: Sequence[Metric] = (),
        params: Mapping[str, Any] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        self._client.log_batch(
            run.run_id,
            list(metrics),
            [Param(name, str(value)) for name, value in (params or {}).items()],
            [RunTag(name, value) for name, value in (tags or {}).items()],
            synchronous=True,
        )
        run.has_params |= bool(params)


@cache
def _get_version_tags() -> dict[str, str]:
    return {
        "version.slutune": __version__,  # A Ray job uploads slutune without package metadata.
        "version.python": platform.python_version(),
        **{f"version.{library}": version(library) for library in _VERSIONED_LIBRARIES},
    }


def _build_metrics(
    prefix: str, values: Mapping[str, float], unix_seconds: float, step: int
) -> list[Metric]:
    timestamp = _to_milliseconds(unix_seconds)
    return [
        Metric(f"{prefix}/{_INVALID_METRIC_CHARACTER.sub('_', name)}", value, timestamp, step)
        for name, value in values.items()
    ]


def _to_milliseconds(seconds: float) -> int:
    return int(seconds * 1000)
