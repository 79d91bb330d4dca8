"""Computes a method's ablation table at the parameters of a sweep's best trial."""

from collections.abc import Sequence

from slutune.comparison.arms import Arm, build_ablation_arms
from slutune.core.errors import SweepError, UserError
from slutune.orchestration.arm_evaluation import ArmEvaluator
from slutune.results.artifacts import ABLATION_FILE, read_ablation
from slutune.results.summary import (
    AblationRow,
    AblationTable,
    ArmScores,
    BestTrialSummary,
    SweepSummary,
)
from slutune.results.sweep_directory import SweepDirectory
from slutune.spec.resolved import ResolvedSpec


def list_ablation_arms(resolved_spec: ResolvedSpec, best_trial: BestTrialSummary) -> list[Arm]:
    """Return the best trial's arm, followed by one arm per ablation."""
    candidate = resolved_spec.get_candidate(best_trial.candidate)
    # The stored parameters lack any that a later release added.
    params = candidate.space.resolve_params(best_trial.params)
    if not (ablation_arms := build_ablation_arms(candidate, params)):
        method_name = candidate.method_name
        raise UserError(f"{method_name} has no ablation that applies to this sweep's parameters.")
    return [Arm(f"trial {best_trial.number}", params, candidate=candidate.key), *ablation_arms]


def compute_ablation_table(
    arms: Sequence[Arm], evaluator: ArmEvaluator, directory: SweepDirectory, summary: SweepSummary
) -> AblationTable:
    """Train the missing runs of `arms`, and write the table unless a current one is stored."""
    seeds = evaluator.retrain_arms(arms, "ablation")
    dev_results = evaluator.get_dev_results(arms, seeds)
    if error := dev_results[0].error:
        raise SweepError(f"The best trial's parameters failed on a fresh seed:\n{error}")
    table = read_ablation(directory, summary)
    if table is None or table.seeds != seeds or table.failed:
        scored_arms = [result.arm for result in dev_results if result.dev]
        full_result, *ablation_results = evaluator.evaluate_arms_on_test(
            scored_arms, seeds, "ablation"
        )
        rows = [
            result.to_record(
                AblationRow,
                name=result.arm.name,
                differences=result.compute_differences(full_result, evaluator.test_sentence_ids),
            )
            for result in ablation_results
        ]
        method = evaluator.scheduler.contexts[full_result.arm.candidate].method
        table = AblationTable(
            seeds=seeds,
            shared=method.shared_by_seeds(full_result.arm.params),
            whole=full_result.to_record(ArmScores),
            rows=rows,
            failed={result.arm.name: result.error for result in dev_results if result.error},
        )
        directory.write_record(ABLATION_FILE, table)
    evaluator.delete_unused_models(summary.verdict)
    return table
