"""Turns a finished search into a verdict, a published model and a summary."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from slutune.comparison.arm_results import ArmTestResult, DevComparison
from slutune.comparison.findings import generate_caveats, generate_findings
from slutune.core.errors import SweepError, UserError
from slutune.core.hashing import hash_json
from slutune.data.summary import summarize_table
from slutune.data.table import get_languages
from slutune.execution.executor import RayExecutor
from slutune.execution.worker_tasks import verify_model
from slutune.methods.model_files import is_manifest_edited, read_manifest
from slutune.metrics.objective import Scores
from slutune.orchestration.arm_evaluation import ArmEvaluator
from slutune.orchestration.candidate_summaries import (
    score_reference,
    summarize_candidates,
    update_trial_counts,
)
from slutune.orchestration.fold_ranking import cross_validate_top_trials
from slutune.orchestration.model_costs import CostMeter
from slutune.orchestration.model_selection import ModelSelector, TrainedModel
from slutune.orchestration.publication import ModelPublisher
from slutune.orchestration.version_comparison import compare_with_previous_version
from slutune.results.artifacts import (
    SUMMARY_FILE,
    read_published_summary,
    read_recomputable_record,
    write_summary,
)
from slutune.results.records import DEFAULT_TRIAL_NUMBER, TrialRecord
from slutune.results.summary import (
    ArmGroup,
    BestTrialSummary,
    CandidateSummary,
    SearchScores,
    SelectedArm,
    SweepOutcome,
    SweepSummary,
    TrainingSeconds,
    TrialSummary,
    Verdict,
    VersionComparison,
)
from slutune.results.sweep_directory import SweepDirectory
from slutune.search.search_scheduler import SearchScheduler
from slutune.spec.schema import Spec


@dataclass(frozen=True)
class SweepFinalizer:
    search: SearchScheduler
    evaluator: ArmEvaluator
    executor: RayExecutor
    directory: SweepDirectory
    on_warning: Callable[[str], object]

    @cached_property
    def costs(self) -> CostMeter:
        return CostMeter(self.search, self.executor, self.directory)

    @cached_property
    def reference(self) -> CandidateSummary | None:
        """The scores of `linear`, unless it is a candidate. An earlier summary's are reused."""
        summary = read_recomputable_record(self.directory, SUMMARY_FILE, SweepSummary)
        stored = (row for row in (summary.candidates if summary else ()) if row.is_reference)
        return next(stored, None) or score_reference(self.search.resolved_spec)

    def finalize_sweep(self) -> SweepSummary:
        """Write and return the summary. Test results are reused while their `basis` is equal."""
        history = self.search.study.history
        selector = ModelSelector(self.search, self.evaluator, self.executor, self.costs)
        if not (ranked_trials := selector.rank_eligible_trials()):
            return self._write_summary(SweepOutcome())
        self.search.raise_persistent_failure()
        fold_scores = cross_validate_top_trials(
            self.search, self.executor, self.directory, ranked_trials, self.on_warning
        )
        ranked_trials.sort(
            key=lambda trial: -fold_scores.get(trial.number, {}).get(history.objective, -1)
        )
        comparison = self.evaluator.compare_arms(self.search, ranked_trials)
        basis = _hash_selection(self.search.resolved_spec.spec, ranked_trials, comparison)
        outcome: SweepOutcome | None = read_published_summary(self.directory)
        stored_seeds = outcome.verdict.seeds if outcome and outcome.verdict else []
        # A verdict that ran out of time does not replace one with more seeds.
        is_outdated = bool(
            comparison and comparison.is_incomplete and len(comparison.seeds) < len(stored_seeds)
        )
        if outcome is None or (outcome.basis != basis and not is_outdated):
            outcome = self._evaluate_selection(
                selector, ranked_trials, fold_scores, comparison, basis
            )
        self.verify_edited_model()
        if comparison and outcome.verdict:
            flags = {"is_short": comparison.is_incomplete, "is_outdated": is_outdated}
            verdict = outcome.verdict.model_copy(update=flags)
            candidate_history = history.select_candidate(ranked_trials[0].candidate)
            is_ensemble = bool(outcome.model and len(outcome.model.members) > 1)
            sentences = {
                "findings": list(generate_findings(verdict, history.objective)),
                "caveats": list(
                    generate_caveats(verdict, candidate_history, is_ensemble=is_ensemble)
                ),
            }
            outcome = outcome.model_copy(update={"verdict": verdict.model_copy(update=sentences)})
        summary = self._write_summary(outcome)
        self.evaluator.delete_unused_models(summary.verdict)
        return summary

    def has_incomplete_verdict(self) -> bool:
        """Return whether the time budget ran out during the stored verdict."""
        summary = read_recomputable_record(self.directory, SUMMARY_FILE, SweepSummary)
        return bool(summary and summary.verdict and summary.verdict.is_short)

    def verify_edited_model(self) -> None:
        """If the user has edited `model.json`, load `model/` and predict before registration."""
        if is_manifest_edited(self.directory / "model"):
            method_name, contexts = (
                read_manifest(self.directory / "model").method,
                self.search.contexts,
            )
            matches = (c for c in contexts.values() if c.method_name == method_name)
            context = next(matches, self.search.context)
            self.executor.run_task(context, verify_model, self.directory / "model")

    def _evaluate_selection(
        self,
        selector: ModelSelector,
        ranked_trials: Sequence[TrialRecord],
        fold_scores: Mapping[int, Scores],
        comparison: DevComparison | None,
        basis: str,
    ) -> SweepOutcome:
        """Publish the model that is best on dev, and compute all test results."""
        objective, best_trial = self.search.study.objective, ranked_trials[0]
        selected_arms = comparison.select_arms(objective) if comparison else {}
        results: dict[ArmGroup, ArmTestResult] = {}
        best_group: ArmGroup = "tuned"
        if comparison and selected_arms:
            arms = list(selected_arms.values())
            arm_results = self.evaluator.evaluate_arms_on_test(arms, comparison.seeds, "verdict")
            results = dict(zip(selected_arms, arm_results, strict=True))
            # The tuned arm has the architecture of a trial that meets the constraints.
            groups = [
                group
                for group, result in results.items()
                if group == "tuned"
                or not self.search.resolved_spec.spec.search.limits
                or self.costs.is_within_limits(selector.measure_model(self._rank_models(result)[0]))
            ]
            best_group = objective.select_best(groups, lambda group: results[group].dev)
            best_models = self._rank_models(results[best_group])
            tuned_model = self._rank_models(results["tuned"])[0]
        else:
            best_models = [tuned_model := selector.get_model(best_trial)]

        ensemble = selector.decide_ensemble(best_models, ranked_trials)
        fallback_trials = (t for t in ranked_trials if t.number != best_models[0].trial_number)
        models = itertools.chain(best_models[:1], map(selector.get_model, fallback_trials))
        publisher = ModelPublisher(self.evaluator, self.executor, self.costs, self.directory)
        model, test = publisher.publish_model(ensemble, models, tuned_model)
        verdict = None
        if comparison:
            verdict = self._build_verdict(comparison, results, best_group, best_trial.candidate)

        assert tuned_model.trial_number is not None
        trial = self._summarize_trial(self.search.study.trials[tuned_model.trial_number])
        if verdict and verdict.sides:
            trial = trial.model_copy(update={"dev": verdict.sides["tuned"].dev})
            best_test = verdict.sides["tuned"].test
        elif [member.trial for member in model.members] == [trial.number]:
            best_test = test
        else:
            self.evaluator.run_test_stages(trial.candidate)
            [counts] = self.evaluator.compute_test_counts(trial.candidate, [tuned_model.directory])
            best_test = {metric: metric_counts.value for metric, metric_counts in counts.items()}
        return SweepOutcome(
            best=BestTrialSummary(**dict(trial), test=best_test),
            test=test,
            verdict=verdict,
            basis=basis,
            candidates=[
                *summarize_candidates(selector, ranked_trials, model, fold_scores),
                *filter(None, [self.reference]),
            ],
            model=model,
            pareto_front=selector.find_pareto_front(),
            previous_version=self._compare_versions(),
        )

    def _compare_versions(self) -> VersionComparison | None:
        if self.search.resolved_spec.spec.registry.name is None:
            return None
        try:
            return compare_with_previous_version(self.evaluator, self.executor, self.directory)
        except (SweepError, UserError) as error:  # The model is published in any case.
            self.on_warning(f"The model was not compared with its previous version. {error}")
            return None

    def _build_verdict(
        self,
        comparison: DevComparison,
        results: Mapping[ArmGroup, ArmTestResult],
        best_group: ArmGroup,
        candidate_key: str,
    ) -> Verdict:
        method, tuned = self.search.contexts[candidate_key].method, results.get("tuned")
        titles = {"tuned": "the tuned method", "paper": "the paper's settings"}
        if method.baseline:
            titles["baseline"] = method.baseline.title
        differences = {
            group: tuned.compute_differences(result, self.evaluator.test_sentence_ids)
            for group, result in results.items()
            if tuned and group != "tuned"
        }
        return Verdict(
            seeds=list(comparison.seeds),
            seeds_asked=comparison.requested_seed_count,
            shared=method.shared_by_seeds(tuned.arm.params) if tuned else None,
            is_plain=bool(tuned and method.baseline and method.baseline.is_met(tuned.arm.params)),
            handed_over=best_group,
            arms=comparison.to_records(),
            sides={
                group: result.to_record(SelectedArm, title=titles[group], arm=result.arm.name)
                for group, result in results.items()
            },
            differences={group: metrics for group, metrics in differences.items() if metrics},
        )

    def _rank_models(self, result: ArmTestResult) -> list[TrainedModel]:
        """Return the models of an arm's runs, best on dev first."""
        arm, context = result.arm, self.evaluator.scheduler.context
        return [
            TrainedModel(
                arm.candidate, arm.trial_number, context.get_model_directory(run.number), run.dev
            )
            for run in self.search.study.objective.rank_items(result.runs, lambda run: run.dev)
        ]

    def _summarize_trial(self, trial: TrialRecord) -> TrialSummary:
        assert trial.best_epoch is not None
        return TrialSummary(
            number=trial.number,
            candidate=trial.candidate,
            params=self.search.get_params(trial),
            dev=trial.dev,
            search=SearchScores(epoch=trial.best_epoch.number, dev=trial.dev),
        )

    def _write_summary(self, outcome: SweepOutcome) -> SweepSummary:
        resolved_spec, history = self.search.resolved_spec, self.search.study.history
        first_trial = history.trials[DEFAULT_TRIAL_NUMBER]
        summary = SweepSummary(
            best=outcome.best,
            test=outcome.test,
            verdict=outcome.verdict,
            basis=outcome.basis,
            candidates=update_trial_counts(outcome.candidates, self.search),
            model=outcome.model,
            pareto_front=outcome.pareto_front,
            previous_version=outcome.previous_version,
            name=resolved_spec.spec.name,
            method=resolved_spec.get_candidate((outcome.best or first_trial).candidate).method_name,
            objective=history.objective,
            data=summarize_table(resolved_spec.table, resolved_spec.max_tokens),
            trained_languages=get_languages(self.search.context.task.table),
            seconds=TrainingSeconds(
                search=round(history.seconds, 1),
                retraining=round(self.evaluator.scheduler.study.seconds, 1),
            ),
            trials={state: n for state, n in history.count_states().items() if state != "running"},
            first=self._summarize_trial(first_trial) if first_trial.state == "complete" else None,
            directory=self.directory.location,
        )
        write_summary(self.directory, summary, history)
        return summary


def _hash_selection(
    spec: Spec, ranked_trials: Sequence[TrialRecord], comparison: DevComparison | None
) -> str:
    """Return `summary.basis`. Stored sweeps contain it, so its inputs must not change."""
    inputs: list[object] = [ranked_trials[0].number, None]
    if comparison:
        arms = [arm.model_dump() for arm in comparison.to_records()]
        inputs[1] = [comparison.requested_seed_count, comparison.seeds, arms]
    settings: list[object] = [
        spec.uses_ensemble,
        spec.search.limits,
        spec.search.secondary_objectives,
    ]
    settings += [spec.search.folds] if spec.search.folds else []
    if spec.candidates or any(settings):  # The result then depends on more than the best trial.
        inputs += [*settings, [trial.number for trial in ranked_trials]]
    return hash_json(inputs)
