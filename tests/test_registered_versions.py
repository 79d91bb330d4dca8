"""Several sweeps under one registered model, and the link that `slutune ui` prints."""

import os
import tarfile
from pathlib import Path

import pyarrow as pa
import pytest

from cli_runner import SweepResults, find_free_port
from slutune.core.errors import SweepError
from slutune.data.table import SCHEMA
from slutune.methods.model_files import is_model_intact
from slutune.results.sweep_directory import SweepDirectory
from slutune.storage.paths import StoragePath
from slutune.tracking.client import open_experiment
from slutune.tracking.previous_version import download_previous_version, upload_text_digests
from slutune.tracking.registry import DIGEST_TAG
from slutune.tracking.ui import serve_ui

FORMAT_1_ARCHIVE = Path(__file__).parent / "fixtures/format_1/results.tar.xz"
OLD_NAME, NEW_NAME = "finished-moe-slu", "finished-dri-gan"


@pytest.fixture
def output_directory(tmp_path):
    with tarfile.open(FORMAT_1_ARCHIVE) as archive:
        archive.extractall(tmp_path)
    return StoragePath.from_path(tmp_path / "results")


def create_table(*rows):
    return pa.Table.from_pylist([{"split": split, "text": text} for split, text in rows], SCHEMA)


def test_previous_version_precedes_the_sweeps_own_and_records_its_texts(output_directory):
    destination = output_directory.parent / "previous"

    def download(sweep_name, registered_name=OLD_NAME):
        directory = SweepDirectory(output_directory, sweep_name)
        return download_previous_version(registered_name, directory, destination)

    assert download(OLD_NAME) is download(NEW_NAME, "absent") is None
    previous = download(NEW_NAME)
    assert (previous.version, previous.sweep_name) == ("1", OLD_NAME)
    assert is_model_intact(destination, is_published=True)
    assert previous.find_trained_rows(create_table(("test", "a"))) is None  # format 1

    client, _ = open_experiment(OLD_NAME, output_directory)
    old, new = (client.get_model_version(name, "1") for name in (OLD_NAME, NEW_NAME))
    old_table = create_table(("train", "wake me at 7"), ("dev", "play jazz"), ("test", "stop"))
    upload_text_digests(client, old.run_id, old_table)
    for version in (new, old):  # The old sweep is extended after the new one has registered.
        client.create_model_version(OLD_NAME, version.source, version.run_id, {DIGEST_TAG: ""})
    previous = download(NEW_NAME)
    new_table = create_table(
        *(("test", text) for text in ("wake me at seven", "play jazz", "stop"))
    )
    assert previous.version == "1"
    assert previous.find_trained_rows(new_table).tolist() == [True, True, False]

    (output_directory / "mlflow.artifacts").remove_tree()
    with pytest.raises(SweepError, match=f"previous version of {OLD_NAME}"):
        download(NEW_NAME)


def test_ui_links_to_the_runs_of_each_sweep(output_directory, monkeypatch, capsys):
    monkeypatch.setattr(os, "execve", lambda *arguments: None)
    client, port = SweepResults(Path(output_directory.path)).mlflow, find_free_port()

    def get_link(name):
        page = f"#/experiments/{client.get_experiment_by_name(name).experiment_id}/runs"
        return f"http://127.0.0.1:{port}/{page}?workflowType=machine_learning"

    serve_ui(output_directory / OLD_NAME, port)
    [line] = capsys.readouterr().out.splitlines()
    assert get_link(OLD_NAME) in line.split()
    serve_ui(output_directory, port)
    lines = capsys.readouterr().out.splitlines()
    assert {f"  {name}: {get_link(name)}" for name in (OLD_NAME, NEW_NAME)} <= set(lines)
