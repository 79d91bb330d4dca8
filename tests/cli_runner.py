"""Runs `slutune` commands, and monitors their child processes and network use."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
from typer.testing import CliRunner

from slutune import cli
from slutune.storage.paths import StoragePath
from slutune.storage.uris import build_sqlite_url

TESTS_DIRECTORY = Path(__file__).parent
# conftest.py sets these. A user's shell does not, so slutune must set the ones that it needs.
_TEST_VARIABLE_PREFIXES = ("RAY_", "MLFLOW_", "DO_NOT_TRACK", "CI", "PYTEST_")
_POLL_INTERVAL_SECONDS = 0.05
_INSPECTION_INTERVAL_SECONDS = 2  # Listing the sockets reads every descriptor of every process.
_MLFLOW_STATUSES = {"COMPLETE": "FINISHED", "PRUNED": "KILLED", "FAIL": "FAILED"}


def invoke_cli(*arguments, stdin=None, expected_status=0):
    """Run a command in this process, and return click's result."""
    result = CliRunner().invoke(cli.app, list(map(str, arguments)), stdin, catch_exceptions=False)
    assert result.exit_code == expected_status, result.output
    return result


class Command:
    """A child process with its own home directory, whose outbound traffic is blocked and logged."""

    def __init__(
        self,
        directory,
        *arguments,
        program=(sys.executable, "-m", "slutune"),
        cwd=None,
        **environment,
    ):
        (directory / "home").mkdir(exist_ok=True)
        self.directory = directory
        self.descendants, self.listening_addresses = set(), set()
        self._log_path = directory / f"{time.monotonic_ns()}.log"
        self._inspection_time = 0.0
        self.environment = {
            **{k: v for k, v in os.environ.items() if not k.startswith(_TEST_VARIABLE_PREFIXES)},
            "HOME": str(directory / "home"),
            "PYTHONPATH": f"{TESTS_DIRECTORY / 'guard'}{os.pathsep}{TESTS_DIRECTORY}",
            "OUTBOUND_LOG": str(directory / "outbound.log"),
            **environment,
        }
        with self._log_path.open("w") as log:
            self.process = psutil.Popen(
                [*program, *map(str, arguments)],
                cwd=cwd or directory,
                env=self.environment,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    @property
    def output(self):
        return self._log_path.read_text()

    def wait_until(self, condition, timeout_seconds=240):
        deadline = time.monotonic() + timeout_seconds
        while not condition():
            if time.monotonic() > deadline:
                self.kill_process_tree()
                raise TimeoutError(self.output)
            if time.monotonic() - self._inspection_time > _INSPECTION_INTERVAL_SECONDS:
                self.inspect_processes()
            time.sleep(_POLL_INTERVAL_SECONDS)

    def wait_for_exit(self, expected_status=0):
        """Also assert that no descendant outlives the command, and that none tried to connect."""
        self.wait_until(lambda: self.process.poll() is not None)
        assert self.process.returncode == expected_status, self.output
        self.wait_until(lambda: not any(map(_is_alive, self.descendants)), timeout_seconds=10)
        outbound_log = self.directory / "outbound.log"
        assert not outbound_log.exists(), outbound_log.read_text()
        return self

    def kill_process_tree(self):
        self.inspect_processes()
        for process in [self.process, *self.descendants]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def inspect_processes(self):
        with contextlib.suppress(psutil.Error):
            self.descendants |= set(self.process.children(recursive=True))
        pids = {process.pid for process in self.descendants} | {self.process.pid}
        self.listening_addresses |= {
            connection.laddr.ip.removeprefix("::ffff:")
            for connection in psutil.net_connections("tcp")
            if connection.pid in pids and connection.status == "LISTEN"
        }
        self._inspection_time = time.monotonic()


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start_sweep(directory, spec, *overrides, **environment):
    options = [f"--set={override}" for override in overrides]
    return Command(directory, "sweep", spec, *options, **environment)


class SweepResults:
    """Reads a sweep's files, its Optuna study and its MLflow runs, as a user's script would."""

    def __init__(self, output_directory, name="tiny", database_url=None, tracking_uri=None):
        """`output_directory` is a path or a URI. The two URLs replace the default SQLite files."""
        self.output_directory, self.name = output_directory, name
        self._database_url, self._tracking_uri = database_url, tracking_uri

    @property
    def directory(self):
        return self.output_directory / self.name

    @property
    def summary(self):
        return self._read_json("summary.json")

    @property
    def trials(self):
        import optuna

        if self._database_url:
            study_name = f"{self.name} (optuna, {self._read_json('sweep.json')['id']})"
            return optuna.load_study(study_name=study_name, storage=self._database_url).trials
        storage = build_sqlite_url(self.directory / "optuna.db")
        return optuna.load_study(study_name=self.name, storage=storage).trials

    @property
    def mlflow(self):
        from mlflow import MlflowClient

        uri = self._tracking_uri or build_sqlite_url(self.output_directory / "mlflow.db")
        return MlflowClient(uri, uri)

    def get_runs(self, role):
        client = self.mlflow
        experiment_id = client.get_experiment_by_name(self.name).experiment_id
        runs = client.search_runs([experiment_id], f"tags.`slutune.role` = '{role}'")
        return sorted(runs, key=lambda run: int(run.data.tags.get("slutune.trial", 0)))

    def assert_trial_count(self, expected_count):
        """Assert that no trial is missing, repeated or still running, in Optuna and in MLflow."""
        trials, runs, [parent] = self.trials, self.get_runs("trial"), self.get_runs("sweep")
        assert len({str(trial.params) for trial in trials}) == len(trials) == expected_count
        assert sum(self.summary["trials"].values()) == expected_count
        assert [int(run.data.tags["slutune.trial"]) for run in runs] == [*range(expected_count)]
        assert parent.info.status in ("FINISHED", "FAILED")
        client = self.mlflow
        for trial, run in zip(trials, runs, strict=True):
            assert run.info.status == _MLFLOW_STATUSES[trial.state.name]
            assert run.data.tags["mlflow.parentRunId"] == parent.info.run_id
            params = {name: str(value) for name, value in trial.params.items()}
            assert params.items() <= run.data.params.items()
            history = client.get_metric_history(run.info.run_id, "objective")
            logged_values = sorted((metric.step, metric.value) for metric in history)
            assert logged_values == sorted(trial.intermediate_values.items())

    def _read_json(self, file_name):
        directory = StoragePath.from_uri(self.output_directory) / self.name
        return json.loads(directory.read_file(file_name))
