"""Selects the models that meet the constraints, their Pareto front and their ensemble, on dev."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from slutune.data.table import select_splits
from slutune.execution.executor import RayExecutor
from slutune.execution.worker_tasks import predict_texts
from slutune.inference.predictions import Predictions
from slutune.methods.ensemble.selection import (
    DevModel,
    EnsembleSelection,
    add_slot_member,
    select_ensemble,
)
from slutune.methods.model_files import is_model_intact
from slutune.methods.registry import BUILT_IN_METHODS
from slutune.metrics.cost import ModelCost
from slutune.metrics.objective import Scores
from slutune.metrics.scorer import Scorer
from slutune.orchestration.arm_evaluation import ArmEvaluator
from slutune.orchestration.model_costs import CostMeter
from slutune.results.records import (
    COMPLETE_STATES,
    TrialRecord,
    rank_trials,
    select_best_per_candidate,
)
from slutune.results.summary import ParetoPoint
from slutune.search.search_scheduler import RETAINED_MODEL_COUNT, SearchScheduler
from slutune.spec.schema import COST_NAMES
from slutune.storage.paths import StoragePath

_MAX_ENSEMBLE_POOL_SIZE = 10
# The members' latencies only estimate that of their ensemble, and each measurement has noise.
_ENSEMBLE_LATENCY_FRACTION = 0.85


@dataclass(frozen=True)
class TrainedModel:
    """The model of a trial, or of a retraining run."""

    candidate: str
    trial_number: int | None
    """The search trial that has its parameters."""
    directory: StoragePath
    dev: Scores


@dataclass(frozen=True)
class EnsembleDecision:
    note: str
    selection: EnsembleSelection | None = None
    """None if the single model is to be published."""
    pool: Sequence[TrainedModel] = ()
    """The models that the indices of `selection` refer to."""


@dataclass(frozen=True)
class ModelSelector:
    search: SearchScheduler
    evaluator: ArmEvaluator
    executor: RayExecutor
    costs: CostMeter
    _models: dict[int, TrainedModel] = field(default_factory=dict)

    def get_model(self, trial: TrialRecord) -> TrainedModel:
        """Return the model of a complete trial. Retrain it if it is missing or corrupt."""
        if trial.number not in self._models:
            directory = self.search.context.get_model_directory(trial.number)
            if not is_model_intact(directory):
                directory = self.evaluator.retrain_trial(trial)
            model = TrainedModel(trial.candidate, trial.number, directory, trial.dev)
            self._models[trial.number] = model
        return self._models[trial.number]

    def measure_model(self, model: TrainedModel) -> ModelCost:
        return self.costs.measure_model(model.candidate, model.directory)

    def measure_trial(self, trial: TrialRecord) -> ModelCost:
        return self.measure_model(self.get_model(trial))

    def rank_eligible_trials(self) -> list[TrialRecord]:
        """Return the complete trials that meet the constraints, best first.

        Raise `UserError` if there are complete trials, but none does.
        """
        if not self.search.resolved_spec.spec.search.limits:
            return rank_trials(self.search.study.history, COMPLETE_STATES)
        costs = [(trial, self.measure_trial(trial)) for trial in self._list_retained_trials()]
        trials = [trial for trial, cost in costs if self.costs.is_within_limits(cost)]
        if costs and not trials:
            costs.sort(key=lambda item: self.costs.compute_max_limit_ratio(item[1]), reverse=True)
            nearest_costs = {self.get_candidate_name(t.candidate): cost for t, cost in costs}
            raise self.costs.create_error("No trained model meets", nearest_costs)
        return trials

    def get_candidate_name(self, key: str) -> str:
        return self.search.resolved_spec.get_candidate(key).name

    def find_pareto_front(self) -> list[ParetoPoint]:
        config = self.search.resolved_spec.spec.search
        if not config.secondary_objectives:
            return []
        points = [
            ParetoPoint(
                candidate=self.get_candidate_name(trial.candidate),
                trial=trial.number,
                dev=trial.dev,
                **cost._asdict(),
            )
            for trial in self._list_retained_trials()
            if self.costs.is_within_limits(cost := self.measure_trial(trial))
        ]
        return select_pareto_front(points, [config.objective, *config.secondary_objectives])

    def decide_ensemble(
        self, best_models: Sequence[TrainedModel], ranked_trials: Sequence[TrialRecord]
    ) -> EnsembleDecision:
        """Try to improve on `best_models[0]`. The other `best_models` are its other seeds."""
        resolved_spec, task = self.search.resolved_spec, self.search.context.task
        if not resolved_spec.spec.uses_ensemble:
            return EnsembleDecision("")
        if not self._is_built_in(best_models[0].candidate):
            return EnsembleDecision("An ensemble cannot include the best model's custom method.")
        pool = {model.directory.path: model for model in best_models}
        for trial in self._generate_pool_trials(ranked_trials):
            if len(pool) < _MAX_ENSEMBLE_POOL_SIZE:
                pool.setdefault((model := self.get_model(trial)).directory.path, model)
        if len(pool) < 2:
            return EnsembleDecision("There is only one model to combine.")
        scorer = Scorer(select_splits(task.table, "dev"), task.intents)
        dev_models = [
            DevModel(self._predict_texts(model, scorer.texts), self.measure_model(model))
            for model in pool.values()
        ]
        limits = self.costs.limits
        limits = limits._replace(latency_ms=_ENSEMBLE_LATENCY_FRACTION * limits.latency_ms)
        objective_name = self.search.study.objective.name
        selection = select_ensemble(scorer, dev_models, objective_name, limits)
        if selection is None:
            suffix = " within the constraints" if resolved_spec.spec.search.limits else ""
            note = f"No ensemble{suffix} is better than the best single model."
        else:
            note = f"The ensemble's cross-validated gain is {100 * selection.gain:+.1f} points"
            if selection.is_gain_reliable:
                return EnsembleDecision(f"{note}.", selection, list(pool.values()))
            note += ", which is not reliable, so the intents come from the best single model."
        selection = add_slot_member(scorer, dev_models, objective_name, limits)
        return EnsembleDecision(note, selection, list(pool.values()))

    def _generate_pool_trials(self, ranked_trials: Sequence[TrialRecord]) -> Iterator[TrialRecord]:
        """Yield each candidate's best trial, then the next best trials of all candidates."""
        trials = [trial for trial in ranked_trials if self._is_built_in(trial.candidate)]
        yield from select_best_per_candidate(trials).values()
        yield from trials[:RETAINED_MODEL_COUNT]

    def _list_retained_trials(self) -> list[TrialRecord]:
        """Return the complete trials whose models the search has kept, best first."""
        trials = rank_trials(self.search.study.history, COMPLETE_STATES)
        best_trial_numbers = {trial.number for trial in select_best_per_candidate(trials).values()}
        return [
            trial
            for trial in trials
            if trial.number in best_trial_numbers
            or self.search.context.get_model_directory(trial.number).exists()
        ]

    def _is_built_in(self, candidate_key: str) -> bool:
        return self.search.contexts[candidate_key].method_name in BUILT_IN_METHODS

    def _predict_texts(self, model: TrainedModel, texts: Sequence[str]) -> Predictions:
        context = self.search.contexts[model.candidate]
        return self.executor.run_task(context, predict_texts, model.directory, texts)


def select_pareto_front(
    points: Sequence[ParetoPoint], objectives: Sequence[str]
) -> list[ParetoPoint]:
    """Return the points that no other dominates, in order. Of equal points, the first remains."""
    all_values = [
        [-getattr(point, name) if name in COST_NAMES else point.dev[name] for name in objectives]
        for point in points
    ]
    return [
        point
        for index, (point, values) in enumerate(zip(points, all_values, strict=True))
        if all_values.index(values) == index
        and not any(
            other != values and all(a >= b for a, b in zip(other, values, strict=True))
            for other in all_values
        )
    ]
