"""Sweeps as Ray jobs on two worker nodes, with S3, PostgreSQL and an authenticated MLflow."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import optuna
import pytest

from cli_runner import TESTS_DIRECTORY, Command, SweepResults, invoke_cli
from fault_injection import EpochLog
from services import (
    SECRET_PREFIX,
    MlflowServer,
    run_concurrently,
    run_postgres,
    run_ray_cluster,
    run_s3,
)
from slutune.metrics.objective import Objective
from slutune.results.sweep_directory import DATABASE_URL_VARIABLE, SEARCH_STUDY, SweepDirectory
from slutune.search.study_store import StudyStore
from slutune.storage.paths import StoragePath

pytestmark = pytest.mark.cluster

OUTPUT_URI = "s3://sweeps/team results"
TRIAL_COUNT = 6
METHOD_IMPORT_PATH = "fault_injection:FaultInjectingMethod"


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    """Running servers. Their `environment` is also set in the test process."""
    mlflow = MlflowServer(tmp_path_factory.mktemp("mlflow"))
    s3_directory, postgres_directory = map(tmp_path_factory.mktemp, ["s3", "postgres"])
    with ExitStack() as stack:
        stack.callback(mlflow.stop)
        s3_environment, database_url, _ = run_concurrently(
            lambda: stack.enter_context(run_s3(s3_directory)),
            lambda: stack.enter_context(run_postgres(postgres_directory)),
            mlflow.start,
        )
        environment = s3_environment | mlflow.environment | {DATABASE_URL_VARIABLE: database_url}
        monkeypatch = stack.enter_context(pytest.MonkeyPatch.context())
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        yield SimpleNamespace(mlflow=mlflow, database_url=database_url, environment=environment)


@pytest.fixture
def checkout(tmp_path_factory, tiny_spec):
    """A copy of the repository with `custom.yaml`, and files that a job must not upload."""
    root = tmp_path_factory.mktemp("checkout")
    for name in ("jobs", "platform", "search_spaces"):
        shutil.copytree(TESTS_DIRECTORY.parent / name, root / name)
    shutil.copy(TESTS_DIRECTORY / "fault_injection.py", root / "platform")
    shutil.copy(tiny_spec, root / "custom.yaml")
    for name in (".git", ".venv", "results", "other_results/stages"):
        (root / name).mkdir(parents=True)
        (root / name / "excluded.bin").write_bytes(b"content")
    return root


def get_sqlalchemy_url(services):
    return services.database_url.replace("postgresql", "postgresql+psycopg", 1)


def test_wrong_credentials_fail_before_training(services, tmp_path, tiny_spec):
    password = "hunter2"
    wrong_url = services.database_url.replace(urlsplit(services.database_url).password, password)
    cases = [
        ({"MLFLOW_TRACKING_PASSWORD": password}, 2, "denied access (HTTP 401)"),
        ({DATABASE_URL_VARIABLE: wrong_url}, 1, "authentication failed"),
        ({"AWS_SECRET_ACCESS_KEY": password}, 1, "ACCESS_DENIED"),
        ({DATABASE_URL_VARIABLE: ""}, 2, "SQLite cannot store"),
    ]
    arguments = ["sweep", tiny_spec, "--out"]
    commands = [  # Each has its own output directory, because they run concurrently.
        Command(tmp_path, *arguments, f"s3://sweeps/{index}", **services.environment | changes)
        for index, (changes, _, _) in enumerate(cases)
    ]
    for command, (_, expected_status, expected_message) in zip(commands, cases, strict=True):
        output = command.wait_for_exit(expected_status).output
        assert expected_message in output
        assert password not in output


def test_a_job_resumes_after_a_stop_and_a_head_failure_and_tolerates_an_mlflow_outage(
    services, checkout, tmp_path
):
    epoch_log, output_directory = EpochLog(tmp_path), StoragePath.from_uri(OUTPUT_URI)
    overrides = [
        *epoch_log.overrides,
        "params.epochs=4",
        "params.step_seconds=0.2",
        "search.cohort=2",
        f"search.trials={TRIAL_COUNT}",
        "search.verdict=off",
    ]
    jobs, client_outputs = [], []

    def submit_job(cluster, submission_id, output_uri=OUTPUT_URI):
        entrypoint = ["python", "jobs/sweep.py", "custom.yaml", "--out", output_uri]
        entrypoint += [f"--set={override}" for override in overrides]
        options = ["--runtime-env", "jobs/runtime_env.yaml", f"--submission-id={submission_id}"]
        jobs.append(cluster.run_job_command("submit", *options, "--", *entrypoint, cwd=checkout))
        return jobs[-1]

    def run_client_command(*arguments):
        """Run a command with access to S3, but not to the database or MLflow."""
        with pytest.MonkeyPatch.context() as monkeypatch:
            for name in [DATABASE_URL_VARIABLE, *services.mlflow.environment]:
                monkeypatch.delenv(name)
            result = invoke_cli(*arguments)
        client_outputs.append(result.output)
        return result.stdout

    def get_status():
        return json.loads(run_client_command("status", "--out", OUTPUT_URI, "--json"))

    with run_ray_cluster(tmp_path, **services.environment) as cluster:
        cluster.start_head("--no-monitor").add_worker()
        with epoch_log.block_epochs():
            stopped_job = submit_job(cluster, "stopped")
            epoch_log.wait_for_epochs(stopped_job, 1)
            stopped_job.wait_until((output_directory / "tiny" / "progress.json").exists)
            assert get_status()["state"] == "running"
            stop_command = cluster.run_job_command("stop", "stopped")
            stopped_job.wait_until(lambda: "Saving at the end of this epoch" in stopped_job.output)
        stop_command.wait_for_exit()
        assert "same command resumes" in stopped_job.wait_for_exit().output
        assert (get_status()["state"], epoch_log.repeated_epoch_count) == ("stopped", 0)
        run_client_command("report", f"{OUTPUT_URI}/tiny")
        ray_directory = Path(cluster.base_environment["RAY_TMPDIR"])
        assert list(ray_directory.rglob("custom.yaml"))
        assert not list(ray_directory.rglob("excluded.bin"))

        rejected_job = submit_job(cluster, "rejected", output_uri="results")
        assert "would be deleted with this job" in rejected_job.wait_for_exit(1).output

        killed_job = submit_job(cluster, "killed")
        epoch_log.wait_for_epochs(killed_job, 1)
        with epoch_log.block_epochs():
            cluster.stop()
        killed_job.kill_process_tree()
        ray_logs = [path.read_bytes() for path in ray_directory.glob("ray/session_2*/logs/*.*")]
    assert get_status()["state"] == "killed"

    with run_ray_cluster(tmp_path, **services.environment) as cluster:
        cluster.start_head("--no-monitor")
        run_concurrently(cluster.add_worker, cluster.add_worker)
        with epoch_log.block_epochs():
            last_job = submit_job(cluster, "last")
            epoch_log.wait_for_epochs(last_job, 2)  # One cohort on each node.
            services.mlflow.stop()
        epoch_log.wait_for_epochs(last_job, 3)
        with epoch_log.block_epochs():
            last_job.wait_until(lambda: "The sweep continues" in last_job.output)
            services.mlflow.start()
        assert "Job 'last' succeeded" in last_job.wait_for_exit().output

    results = SweepResults(
        OUTPUT_URI,
        database_url=get_sqlalchemy_url(services),
        tracking_uri=services.environment["MLFLOW_TRACKING_URI"],
    )
    results.assert_trial_count(TRIAL_COUNT)
    assert get_status()["trials"]["complete"] == TRIAL_COUNT
    assert epoch_log.count_distinct_values("raylet") == 3
    assert len(results.mlflow.search_model_versions()) == 1
    input_path = tmp_path / "input.txt"
    input_path.write_text("play jazz\n")
    prediction = run_client_command(
        "predict", f"{OUTPUT_URI}/tiny/model", input_path, "--method", METHOD_IMPORT_PATH
    )
    assert json.loads(prediction)["text"] == "play jazz"

    object_names = [
        entry.path.removeprefix(f"{output_directory.path}/")
        for entry in output_directory.list_entries(recursive=True)
        if entry.is_file
    ]
    assert "tiny/report.html" in object_names
    contents = [*map(output_directory.read_file, object_names), *ray_logs]
    mlflow_paths = services.mlflow.directory.rglob("*")
    contents += [path.read_bytes() for path in mlflow_paths if path.is_file()]
    contents += [output.encode() for output in [*client_outputs, *(job.output for job in jobs)]]
    assert not any(SECRET_PREFIX.encode() in content for content in contents)


def test_a_verdict_stores_a_second_study_in_postgresql(services, create_harness):
    harness = create_harness("search={trials: 2, verdict: {top: 1, rates: 1, seeds: 1}}")
    harness.run_sweep()
    sweep_id = json.loads((harness.path / "sweep.json").read_text())["id"]
    study_names = optuna.get_all_study_names(get_sqlalchemy_url(services))
    assert sum(sweep_id in name for name in study_names) == 2


def test_concurrent_sweeps_can_initialize_an_empty_database(tmp_path, monkeypatch):
    def add_first_trial():
        directory = SweepDirectory(StoragePath.from_path(tmp_path), "same name")
        study = StudyStore(directory, SEARCH_STUDY, Objective("accuracy"))
        return study.add_trial(0, 0, {}, {}).number

    with run_postgres(tmp_path) as database_url:
        monkeypatch.setenv(DATABASE_URL_VARIABLE, database_url)
        assert run_concurrently(*[add_first_trial] * 4) == [0] * 4
