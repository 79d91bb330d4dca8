"""Verdicts and published models, with real studies and real training, without Ray."""

import itertools
import json
from statistics import fmean

import pytest

import tiny
from fault_injection import FAULT_INJECTING_METHOD
from slutune.comparison.arms import build_ablation_arms
from slutune.data.table import select_splits
from slutune.model import Model
from slutune.results.artifacts import read_figures
from slutune.results.records import COMPLETE_STATES, rank_trials, select_best_trial
from slutune.spec.resolved import load_spec


def get_retraining_runs(finalizer):
    return finalizer.evaluator.scheduler.study.trials


def test_dev_selects_the_arms_and_the_best_run_of_the_best_group_is_published(create_harness):
    harness = create_harness("params.epochs=2")
    finalizer = harness.create_finalizer()
    summary, runs = finalizer.finalize_sweep(), get_retraining_runs(finalizer)
    verdict, best = summary.verdict, summary.best
    assert sum(summary.trials.values()) == len(finalizer.search.trials) == 8
    assert {run.seed for run in runs} == {1, 2, 3}
    assert len({run.cohort for run in runs}) == 6  # One GAN and one baseline cohort per seed.
    for arm in verdict.arms:
        if arm_runs := [run for run in runs if run.arm == arm.name]:
            assert arm.dev["accuracy"] == fmean(run.dev["accuracy"] for run in arm_runs)
            assert len({run.epochs[0].losses["supervised"] for run in arm_runs}) == 3
    for group, selected_arm in verdict.sides.items():
        group_accuracies = [arm.dev["accuracy"] for arm in verdict.arms if arm.side == group]
        assert selected_arm.dev["accuracy"] == max(group_accuracies)
    top_trials = rank_trials(finalizer.search.study.history, COMPLETE_STATES)[:2]
    assert best.number in [trial.number for trial in top_trials]
    gain = best.test["accuracy"] - verdict.sides["baseline"].test["accuracy"]
    assert verdict.differences["baseline"]["accuracy"].difference == pytest.approx(gain)

    published_arm, model = verdict.sides[verdict.handed_over], Model.load(summary.model_directory)
    assert published_arm.dev["accuracy"] == max(arm.dev["accuracy"] for arm in verdict.arms)
    best_run = max(published_arm.runs, key=lambda run: run.dev["accuracy"])
    test_table = select_splits(harness.resolved_spec.table, "test")
    assert model.evaluate(test_table) == summary.test == best_run.test
    assert model.temperature != 1
    assert len((harness.directory / "retraining").list_names()) <= 9


def test_summary_has_no_best_trial_if_all_trials_diverge(create_harness):
    summary = create_harness("search.trials=2", "params.learning_rate=1e30").run_sweep()
    assert (summary.best, summary.trials["failed"]) == (None, 2)


def test_test_split_does_not_affect_any_selection(
    create_harness, reference_sweep, small_overrides, tmp_path
):
    rows = [
        row | {"intent": "alarm", "asr": "jazz rain"} if row["split"] == "test" else row
        for row in tiny.generate_utterances()
    ]
    path = tiny.write_jsonl(tmp_path / "corrupt.jsonl", rows)
    summary = create_harness(*small_overrides, f"data.path={path}").run_sweep()
    _, reference = reference_sweep
    assert summary.test != reference.test
    assert summary.verdict.arms == reference.verdict.arms
    assert summary.verdict.handed_over == reference.verdict.handed_over


