"""Whole sweeps through the command line, on real Ray, Optuna and MLflow."""

import json
import os
import re
import shutil
import sys
import urllib.request
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import slutune
from cli_runner import Command, SweepResults, find_free_port, invoke_cli, start_sweep
from slutune.results.sweep_directory import DATABASE_URL_VARIABLE

CLOSED_PORT_URL = "http://127.0.0.1:9"


def test_sweep_writes_consistent_summary_table_study_and_runs(finished_sweep):
    _, results = finished_sweep
    results.assert_trial_count(8)
    summary, table = results.summary, pq.read_table(results.directory / "trials.parquet")
    best_trial = results.trials[summary["best"]["number"]]
    assert summary["trials"]["pruned"] > 0
    assert summary["best"]["search"]["dev"]["accuracy"] == best_trial.value > 0.5
    assert best_trial.value in sorted(table["value"].to_pylist())[-2:]
    assert best_trial.params.items() <= summary["best"]["params"].items()
    run = results.get_runs("trial")[best_trial.number].data
    assert {"loss/triplet", "loss/generator", "dev/macro_f1"} < run.metrics.keys()
    assert run.tags["slutune.data_hash"] == summary["data"]["hash"]
    assert run.tags["mlflow.source.name"] == str(results.directory / "spec.yaml")
    assert (run.params["candidate"], run.params["encoders"].count(", ")) == ("dri-gan", 2)
    [dataset_input] = results.get_runs("trial")[0].inputs.dataset_inputs
    assert dataset_input.dataset.name == "tiny.jsonl"


def test_mlflow_has_the_verdict_its_runs_and_the_report(finished_sweep):
    _, results = finished_sweep
    [parent], summary = results.get_runs("sweep"), results.summary
    assert parent.data.metrics["test/accuracy"] == summary["best"]["test"]["accuracy"]
    assert parent.data.metrics["model/test/accuracy"] == summary["test"]["accuracy"]
    assert summary["verdict"]["findings"][0] in parent.data.tags["mlflow.note.content"]
    assert "report.html" in [
        item.path for item in results.mlflow.list_artifacts(parent.info.run_id)
    ]
    runs = results.get_runs("verdict")
    assert {run.data.tags["slutune.seed"] for run in runs} == {"1", "2", "3"}
    [group] = results.get_runs("retraining")
    assert {run.info.status for run in [group, *runs]} == {"FINISHED"}
    assert {run.data.tags["mlflow.parentRunId"] for run in runs} == {group.info.run_id}
    assert group.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert parent.data.metrics["model/size_mb"] == summary["model"]["size_mb"]


def test_sweep_listens_only_on_loopback_and_writes_nothing_to_home(finished_sweep):
    command, _ = finished_sweep
    assert command.listening_addresses == {"127.0.0.1"}
    assert not list((command.directory / "home").iterdir())


def test_sweep_prints_no_library_output_and_no_escape_sequence(finished_sweep):
    output = finished_sweep[0].output
    labels = "Sweep|Data|Search|Trials|Best|3 seeds|Verdict|Reference|Report|MLflow|Model|  test"
    labels += "|Result|For reference,| {10}"
    expected_line = re.compile(
        rf"({labels}) |Embedding|Searching|Retraining|(trial|seed) +\d|\d+ of \d+ done|$"
    )
    assert [line for line in output.splitlines() if not expected_line.match(line)] == []
    assert "\x1b" not in output


def test_dry_run_shows_cached_stages_and_writes_nothing(results_with_stages, tiny_spec):
    results = results_with_stages
    output = invoke_cli("sweep", tiny_spec, "--dry-run", "--out", results.output_directory).stdout
    assert "91 train, 61 dev, 31 test" in output
    assert "tau: 0.05 to 2, log scale" in output
    assert "cohorts of up to 4" in output
    assert output.count("324 of 324 stored") == 3
    assert not results.directory.exists()


def test_sweep_uses_only_the_cpus_of_its_affinity_mask(tmp_path, tiny_spec):
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cpus)})
    try:
        output = invoke_cli("sweep", tiny_spec, "--dry-run", "--out", tmp_path).stdout
    finally:
        os.sched_setaffinity(0, cpus)
    assert "1 cohort at a time, on 1 worker with 1 CPU" in output


@pytest.mark.cluster
def test_rerun_rebuilds_a_deleted_mlflow_store_without_ray(finished_sweep, tmp_path, tiny_spec):
    directory = tmp_path / "100%41"
    output_directory = shutil.copytree(finished_sweep[1].output_directory, directory / "results")
    results = SweepResults(output_directory)
    (output_directory / "mlflow.db").rename(output_directory / ".mlflow-draft-of-a-killed-run")
    shutil.rmtree(results.directory / "trials")  # The manual allows this, to free disk space.
    for _ in range(2):
        assert not start_sweep(directory, tiny_spec).wait_for_exit().listening_addresses
    assert len(results.mlflow.search_model_versions()) == 1
    results.assert_trial_count(8)
    assert results.summary == finished_sweep[1].summary
    assert slutune.load(results.directory / "model").intents == ["alarm", "music", "weather"]


