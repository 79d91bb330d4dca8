"""MLflow stores: their artifact roots, moved and copied results, and error messages."""

import os
import shutil
import tarfile
import threading
from pathlib import Path

import mlflow
import pytest

from cli_runner import SweepResults, find_free_port
from slutune.core.errors import SweepError, UserError
from slutune.model import Model
from slutune.orchestration.planning import resolve_sweep
from slutune.orchestration.session import open_session
from slutune.results.records import TrialHistory, TrialRecord
from slutune.results.snapshot import ProgressSnapshot
from slutune.results.sweep_directory import SweepDirectory
from slutune.storage.paths import StoragePath
from slutune.storage.uris import build_sqlite_url
from slutune.tracking import client as tracking_client
from slutune.tracking import run_sync
from slutune.tracking.client import open_experiment, validate_tracking_store
from slutune.tracking.registry import download_model_version
from slutune.tracking.tracker import Tracker
from slutune.tracking.ui import serve_ui

FORMAT_1_ARCHIVE = Path(__file__).parent / "fixtures/format_1/results.tar.xz"


@pytest.fixture(autouse=True)
def reset_tracking_uri(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    mlflow.set_tracking_uri(None)  # `download_model_version` sets it globally.


@pytest.fixture
def moved_results(tmp_path):
    """Format 1 results, whose store has the absolute paths of the machine that wrote them."""
    with tarfile.open(FORMAT_1_ARCHIVE) as archive:
        archive.extractall(tmp_path / "100%41 é")
    return tmp_path / "100%41 é/results"


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def test_moved_format_1_store_resolves_its_versions(moved_results, tmp_path, monkeypatch):
    output_directory = StoragePath.from_path(moved_results)
    directory = download_model_version("models:/finished-moe-slu/1", output_directory, tmp_path)
    assert Model.load(directory).predict(["play jazz"])

    monkeypatch.setattr(os, "execve", lambda *arguments: None)
    serve_ui(output_directory, find_free_port())
    client = SweepResults(moved_results).mlflow
    version = client.get_model_version("finished-moe-slu", "1")
    for uri in [
        client.get_model_version_download_uri(version.name, version.version),
        client.search_logged_models(["1"])[0].artifact_location,
        client.get_run(version.run_id).info.artifact_uri,
        client.get_experiment_by_name(version.name).artifact_location,
    ]:
        assert Path.from_uri(uri).is_relative_to(moved_results / "mlflow.artifacts")


def test_rerun_of_a_copy_repairs_it_and_writes_only_to_it(finished_sweep, tiny_spec, tmp_path):
    original = finished_sweep[1].output_directory
    modification_times = get_modification_times(original / "mlflow.artifacts")
    copy = shutil.copytree(original, tmp_path / "copy")
    (copy / "tiny/.mlflow-killed/model").mkdir(parents=True)
    next(copy.glob("mlflow.artifacts/**/weights.safetensors")).write_bytes(b"")
    events = []
    resolved_spec, directory = resolve_sweep(tiny_spec, [], str(copy))
    with open_session(resolved_spec, directory, events.append, threading.Event()) as session:
        session.run_sweep()
    assert events == []
    assert get_modification_times(original / "mlflow.artifacts") == modification_times
    assert not list(copy.glob("tiny/.mlflow-*"))
    download = download_model_version("models:/tiny/1", directory.output_directory, tmp_path)
    assert (download / "encoders/0/model.safetensors").exists()
    assert Model.load(download).predict(["play jazz"])


def test_database_url_stores_artifacts_next_to_the_database(moved_results, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", build_sqlite_url(moved_results / "mlflow.db"))
    output_directory = StoragePath.from_path(tmp_path / "other")
    client, experiment_id = open_experiment("new", output_directory)
    location = client.get_experiment(experiment_id).artifact_location
    assert Path.from_uri(location) == moved_results / "mlflow.artifacts"

    client.create_experiment("remote", "s3://bucket/artifacts")
    monkeypatch.setattr(tracking_client, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"s3://bucket/artifacts, .*pip install boto3"):
        validate_tracking_store("remote", output_directory)

    # A database server has no file, so its artifact root is in the output directory.
    monkeypatch.setattr(tracking_client, "get_sqlite_path", lambda directory: None)
    location = client.get_experiment(open_experiment("server", output_directory)[1])
    assert Path.from_uri(location.artifact_location) == tmp_path / "other/mlflow.artifacts"
    with pytest.raises(UserError, match="belongs to another results directory"):
        open_experiment("server", StoragePath.from_path(tmp_path / "copy"))


@pytest.mark.parametrize(
    ("uri", "error_type", "expected_message"),
    [
        ("file:///tmp/mlruns", UserError, "file stores. Unset it"),
        ("postgresql://me:hunter2@127.0.0.1:{port}/x", SweepError, "refused"),
        ("postgresql+absent://me:hunter2@127.0.0.1:{port}/x", SweepError, "postgresql.absent"),
    ],
)
def test_unusable_store_is_rejected_with_the_cause(
    tmp_path, monkeypatch, uri, error_type, expected_message
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri.format(port=find_free_port()))
    with pytest.raises(error_type, match=expected_message) as error_info:
        validate_tracking_store("tiny", StoragePath.from_path(tmp_path))
    assert "hunter2" not in str(error_info.value)


def test_warning_has_the_error_text_without_credentials(tmp_path, monkeypatch):
    def raise_error(*arguments):
        raise ModuleNotFoundError("No module named 'boto3' at http://me:hunter2@host, token3")

    monkeypatch.setattr(run_sync, "RunSynchronizer", raise_error)
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "token3")
    trial = TrialRecord(number=0, cohort=0, seed=0, params={})
    history = TrialHistory(objective="accuracy", trials=(trial,))
    snapshot, warnings = ProgressSnapshot(search=history, retraining=history), []
    directory = SweepDirectory(StoragePath.from_path(tmp_path), "tiny")
    with Tracker(None, directory, lambda: snapshot, lambda: None, warnings.append):
        pass
    assert warnings == [
        "Writing to MLflow failed (ModuleNotFoundError: No module named 'boto3' at http://host, "
        "***). The sweep continues.",
        "MLflow is out of date. Run the same command again to update it.",
    ]
