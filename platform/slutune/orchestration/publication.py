"""Publishes `model/`: the ensemble if it qualifies, or else the best model within the limits."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from slutune.core.errors import SweepError, UserError
from slutune.execution.executor import RayExecutor
from slutune.execution.worker_tasks import compute_figures, stage_model
from slutune.methods.ensemble.packaging import package_ensemble
from slutune.methods.figures import Figure
from slutune.metrics.objective import Scores
from slutune.orchestration.arm_evaluation import ArmEvaluator
from slutune.orchestration.model_costs import CostMeter
from slutune.orchestration.model_selection import EnsembleDecision, TrainedModel
from slutune.results.artifacts import ENSEMBLE_STAGING_DIRECTORY, STAGING_DIRECTORY, publish_model
from slutune.results.summary import ModelMember, ModelSummary
from slutune.results.sweep_directory import SweepDirectory
from slutune.storage.paths import StoragePath


@dataclass(frozen=True)
class _PublicationOption:
    directory: StoragePath
    members: Sequence[tuple[TrainedModel, float]]
    """Each member and its weight."""
    dev: Scores
    note: str


@dataclass(frozen=True)
class ModelPublisher:
    evaluator: ArmEvaluator
    executor: RayExecutor
    costs: CostMeter
    directory: SweepDirectory

    def publish_model(
        self, ensemble: EnsembleDecision, models: Iterable[TrainedModel], tuned_model: TrainedModel
    ) -> tuple[ModelSummary, Scores]:
        """Publish the first of `ensemble` and `models` whose package meets the constraints.

        Return its summary and its test scores. The report's figures show `tuned_model`.
        """
        scheduler, staging_directory = self.evaluator.scheduler, self.directory / STAGING_DIRECTORY
        get_candidate, rejected_costs = scheduler.resolved_spec.get_candidate, {}
        for option in self._generate_options(ensemble, models):
            keys = [model.candidate for model, _ in option.members]
            for key in dict.fromkeys(keys):
                self.evaluator.run_test_stages(key)
            evaluation = self.executor.run_task(
                scheduler.contexts[keys[0]],
                stage_model,
                option.directory,
                staging_directory,
                self.evaluator.test_table,
            )
            (self.directory / ENSEMBLE_STAGING_DIRECTORY).remove_tree()
            cost = self.costs.measure_package(keys[0], staging_directory)
            if self.costs.is_within_limits(cost):
                publish_model(self.directory, evaluation, self._compute_figures(tuned_model))
                members = [
                    ModelMember(
                        candidate=get_candidate(model.candidate).name,
                        weight=weight,
                        trial=model.trial_number,
                    )
                    for model, weight in option.members
                ]
                summary = ModelSummary(
                    members=members, dev=option.dev, note=option.note, **cost._asdict()
                )
                return summary, evaluation.test
            staging_directory.remove_tree()
            rejected_costs[" + ".join(get_candidate(key).name for key in keys)] = cost
        raise self.costs.create_error("No packaged model meets", rejected_costs)

    def _generate_options(
        self, ensemble: EnsembleDecision, models: Iterable[TrainedModel]
    ) -> Iterator[_PublicationOption]:
        note = ensemble.note
        if selection := ensemble.selection:
            directory = self.directory / ENSEMBLE_STAGING_DIRECTORY
            package_ensemble(selection, [model.directory for model in ensemble.pool], directory)
            members = [(ensemble.pool[i], member.weight) for i, member in selection.members.items()]
            yield _PublicationOption(directory, members, selection.dev, note)
            note = "The ensemble exceeds the constraints."
        for model in models:
            yield _PublicationOption(model.directory, [(model, 1.0)], model.dev, note)

    def _compute_figures(self, model: TrainedModel) -> Sequence[Figure]:
        context = self.evaluator.scheduler.contexts[model.candidate]
        try:
            return self.executor.run_task(
                context, compute_figures, model.directory, self.evaluator.test_table
            )
        except (SweepError, UserError) as error:  # The model is still published.
            reason = str(error).strip().splitlines()[-1]
            return [Figure("The figures could not be computed", reason)]