def test_target_language_rows_do_not_affect_any_trial(create_harness, small_overrides, tmp_path):
    def run_multilingual_sweep(name, target_changes):
        rows = [
            {"id": index, "language": language, "split": row["split"], "intent": row["intent"]}
            | cells
            for index, row in enumerate(tiny.generate_utterances())
            for language, cells in [
                ("hi", {"text": row["text"]}),
                ("te", {"text": row["asr"]}),
                ("ta", {"text": row["text"]} | target_changes),
            ]
        ]
        path = tiny.write_jsonl(tmp_path / f"{name}.jsonl", rows)
        data = f"data={{path: {path}, languages: {{anchor: hi, positive: te, targets: [ta]}}}}"
        harness = create_harness(*small_overrides, data, stage_directory=tmp_path / name)
        finalizer = harness.create_finalizer()
        trials = [
            (trial.params, [(epoch.losses, epoch.dev) for epoch in trial.epochs])
            for trial in finalizer.search.trials
        ]
        return trials, finalizer.finalize_sweep()

    clean_trials, clean = run_multilingual_sweep("clean", {})
    corruption = {"text": "cold cold cold", "intent": "other"}
    corrupt_trials, corrupt = run_multilingual_sweep("corrupt", corruption)
    assert (clean_trials, clean.verdict.arms) == (corrupt_trials, corrupt.verdict.arms)
    assert clean.test["accuracy_zero_shot"] == clean.test["accuracy/hi"] > 0.5
    assert corrupt.test["accuracy_zero_shot"] == corrupt.test["accuracy/ta"] == 0
    assert "zero-shot accuracy" in clean.verdict.findings[-1]


def test_baseline_is_published_if_it_is_best_on_dev(create_harness, small_overrides):
    # These values leave the GAN almost no supervised loss.
    params = "params={lambda: [0.999, 1], unsupervised_weight: 1000, width: 16, batch_size: 32}"
    harness = create_harness(params, "params.learning_rate=0.01", *small_overrides)
    verdict = harness.run_sweep().verdict
    assert verdict.sides["paper"].params["lambda"] == 0.5  # The search space excludes this value.
    assert verdict.caveats[1:] == [
        "The published model is the supervised head, which was best on dev."
    ]
    assert json.loads((harness.path / "model/model.json").read_text())["params"]["gan"] is False


def test_caveat_reports_that_all_trials_tied(create_harness):
    params = "params={lambda: [0.4, 0.400001], width: 16, epochs: 1}"
    summary = create_harness(params, "search.verdict={top: 1, rates: 1, seeds: 1}").run_sweep()
    assert "All 2 trials tied on dev." in summary.verdict.caveats[-1]


def test_two_seeds_give_no_findings_until_a_third_is_added(
    create_harness, reopen_sweep, reference_sweep, small_overrides
):
    harness = create_harness(*small_overrides, "search.verdict.seeds=2")
    verdict = harness.run_sweep().verdict
    assert (verdict.findings, verdict.differences) == ([], {})
    assert "There is no verdict, because that requires 3 fresh seeds." in verdict.caveats

    summary = reopen_sweep(harness, "search.verdict.seeds=3").run_sweep()
    _, reference = reference_sweep
    assert len(summary.verdict.findings) == 2
    assert (summary.best, summary.test) == (reference.best, reference.test)


@pytest.mark.parametrize("value", ["null", "false", "off"])
def test_each_off_value_disables_the_verdict(tiny_spec, value):
    assert load_spec(tiny_spec, [f"search.verdict={value}"]).spec.search.verdict is None


def test_best_trial_is_published_if_the_verdict_is_disabled(create_harness, small_overrides):
    finalizer = create_harness(*small_overrides, "search.verdict=off").create_finalizer()
    summary = finalizer.finalize_sweep()
    best_trial = select_best_trial(finalizer.search.study.history, COMPLETE_STATES)
    assert (summary.verdict, get_retraining_runs(finalizer)) == (None, [])
    assert (summary.best.dev, summary.best.test) == (best_trial.dev, summary.test)


def test_killed_verdict_resumes_and_a_finished_one_runs_no_task(
    create_harness, reference_sweep, small_overrides
):
    harness = create_harness(*small_overrides, "resources.checkpoint_seconds=0")
    killed, report_numbers = harness.create_finalizer(), itertools.count(1)
    report_epochs = killed.evaluator.scheduler.report_epochs

    def report_epochs_or_exit(epochs):
        if next(report_numbers) == 6:  # The second epoch of the second seed's first cohort.
            raise SystemExit
        return report_epochs(epochs)

    killed.evaluator.scheduler.report_epochs = report_epochs_or_exit
    with pytest.raises(SystemExit):
        killed.finalize_sweep()
    resumed, (reference_finalizer, reference) = harness.create_finalizer(), reference_sweep
    summary = resumed.finalize_sweep()
    assert summary.verdict == reference.verdict
    assert len(get_retraining_runs(resumed)) == len(get_retraining_runs(reference_finalizer))

    finished = harness.create_finalizer()
    finished.executor.run_task = None
    assert finished.finalize_sweep() == summary


