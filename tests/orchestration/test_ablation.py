import pytest

from slutune.orchestration.ablation import compute_ablation_table, list_ablation_arms


def test_dri_gan_ablation_reuses_the_runs_of_the_verdict(reference_copy):
    finalizer = reference_copy.create_finalizer()
    summary = finalizer.finalize_sweep()
    arms = list_ablation_arms(reference_copy.resolved_spec, summary.best)
    table = compute_ablation_table(arms, finalizer.evaluator, finalizer.directory, summary)
    assert table.whole.runs == summary.verdict.sides["tuned"].runs
    assert [dict(row.params.items() - summary.best.params.items()) for row in table.rows] == [
        {"teaching": 0},
        {"lambda": 0},
        {"inputs": "asr"},
        {"inputs": "text"},
        {"lambda": 0, "unsupervised_weight": 0},
        {"gan": False},
    ]
    for row in table.rows:
        expected_difference = row.test["accuracy"] - table.whole.test["accuracy"]
        assert row.differences["accuracy"].difference == pytest.approx(expected_difference)
    assert sum(run.role == "ablation" for run in finalizer.evaluator.scheduler.study.trials) == 18