@pytest.mark.cluster
def test_ui_serves_the_experiment_on_loopback_until_terminated(finished_sweep):
    command, results = finished_sweep
    port = find_free_port()
    server = Command(command.directory, "ui", "--port", port)
    url = f"http://127.0.0.1:{port}/api/2.0/mlflow/experiments/get-by-name?experiment_name=tiny"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get_experiment():
        with suppress(OSError), opener.open(url) as response:
            return json.load(response)["experiment"]

    try:
        server.wait_until(get_experiment, timeout_seconds=90)
        assert get_experiment()["name"] == results.name
        server.inspect_processes()
        server.process.terminate()
        server.wait_for_exit(0)
    finally:
        server.kill_process_tree()
    assert server.listening_addresses == {"127.0.0.1"}
    assert get_experiment() is None


def test_slu_f1_objective_selects_the_trial_and_the_finding(finished_moe_sweep):
    _, results = finished_moe_sweep
    results.assert_trial_count(4)
    best_value = max(trial.value for trial in results.trials)
    assert results.summary["best"]["search"]["dev"]["slu_f1"] == best_value
    assert "test SLU-F1" in results.summary["verdict"]["findings"][-1]


@pytest.mark.cluster
def test_moe_slu_pretrains_and_fine_tunes_on_two_ray_train_workers(tmp_path, tiny_moe_spec):
    overrides = ["resources.workers=2", "search.trials=4", "search.verdict=off"]
    output = start_sweep(tmp_path, tiny_moe_spec, *overrides).wait_for_exit().output
    assert "2 workers with 1 CPU each, under Ray Train" in output
    assert output.count("MLM head") == 1  # Each cohort reports it, and the user sees it once.
    results = SweepResults(tmp_path / "results")
    results.assert_trial_count(4)
    assert results.summary["trials"]["failed"] == 0


@pytest.mark.cluster
def test_ablate_adds_runs_and_a_report_section(finished_sweep, tmp_path):
    results = SweepResults(tmp_path / "results")
    shutil.copytree(finished_sweep[1].output_directory, results.output_directory)
    output = Command(tmp_path, "ablate").wait_for_exit().output
    assert re.search(r"no triplet loss .* points \(95% interval", output)
    assert len(results.get_runs("ablation")) >= 9
    results.assert_trial_count(8)
    (results.directory / "report.html").unlink()
    invoke_cli("report", "tiny", "--out", results.output_directory)
    assert "no triplet loss" in (results.directory / "report.html").read_text()


def test_report_rejects_an_unknown_sweep(tmp_path):
    result = invoke_cli("report", "other", "--out", tmp_path, expected_status=2)
    assert result.stderr.startswith("Error: There is no sweep in")


def test_status_of_a_finished_sweep_matches_its_summary(finished_sweep, monkeypatch):
    command, results = finished_sweep
    monkeypatch.chdir(command.directory)
    pattern = r"tiny: finished\nTrials +8 of 8 done: \d complete, \d pruned"
    assert re.search(pattern, invoke_cli("status").stdout)
    status = json.loads(invoke_cli("status", "tiny/", "--json").stdout)
    assert status["name"] == "tiny"
    assert status["trials"] == results.summary["trials"] | {"running": 0}
    assert status["leader"]["dev"] == max(trial.value for trial in results.trials)
    for key in ("findings", "caveats"):
        assert status[key] == results.summary["verdict"][key]


def test_version_option_prints_the_package_version(tmp_path):
    program = [Path(sys.executable).with_name("slutune")]
    command = Command(tmp_path, "--version", program=program).wait_for_exit()
    assert command.output == f"slutune {version('slutune')}\n"


@pytest.mark.parametrize(
    ("output_uri", "environment", "expected_status", "expected_message"),
    [
        ("s3://b/c", {"AWS_ENDPOINT_URL": CLOSED_PORT_URL}, 1, "read s3://b/c/tiny/sweep.json"),
        ("s3://key:hunter2@b/c", {}, 2, "AWS_SECRET_ACCESS_KEY"),
        ("s3://b//c", {"AWS_ENDPOINT_URL": CLOSED_PORT_URL}, 2, "empty"),
        ("out", {"MLFLOW_TRACKING_URI": "mlflow:5000"}, 2, "a URL"),
        ("/dev/null/out", {}, 2, "cannot be written to /dev/null/out/tiny"),
        ("out", {"MLFLOW_TRACKING_URI": "http://me:hunter2@127.0.0.1:9"}, 1, "is unreachable"),
        ("out", {DATABASE_URL_VARIABLE: "postgresql://me:hunter2@127.0.0.1:9/x"}, 1, "refused"),
        ("out", {DATABASE_URL_VARIABLE: "postgresql://me:@@hunter2@127.0.0.1:9/x"}, 2, "PGPASS"),
        ("out", {DATABASE_URL_VARIABLE: "me:hunter2"}, 2, "must have the form"),
        ("out", {"RAY_ADDRESS": CLOSED_PORT_URL}, 2, "ray job submit"),
        ("out", {"RAY_ADDRESS": "127.0.0.1:9"}, 1, "No Ray cluster responds"),
    ],
)
def test_misconfigured_service_is_reported_before_training_without_its_password(
    tmp_path, tiny_spec, output_uri, environment, expected_status, expected_message
):
    environment = environment | {"AWS_EC2_METADATA_DISABLED": "true"}
    command = Command(tmp_path, "sweep", tiny_spec, "--out", output_uri, **environment)
    output = command.wait_for_exit(expected_status).output
    assert expected_message in output
    assert "hunter2" not in output
    assert "Traceback" not in output
    assert not list(tmp_path.rglob("sweep.json"))