def test_verdict_counts_towards_the_time_budget(create_harness, reopen_sweep, small_overrides):
    harness = create_harness(*small_overrides, "search.minutes=1e-9")
    verdict = harness.run_sweep().verdict
    assert (verdict.seeds, verdict.sides) == ([], {})
    assert "allowed 0 of 3 fresh seeds" in verdict.caveats[0]
    assert reopen_sweep(harness, "search.minutes=60").run_sweep().verdict.findings


def test_incomplete_verdict_does_not_replace_one_with_more_seeds(reference_copy, reopen_sweep):
    complete = reference_copy.run_sweep()
    harness = reopen_sweep(reference_copy, "search.minutes=1e-9", "search.verdict.rates=2")
    finalizer = harness.create_finalizer()
    summary = finalizer.finalize_sweep()
    assert (summary.verdict.findings, summary.test) == (complete.verdict.findings, complete.test)
    assert "earlier verdict" in summary.verdict.caveats[0]
    assert finalizer.has_incomplete_verdict()
    assert reopen_sweep(reference_copy, "search.verdict.rates=1").run_sweep() == complete


def test_next_invocation_retries_a_transient_failure(create_harness, small_overrides):
    harness = create_harness(*small_overrides, "params.epochs=1")
    finalizer = harness.create_finalizer()
    scheduler = finalizer.evaluator.scheduler
    complete_trial = scheduler.complete_trial

    def complete_non_baseline_trial(number, best_epoch):
        if scheduler.study.trials[number].arm.startswith("the supervised head"):
            raise RuntimeError("No space left on device")
        complete_trial(number, best_epoch)

    scheduler.complete_trial = complete_non_baseline_trial
    assert list(finalizer.finalize_sweep().verdict.differences) == ["paper"]
    assert list(harness.run_sweep().verdict.differences) == ["paper", "baseline"]


def test_failed_arm_is_excluded_from_the_verdict(create_harness):
    harness = create_harness(
        FAULT_INJECTING_METHOD,
        "params.fault=high_learning_rate",
        "params.epochs=1",
        "search={trials: 1, verdict: {rates: 2, seeds: 1}}",
    )
    verdict = harness.run_sweep().verdict
    assert verdict.sides["baseline"].arm == "the supervised head at rate 0.00577"
    assert "at rate 0.0173. The first error: RuntimeError: injected fault" in verdict.caveats[0]


def test_moe_slu_seeds_share_one_pretraining_with_a_caveat(create_harness, tiny_moe_spec, tmp_path):
    overrides = ["search.trials=1", "params.epochs=1", "params.substitute=false"]
    harness = create_harness(*overrides, spec_path=tiny_moe_spec, stage_directory=tmp_path)
    summary = harness.run_sweep()
    assert len((harness.task.stages.root / "pretrained").list_names()) == 1
    assert "The seeds share one pre-training" in summary.verdict.caveats[0]
    assert summary.verdict.findings[0] == "Tuning found nothing better than the paper's settings."
    gate_figure, vector_figure = read_figures(harness.directory)
    assert sum(gate_figure.bars.values()) == pytest.approx(1)
    assert {dot.shape for dot in vector_figure.dots} == gate_figure.bars.keys()
    assert len(build_ablation_arms(*harness.resolved_spec.candidates, summary.best.params)) == 6


def test_paper_arm_reverts_the_methods_departures(create_harness, tiny_moe_spec):
    overrides = ["search.trials=1", "params.epochs=1", "search.verdict.seeds=1"]
    harness = create_harness(*overrides, spec_path=tiny_moe_spec)
    verdict = harness.run_sweep().verdict
    tuned_params, paper_params = verdict.sides["tuned"].params, verdict.sides["paper"].params
    assert tuned_params == paper_params | {"substitute": True} != paper_params
    assert "substitute is True, not the paper's False." in verdict.caveats[1]
    assert (
        build_ablation_arms(*harness.resolved_spec.candidates, tuned_params)[0].params
        == paper_params
    )
