"""Sweeps, models and registered versions that commit c3ef1d3 stored open whole in this release.

`fixtures/format_1/write_fixtures.py` wrote the archive and the expected values.
"""

import json
import sqlite3
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from huggingface_hub import constants as hub_constants

from cli_runner import Command, SweepResults, invoke_cli, start_sweep
from slutune.model import Model
from slutune.results.identity import validate_resumable
from slutune.storage.uris import build_sqlite_url
from sweep_harness import SweepHarness

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "format_1"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
FINISHED_SWEEPS = ["finished-dri-gan", "finished-moe-slu"]
NEW_PARAM_DEFAULTS = {"noise_copies": 0, "noise_views": 3}


@pytest.fixture
def root(tmp_path, monkeypatch):
    """Extract the archive, and replace the stored absolute paths as if it was written here."""
    with tarfile.open(FIXTURE_DIRECTORY / "results.tar.xz") as archive:
        archive.extractall(tmp_path)
    stored_root = EXPECTED["root"]
    for path in tmp_path.glob("results/local-encoder-dri-gan/model/model.json"):
        path.write_text(path.read_text().replace(stored_root, str(tmp_path)))
    with closing(sqlite3.connect(tmp_path / "results/mlflow.db", autocommit=True)) as database:
        for table, column in [
            ("experiments", "artifact_location"),
            ("runs", "artifact_uri"),
            ("logged_models", "artifact_location"),
            ("model_versions", "source"),
            ("model_versions", "storage_location"),
        ]:
            statement = f"UPDATE {table} SET {column} = replace({column}, ?, ?)"
            database.execute(statement, [stored_root, str(tmp_path)])
    for name, value in {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": True}.items():
        monkeypatch.setattr(hub_constants, name, value)
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def get_texts(name):
    return [prediction["text"] for prediction in EXPECTED["predictions"][name]]


def convert_to_format_1(prediction):
    """Return `prediction` with each slot's `normalized_value` as its `value`, and no offsets."""
    slots = prediction["slots"]
    assert all(slot["value"] == prediction["text"][slot["start"] : slot["end"]] for slot in slots)
    return prediction | {
        "slots": [{"type": slot["type"], "value": slot["normalized_value"]} for slot in slots]
    }


def assert_stored_predictions(predictions, name):
    assert list(predictions) == [
        expected | {"confidence": pytest.approx(expected["confidence"], abs=1e-4)}
        for expected in EXPECTED["predictions"][name]
    ]


@pytest.mark.parametrize("name", EXPECTED["predictions"])
def test_model_predicts_the_stored_values(root, name):
    model = Model.load(root / "results" / name / "model")
    assert_stored_predictions(map(convert_to_format_1, model.predict(get_texts(name))), name)


@pytest.mark.parametrize("name", FINISHED_SWEEPS)
def test_evaluate_reproduces_the_stored_test_scores(root, name):
    result = invoke_cli("evaluate", f"results/{name}/model", "data.jsonl", "--json")
    assert json.loads(result.stdout) == SweepResults(root / "results", name).summary["test"]


@pytest.mark.parametrize("name", FINISHED_SWEEPS)
def test_registered_version_predicts_the_stored_values(root, name):
    stdin = "\n".join(get_texts(name)) + "\n"
    lines = invoke_cli("predict", f"models:/{name}/1", stdin=stdin).stdout.splitlines()
    assert_stored_predictions([convert_to_format_1(json.loads(line)) for line in lines], name)


def test_registered_version_runs_its_own_code_in_mlflow(root):
    name = "finished-moe-slu"
    script = (
        "import json, sys, mlflow\n"
        f"model = mlflow.pyfunc.load_model('models:/{name}/1')\n"
        "print(model.predict(sys.argv[1:]).to_json(orient='records'))"
    )
    command = Command(
        root,
        *get_texts(name),
        program=[sys.executable, "-c", script],
        MLFLOW_TRACKING_URI=build_sqlite_url(root / "results/mlflow.db"),
        MLFLOW_DISABLE_TELEMETRY="true",
    )
    assert_stored_predictions(json.loads(command.wait_for_exit().output.splitlines()[-1]), name)


def test_status_equals_the_stored_status(root):
    statuses = map(json.loads, invoke_cli("status", "--json").stdout.splitlines())
    assert {status["name"]: status for status in statuses} == EXPECTED["status"]


def test_report_shows_the_stored_verdict_and_ablation(root):
    for name in EXPECTED["status"]:
        invoke_cli("report", name)
        assert f"<title>{name} · slutune" in (root / "results" / name / "report.html").read_text()
    page = (root / "results/finished-dri-gan/report.html").read_text()
    assert EXPECTED["status"]["finished-dri-gan"]["findings"][-1] in page
    assert "no triplet loss" in page


@pytest.mark.parametrize("name", FINISHED_SWEEPS)
def test_rerun_of_a_finished_sweep_trains_nothing_and_keeps_its_results(root, name):
    results = SweepResults(root / "results", name)
    summary = results.summary
    summary["data"] |= {"cer": None, "warnings": []}  # A rerun adds these keys.
    stored_files = {path.name for path in results.directory.iterdir()}
    assert not start_sweep(root, f"{name}.yaml").wait_for_exit().listening_addresses  # No Ray.
    # A rerun adds the time of the ablation, which ran after the summary was written.
    new_summary = results.summary | {"seconds": summary["seconds"]}
    for key, _ in NEW_PARAM_DEFAULTS.items() & new_summary["first"]["params"].items():
        del new_summary["first"]["params"][key]
    for document in (summary, new_summary):  # The caveats are prose, which a rerun regenerates.
        if verdict := document["verdict"]:
            verdict["caveats"] = len(verdict["caveats"])
    assert new_summary == summary
    assert {path.name for path in results.directory.iterdir()} == stored_files | {"report.html"}
    results.assert_trial_count(sum(summary["trials"].values()))
    assert len(results.mlflow.search_model_versions(f"name = '{name}'")) == 1


@pytest.mark.parametrize("name", EXPECTED["resumed_trials"])
def test_paused_sweep_resumes_from_its_checkpoints_and_stages(root, name):
    stages = root / "results/stages"
    stage_files = set(stages.glob("*/*/*/*"))
    harness = SweepHarness.from_spec(root / f"{name}.yaml", [], stages, root / "results")
    validate_resumable(harness.directory, harness.resolved_spec)
    scheduler = harness.create_scheduler()
    completed_epochs = len(scheduler.trials[-1].epochs)
    reported_epochs = []
    report_epochs = scheduler.report_epochs

    def record_and_report(epochs):
        reported_epochs.extend(epoch.number for epoch in epochs.values())
        return report_epochs(epochs)

    scheduler.report_epochs = record_and_report
    trials = harness.run_search(scheduler).trials
    assert min(reported_epochs) == completed_epochs + 1
    assert set(stages.glob("*/*/*/*")) == stage_files
    for trial, expected in zip(trials, EXPECTED["resumed_trials"][name], strict=True):
        assert (trial.state, trial.params) == (expected["state"], expected["params"])
        assert trial.epochs[-1].losses == pytest.approx(expected["losses"], rel=0.01, abs=1e-3)
        assert trial.dev == pytest.approx(expected["dev"], abs=0.02)
