"""Sweeps of several candidates, with ensembles, constraints, Pareto fronts and warm starts."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from fault_injection import FAULT_INJECTING_METHOD
from slutune.cli.output.outcome import format_summary
from slutune.core.errors import UserError
from slutune.data.table import replace_column, select_splits
from slutune.execution.cross_validation import generate_folds
from slutune.model import Model
from slutune.orchestration.ablation import list_ablation_arms
from slutune.orchestration.model_selection import select_pareto_front
from slutune.orchestration.version_comparison import compare_with_previous_version
from slutune.report.render import write_report
from slutune.results.identity import validate_resumable
from slutune.results.summary import ParetoPoint
from slutune.spec.resolved import load_spec
from sweep_harness import SweepHarness


@pytest.fixture(scope="module")
def spec_file(tiny_candidates_spec):
    return tiny_candidates_spec


@pytest.fixture(scope="module")
def finished_candidate_sweep(spec_file, stage_directory, tmp_path_factory):
    """The harness, the finalizer and the summary of a sweep. Tests must not modify them."""
    overrides = ["search.objective=[accuracy, size_mb]"]
    harness = SweepHarness.from_spec(
        spec_file, overrides, stage_directory, tmp_path_factory.mktemp("candidates")
    )
    finalizer = harness.create_finalizer()
    return harness, finalizer, finalizer.finalize_sweep()


def test_each_candidate_first_runs_one_trial_and_the_cheapest_starts(finished_candidate_sweep):
    trials = finished_candidate_sweep[1].search.trials
    assert [(trial.candidate, trial.cohort) for trial in trials[:3]] == [
        ("linear", 0),
        ("moe", 1),
        ("gan", 2),
    ]
    assert len(trials) == 5
    stored_trials = finished_candidate_sweep[0].create_scheduler().trials
    assert [(t.candidate, t.params) for t in stored_trials] == [
        (t.candidate, t.params) for t in trials
    ]


def test_summary_describes_the_candidates_and_the_published_model(finished_candidate_sweep):
    harness, finalizer, summary = finished_candidate_sweep
    document = json.loads((harness.path / "summary.json").read_text())
    assert [row["name"] for row in document["candidates"]] == ["gan", "moe", "linear"]
    assert sum(row["trials"] for row in document["candidates"]) == 5
    assert all(row["latency_ms"] > 0 and row["size_mb"] > 0 for row in document["candidates"])
    assert summary.best.dev["accuracy"] == max(row.dev["accuracy"] for row in summary.candidates)
    assert sum(member["weight"] for member in document["model"]["members"]) == pytest.approx(1)
    assert summary.verdict is None

    model, table = Model.load(summary.model_directory), harness.resolved_spec.table
    assert model.evaluate(select_splits(table, "test")).items() <= summary.test.items()
    assert model.evaluate(select_splits(table, "dev")) == pytest.approx(summary.model.dev)
    assert "slu_f1" in summary.test  # Only moe fills slots, so it is a member whichever is best.
    file_bytes = sum(path.stat().st_size for path in summary.model_directory.rglob("*.*"))
    assert summary.model.size_mb == pytest.approx(file_bytes / 1e6, rel=0.05)
    assert summary.read_trials()["candidate"].to_pylist()[:3] == ["linear", "moe", "gan"]
    write_report(harness.directory, finalizer.search.study.history)
    assert "<td>moe-slu</td>" in (harness.path / "report.html").read_text()


def test_output_ends_with_the_test_score_of_the_published_model(finished_candidate_sweep):
    summary = finished_candidate_sweep[2]
    rows = list(format_summary(summary, ["linear.c"]))
    assert {"Candidates", "Pareto"} <= {label for label, _ in rows}
    assert rows[-1] == ("Result", f"test accuracy {summary.test['accuracy']:.4f} (model/)")


def test_finished_sweep_runs_no_task_again(finished_candidate_sweep):
    harness, _, summary = finished_candidate_sweep
    finalizer = harness.create_finalizer()
    finalizer.executor.run_task = None
    assert finalizer.finalize_sweep().model == summary.model


def test_ablation_belongs_to_the_best_trials_candidate(finished_candidate_sweep):
    harness, _, summary = finished_candidate_sweep
    best_trial = summary.best.model_copy(update={"candidate": "gan", "params": {}})
    assert {arm.candidate for arm in list_ablation_arms(harness.resolved_spec, best_trial)} == {
        "gan"
    }


def test_pareto_front_starts_with_the_best_trial_and_ends_with_the_smallest(
    finished_candidate_sweep,
):
    summary = finished_candidate_sweep[2]
    front = summary.pareto_front
    assert front[0].dev["accuracy"] == summary.best.dev["accuracy"]
    assert front[-1].size_mb <= min(row.size_mb for row in summary.candidates)


def test_pareto_front_omits_dominated_and_repeated_points():
    points = [
        ParetoPoint(candidate="a", trial=n, dev={"accuracy": score}, latency_ms=ms, size_mb=9 - n)
        for n, (score, ms) in enumerate([(0.9, 5), (0.9, 5), (0.8, 5), (0.8, 1), (0.7, 2)])
    ]
    assert [point.trial for point in select_pareto_front(points, ["accuracy", "latency_ms"])] == [
        0,
        3,
    ]


def test_changed_candidate_is_not_resumed(finished_candidate_sweep, spec_file):
    directory = finished_candidate_sweep[0].directory
    with pytest.raises(UserError, match=r"candidates\.gan\.params\.width was 16 and is now 8"):
        validate_resumable(directory, load_spec(spec_file, ["candidates.gan.params.width=8"]))
    validate_resumable(directory, load_spec(finished_candidate_sweep[0].path / "spec.yaml"))


def test_failing_and_unavailable_candidates_do_not_abort_the_others(create_harness, tmp_path):
    harness = create_harness(
        f"candidates.gan.{FAULT_INJECTING_METHOD}",
        "candidates.gan.params.fault=raise",
        f"candidates.moe.encoders=[{{model: {tmp_path}, revision: missing}}]",
        "search.trials=6",
        "search.ensemble=off",
    )
    summary = harness.run_sweep()
    rows = {row.name: row for row in summary.candidates}
    assert (rows["moe"].trials, rows["moe"].dev) == (0, None)
    assert "revision" in rows["moe"].note
    assert rows["gan"].trials <= 2
    assert rows["gan"].note == "It failed: RuntimeError: injected fault"
    assert [member.candidate for member in summary.model.members] == ["linear"]
    assert sum(summary.trials.values()) == 6


def test_candidate_that_cannot_meet_a_constraint_is_not_trained(create_harness):
    harness = create_harness(
        "candidates.gan.params.width=512", "search.trials=2", "search.constraints.size_mb=0.5"
    )
    summary = harness.run_sweep()
    [gan] = (row for row in summary.candidates if row.name == "gan")
    assert gan.trials == 0
    assert "above the limit of 0.5" in gan.note
    assert sum(path.stat().st_size for path in summary.model_directory.rglob("*.*")) <= 0.5e6


def test_unreachable_constraint_is_reported_before_training_with_the_nearest_values(create_harness):
    harness = create_harness("search.constraints.size_mb=1e-6")
    with pytest.raises(
        UserError, match=r"No candidate can meet.*\n  linear: latency_ms .* size_mb"
    ):
        harness.run_sweep()
    assert not harness.create_scheduler().trials


def test_constraint_selects_a_smaller_trial_of_the_same_candidate(create_harness, tiny_spec):
    overrides = ["method=linear", "encoders=[]", "params={max_features: [10, 100000]}"]
    overrides += ["search={verdict: off}"]
    unconstrained = create_harness(*overrides, spec_path=tiny_spec).run_sweep()
    assert unconstrained.best.params["max_features"] == 100000
    limit = f"search.constraints.size_mb={0.95 * unconstrained.model.size_mb}"
    summary = create_harness(*overrides, limit, spec_path=tiny_spec).run_sweep()
    assert summary.best.params["max_features"] == 10


def test_warm_start_begins_with_the_earlier_best_trials(finished_candidate_sweep, create_harness):
    harness, finalizer, summary = finished_candidate_sweep
    scheduler = create_harness(f"search.warm_start={harness.path}").create_scheduler()
    members = {member.candidate for member in summary.model.members} | {summary.best.candidate}
    best_numbers = {row.name: row.best_trial for row in summary.candidates}
    for index in range(3):
        cohort = scheduler.assign_cohort(str(index))
        earlier_trial = finalizer.search.trials[best_numbers[cohort.candidate]]
        assert list(cohort.members.values()) == [finalizer.search.get_params(earlier_trial)]
        assert (cohort.candidate in members) == (index < len(members))


def test_cross_validation_overrides_the_ranking_on_dev(create_harness):
    weak_entry = "{name: a, method: linear, params: {max_features: 10}}"
    candidates = f"candidates=[{weak_entry}, {{name: b, method: linear}}]"
    overrides = ["search={trials: 2, folds: 2, ensemble: off}", "params.noise_copies=0"]
    harness = create_harness(candidates, *overrides)
    finalizer = harness.create_finalizer()
    trials = finalizer.search.study.trials  # Inflate the dev score of candidate a.
    inflated_epoch = replace(trials[0].best_epoch, dev=trials[0].dev | {"accuracy": 1.0})
    trials[0] = trials[0].model_copy(update={"best_epoch": inflated_epoch})
    summary = finalizer.finalize_sweep()
    weak, strong = summary.candidates
    assert weak.dev["accuracy"] > strong.dev["accuracy"]
    assert weak.cross_validation["accuracy"] < 0.8 < strong.cross_validation["accuracy"]
    assert [member.candidate for member in summary.model.members] == ["b"]


def test_cross_validation_omits_an_intent_that_only_dev_has(create_harness, tiny_data, tmp_path):
    row = {"text": "call a taxi", "intent": "taxi", "split": "dev"}
    (tmp_path / "data.jsonl").write_text(f"{tiny_data.read_text()}\n{json.dumps(row)}\n")
    overrides = ["candidates=[{name: a, method: linear}, {name: b, method: linear}]"]
    overrides += ["search={trials: 2, folds: 2, ensemble: off}", "params.noise_copies=0"]
    summary = create_harness(*overrides, f"data.path={tmp_path / 'data.jsonl'}").run_sweep()
    assert all(row.cross_validation["accuracy"] > 0.5 for row in summary.candidates)


def test_shared_epoch_count_does_not_apply_to_the_linear_candidate(spec_file):
    candidates = load_spec(spec_file, ["params.epochs=5"]).candidates
    assert [candidate.space.fixed["epochs"] for candidate in candidates] == [5, 5, 1]


def test_folds_hold_out_each_sentence_once_and_keep_a_rare_intent_in_train(
    finished_candidate_sweep,
):
    table = finished_candidate_sweep[0].context.task.table
    rare_row = replace_column(table.slice(0, 1), "intent", pa.array(["rare"]))
    table = pa.concat_tables([table, rare_row])
    dev_tables = [select_splits(fold, "dev") for fold in generate_folds(table, 3)]
    assert sum(map(len, dev_tables)) == len(table) - 1
    texts = [set(dev_table["text"].to_pylist()) for dev_table in dev_tables]
    assert sum(map(len, texts)) == len(set.union(*texts))


def test_warm_start_requires_a_sweep(create_harness, tmp_path):
    with pytest.raises(UserError, match=r"search\.warm_start: There is no sweep in"):
        create_harness(f"search.warm_start={tmp_path}")


def test_comparison_with_the_previous_version_omits_its_training_rows(
    finished_candidate_sweep, monkeypatch
):
    harness, finalizer, summary = finished_candidate_sweep
    test_table = finalizer.evaluator.test_table
    linear_directory = finalizer.search.context.get_model_directory(
        summary.candidates[2].best_trial
    )

    def download_previous_version(name, directory, destination):
        linear_directory.copy_to(destination)
        return SimpleNamespace(
            version="3",
            sweep_name="december",
            find_trained_rows=lambda table: np.arange(len(table)) < 11,
        )

    target = "slutune.tracking.previous_version.download_previous_version"
    monkeypatch.setattr(target, download_previous_version)
    comparison = compare_with_previous_version(
        finalizer.evaluator, finalizer.executor, harness.directory
    )
    scores, previous_scores = (
        Model.load(directory).evaluate(test_table.slice(11))["accuracy"]
        for directory in (summary.model_directory, linear_directory)
    )
    assert (comparison.rows, comparison.excluded_rows) == (20, 11)
    assert (comparison.test["accuracy"], comparison.previous_test["accuracy"]) == (
        scores,
        previous_scores,
    )
    assert comparison.differences["accuracy"].difference == pytest.approx(scores - previous_scores)
    rows = dict(format_summary(summary.model_copy(update={"previous_version": comparison}), []))
    assert "version 3 (december)" in rows["Previous"]


def test_sweep_of_one_method_reports_the_linear_reference(reference_sweep):
    summary = reference_sweep[1]
    method_row, reference = summary.candidates
    assert (method_row.name, method_row.trials, method_row.is_reference) == ("dri-gan", 4, False)
    assert (reference.method, reference.is_reference) == ("linear", True)
    assert reference.dev["accuracy"] > 0.7
    assert "Reference" in dict(format_summary(summary, []))
