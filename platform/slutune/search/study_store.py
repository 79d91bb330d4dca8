"""The only writer to an Optuna study, which is the only record of a sweep's progress."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cached_property
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, distribution_to_json
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial
from optuna.trial import TrialState as OptunaState

from slutune.metrics.objective import Objective
from slutune.results.records import (
    TrialHistory,
    TrialRecord,
    TrialRole,
    TrialState,
    qualify_param_name,
)
from slutune.results.sweep_directory import SweepDirectory
from slutune.search.database import open_study_storage, translate_database_errors
from slutune.spec.space import ParamValues
from slutune.training.protocol import EpochResult

OPTUNA_STATES: dict[TrialState, OptunaState] = {
    "running": OptunaState.RUNNING,
    "complete": OptunaState.COMPLETE,
    "pruned": OptunaState.PRUNED,
    "failed": OptunaState.FAIL,
}
_TRIAL_STATES = {optuna_state: state for state, optuna_state in OPTUNA_STATES.items()}


class StudyStore:
    """Each write is one transaction or is idempotent, so the process may be killed at any time.

    A trial's intermediate values are its best dev score so far. A pruned trial's value is therefore
    that of its best epoch, like a complete trial's.
    """

    def __init__(
        self,
        directory: SweepDirectory,
        study_type: str,
        objective: Objective,
        verify_ownership: Callable[[], None] = lambda: None,
    ) -> None:
        """`verify_ownership` runs before each write, and raises if the sweep's lease is lost."""
        self.objective = objective
        self.seconds = 0.0
        """The training time."""
        self.total_seconds = 0.0
        """The time of the whole sweep when this study last recorded it, or else 0."""
        self.flops_per_second = 0.0
        """The nominal throughput of the workers that last trained a trial, or else 0."""
        self._verify_ownership = verify_ownership
        self._storage, self._study_name = open_study_storage(directory, study_type)
        stored_trials = []
        with translate_database_errors(), suppress(KeyError):  # The first trial creates the study.
            self._study_id = self._storage.get_study_id_from_name(self._study_name)
            attributes = self._storage.get_study_user_attrs(self._study_id)
            self.seconds = attributes.get("seconds", 0.0)
            self.total_seconds = attributes.get("total_seconds", 0.0)
            self.flops_per_second = attributes.get("flops_per_second", 0.0)
            stored_trials = self._storage.get_all_trials(self._study_id, deepcopy=False)
        self.trials = [self._convert_trial(trial) for trial in stored_trials]
        """Indexed by trial number. Records are replaced, never mutated."""
        self._trial_ids: dict[int, int] = {}
        self._distributions = {
            name: distribution
            for trial in stored_trials
            for name, distribution in trial.distributions.items()
        }

    @property
    def history(self) -> TrialHistory:
        """An immutable copy, which any thread may read."""
        trials = tuple(self.trials)
        distributions = self._distributions.items()
        return TrialHistory.model_construct(
            objective=self.objective.name,
            trials=trials,
            seconds=self.seconds,
            distributions={name: distribution_to_json(value) for name, value in distributions},
        )

    def add_trial(
        self,
        cohort: int,
        seed: int,
        params: ParamValues,
        distributions: Mapping[str, BaseDistribution],
        role: TrialRole = "trial",
        arm: str = "",
        candidate: str = "",
    ) -> TrialRecord:
        """Add a running trial. `distributions` may include parameters that it did not sample."""
        attributes: dict[str, Any] = {"cohort": cohort, "seed": seed, "role": role}
        attributes |= {"candidate": candidate} if candidate else {}
        names = {qualify_param_name(candidate, n): n for n in distributions if n in params}
        template = optuna.trial.create_trial(
            state=OptunaState.RUNNING,
            params={key: params[name] for key, name in names.items()},
            distributions={key: distributions[name] for key, name in names.items()},
            user_attrs=attributes | ({"arm": arm, "settings": params} if arm else {}),
        )
        number = len(self.trials)
        with self._open_for_writing() as storage:
            self._trial_ids[number] = storage.create_new_trial(self._study_id, template)
        self._distributions = self._distributions | template.distributions
        self.trials.append(TrialRecord(number=number, params=params, arm=arm, **attributes))
        return self.trials[number]

    def record_epoch(self, number: int, epoch: EpochResult) -> None:
        """Store `epoch` for trial `number`, unless it is a replay after a restart."""
        trial = self.trials[number]
        if epoch.number <= len(trial.epochs):
            return
        epochs = (*trial.epochs, epoch)
        best_epoch = self.objective.select_best(epochs, lambda result: result.dev)
        best_value = self.objective.get_value(best_epoch.dev)
        with self._open_for_writing() as storage:
            trial_id = self._get_trial_id(number)
            storage.set_trial_intermediate_value(trial_id, epoch.number, best_value)
            storage.set_trial_user_attr(trial_id, f"epoch {epoch.number}", asdict(epoch))
        self.trials[number] = trial.model_copy(update={"epochs": epochs, "best_epoch": best_epoch})

    def finish_trial(
        self, number: int, state: TrialState, best_epoch: EpochResult | None = None, note: str = ""
    ) -> None:
        best_epoch = best_epoch or self.trials[number].best_epoch
        changes = {"state": state, "best_epoch": best_epoch, "note": note, "ended_at": time.time()}
        trial = self.trials[number].model_copy(update=changes)
        outcome = {"best": best_epoch and asdict(best_epoch), "note": note}
        values = [self.objective.get_value(trial.dev)] if trial.dev else None
        with self._open_for_writing() as storage:
            trial_id = self._get_trial_id(number)
            storage.set_trial_user_attr(trial_id, "outcome", outcome)
            storage.set_trial_state_values(trial_id, OPTUNA_STATES[state], values)
        self.trials[number] = trial

    def record_elapsed_seconds(self, seconds: float) -> None:
        with self._open_for_writing() as storage:
            storage.set_study_user_attr(self._study_id, "seconds", seconds)
        self.seconds = seconds

    def record_total_seconds(self, total_seconds: float) -> None:
        with self._open_for_writing() as storage:
            storage.set_study_user_attr(self._study_id, "total_seconds", total_seconds)
        self.total_seconds = total_seconds

    def record_flops_per_second(self, flops_per_second: float) -> None:
        if flops_per_second != self.flops_per_second:
            with self._open_for_writing() as storage:
                storage.set_study_user_attr(self._study_id, "flops_per_second", flops_per_second)
            self.flops_per_second = flops_per_second

    @cached_property
    def _study_id(self) -> int:
        return self._storage.create_new_study([StudyDirection.MAXIMIZE], self._study_name)

    def _get_trial_id(self, number: int) -> int:
        if number not in self._trial_ids:
            self._trial_ids[number] = self._storage.get_trial_id_from_study_id_trial_number(
                self._study_id, number
            )
        return self._trial_ids[number]

    @contextmanager
    def _open_for_writing(self) -> Iterator[optuna.storages.RDBStorage]:
        self._verify_ownership()
        with translate_database_errors():
            yield self._storage

    def _convert_trial(self, trial: FrozenTrial) -> TrialRecord:
        assert trial.datetime_start is not None
        attributes = trial.user_attrs
        epochs = sorted(
            (EpochResult(**value) for key, value in attributes.items() if key.startswith("epoch ")),
            key=lambda epoch: epoch.number,
        )
        outcome: dict[str, Any] = attributes["outcome"] if trial.state.is_finished() else {}
        best_epoch = None
        if outcome.get("best"):
            best_epoch = EpochResult(**outcome["best"])
        elif epochs:
            best_epoch = self.objective.select_best(epochs, lambda result: result.dev)
        candidate = attributes.get("candidate", "")
        prefix = qualify_param_name(candidate, "")
        params = {name.removeprefix(prefix): value for name, value in trial.params.items()}
        return TrialRecord(
            number=trial.number,
            candidate=candidate,
            cohort=attributes["cohort"],
            seed=attributes["seed"],
            params=attributes.get("settings", params),
            role=attributes["role"],
            arm=attributes.get("arm", ""),
            started_at=trial.datetime_start.timestamp(),
            state=_TRIAL_STATES[trial.state],
            epochs=tuple(epochs),
            best_epoch=best_epoch,
            note=outcome.get("note", ""),
            ended_at=trial.datetime_complete.timestamp() if trial.datetime_complete else None,
        )
