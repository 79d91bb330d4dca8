"""Serves MLflow's UI for the tracking store of an output directory."""

import os
import socket
import sqlite3
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from slutune.core.errors import UserError
from slutune.core.formatting import escape_control_characters
from slutune.results.sweep_directory import SWEEP_MANIFEST_FILE, SweepDirectory
from slutune.storage.paths import StoragePath
from slutune.storage.uris import redact_credentials
from slutune.tracking.artifact_root import relocate_artifacts
from slutune.tracking.store import (
    LOCAL_STORE_FILE,
    get_configured_uri,
    get_sqlite_path,
    get_store_uri,
    is_local_store_missing,
)

_EXPERIMENTS_PAGE = "#/experiments?workflowType=machine_learning"
_RUNS_PAGE = "#/experiments/{}/runs?workflowType=machine_learning"


def serve_ui(output_directory: StoragePath, port: int) -> None:
    """Replace this process with an MLflow server, so that the server receives Ctrl-C directly.

    If a tracking server is configured, print its URL and return instead.
    """
    configured_uri = get_configured_uri()
    if configured_uri and configured_uri.startswith("http"):
        print(f"The runs are at {redact_credentials(configured_uri)}")
        return
    sweep_directories = SweepDirectory.find_sweeps(output_directory)
    if (output_directory / SWEEP_MANIFEST_FILE).exists():
        output_directory = output_directory.parent
    if is_local_store_missing(output_directory):
        raise UserError(
            f"{output_directory} has no {LOCAL_STORE_FILE}. Pass a sweep's --out directory."
        )
    run_pages: dict[str, str] = {}
    if (database_path := get_sqlite_path(output_directory)) and database_path.exists():
        relocate_artifacts(database_path)
        run_pages = _find_run_pages(database_path, sweep_directories)
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise UserError(f"Can't listen on port {port}. Choose another with --port.") from error
    # The home page shows LLM traces, so link to the runs: first those of the latest sweep.
    address = f"http://127.0.0.1:{port}/"
    first_page = next(iter(run_pages.values()), _EXPERIMENTS_PAGE)
    print(f"MLflow's UI is starting at {address}{first_page} (Ctrl-C stops it)")
    if len(run_pages) > 1:
        for name, page in run_pages.items():
            print(f"  {escape_control_characters(name)}: {address}{page}")
    sys.stdout.flush()
    environment = {
        **os.environ,
        # The URI may contain a password, so it is not a command-line argument.
        "MLFLOW_BACKEND_STORE_URI": get_store_uri(output_directory),
        "PYTHONWARNINGS": "ignore",
        # Job execution starts about 12 processes, which the UI does not need.
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    options = [
        "--host=127.0.0.1",
        f"--port={port}",
        "--workers=1",
        "--uvicorn-opts=--log-level=critical",
    ]
    os.execve(sys.executable, [sys.executable, "-m", "mlflow", "server", *options], environment)


def _find_run_pages(database_path: Path, directories: Sequence[SweepDirectory]) -> dict[str, str]:
    """Map each sweep's experiment name to its page, newest first.

    It queries the store directly, because importing MLflow would delay the server by seconds.
    """
    names = set()
    for directory in directories:
        with suppress(UserError):  # The UI does not need an intact sweep.json.
            names |= {manifest.name} if (manifest := directory.read_manifest()) else set()
    query = (
        "SELECT name, experiment_id FROM experiments WHERE lifecycle_stage = 'active' "
        "ORDER BY experiment_id DESC"
    )
    with closing(sqlite3.connect(database_path)) as database:
        experiments = database.execute(query).fetchall()
    return {name: _RUNS_PAGE.format(number) for name, number in experiments if name in names}
