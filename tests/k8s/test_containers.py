"""The containers' commands, files and environment variables, run as local processes.

Only addresses and paths are changed: services listen on loopback, and volumes are temporary
directories.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import urllib.request
from collections import defaultdict
from pathlib import Path
from urllib.parse import urlsplit

import optuna
import psutil
import psycopg
import pytest
import requests
from mlflow import MlflowClient

from cli_runner import TESTS_DIRECTORY, Command, SweepResults, find_free_port
from k8s.dockerfile import REPOSITORY_ROOT, get_image_environment
from k8s.manifests import (
    expand_variables,
    get_cluster_spec,
    get_container,
    load_resources,
    render_rayjob,
    resolve_environment,
)
from services import (
    generate_secret,
    is_successful,
    require_program,
    run_postgres,
    run_ray_cluster,
    run_server,
)

pytestmark = pytest.mark.cluster

OBJECT_STORE_MEMORY_FRACTION = 0.3
MOUNT_PATHS = ("/shared", "/etc/mlflow", "/var/lib/mlflow")


class LocalNamespace:
    """A local substitute for the namespace's Secret, service addresses and volumes."""

    def __init__(self, directory, database_url):
        mlflow_port = find_free_port()
        self.directory, self.secret = directory, defaultdict(generate_secret)
        self.database_address = urlsplit(database_url).netloc.split("@")[1]
        self.mlflow_address = f"127.0.0.1:{mlflow_port}"
        self._replacements = {
            "@postgres:5432": f"@{self.database_address}",
            "//mlflow:5000": f"//{self.mlflow_address}",
            "--port=5000": f"--port={mlflow_port}",
            "--host=0.0.0.0": "--host=127.0.0.1",
            **{path: f"{directory}{path}" for path in MOUNT_PATHS},
        }

    def to_local(self, text):
        """Replace the in-cluster addresses and mount paths in `text` with local ones."""
        for cluster_value, local_value in self._replacements.items():
            text = text.replace(cluster_value, local_value)
        return text

    def build_environment(self, container):
        environment = get_image_environment() | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}",
            "PYTHONPATH": f"{TESTS_DIRECTORY / 'guard'}{os.pathsep}{REPOSITORY_ROOT / 'platform'}",
        }
        del environment["HOME"]  # Command sets HOME to a temporary directory.
        variables = resolve_environment(container, self.secret)
        return environment | {name: self.to_local(value) for name, value in variables.items()}


def get_config_map_data(name):
    """Return the data of the ConfigMap `name`, to which Kustomize has appended a hash."""
    config_maps = load_resources("services", "ConfigMap")
    return next(
        item["data"] for item in config_maps if item["metadata"]["name"].startswith(f"{name}-")
    )


def measure_resident_bytes(process):
    """Return the resident memory of `process` and its descendants.

    Shared pages are counted once, because they mostly belong to the same libraries.
    """
    usages = []
    for tree_process in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            usages.append(tree_process.memory_info())
    return sum(usage.rss - usage.shared for usage in usages) + max(usage.shared for usage in usages)


def get_memory_limit_bytes(container):
    return int(container["resources"]["limits"]["memory"].removesuffix("Gi")) * 2**30


@pytest.fixture(scope="module")
def namespace(tmp_path_factory):
    directory = tmp_path_factory.mktemp("namespace")
    [stateful_set] = load_resources("services", "StatefulSet")
    [deployment] = load_resources("services", "Deployment")
    with run_postgres(directory) as database_url:
        namespace = LocalNamespace(directory, database_url)
        subprocess.run(
            [require_program("psql"), "--no-psqlrc", "--set=ON_ERROR_STOP=1", database_url],
            input=get_config_map_data("postgres")["databases.sql"].encode(),
            env=resolve_environment(get_container(stateful_set, "postgres"), namespace.secret),
            check=True,
        )
        (config_directory := Path(namespace.to_local("/etc/mlflow"))).mkdir(parents=True)
        auth_config = namespace.to_local(get_config_map_data("mlflow")["auth.ini"])
        (config_directory / "auth.ini").write_text(auth_config)
        container = get_container(deployment, "mlflow")
        environment = namespace.build_environment(container)
        arguments = [
            namespace.to_local(expand_variables(argument, environment))
            for argument in container["args"]
        ]
        probe_path = container["readinessProbe"]["httpGet"]["path"]
        probe_url = f"http://{namespace.mlflow_address}{probe_path}"
        with run_server(
            Command(directory, *arguments, program=container["command"], **environment),
            lambda: is_successful(lambda: urllib.request.urlopen(probe_url).close()),
        ) as namespace.mlflow_server:
            yield namespace


def test_mlflow_requires_an_allowed_host_and_the_password(namespace):
    def get_status(host, password=namespace.secret["mlflow-password"]):
        url = f"http://{namespace.mlflow_address}/api/2.0/mlflow/experiments/get?experiment_id=0"
        auth = password and ("admin", password)
        return requests.get(url, headers={"Host": host}, auth=auth, timeout=30).status_code

    for domain in ("", ".slutune", ".slutune.svc", ".slutune.svc.cluster.local"):
        assert get_status(f"mlflow{domain}:5000") == 200
    assert get_status("localhost:8080") == 200
    assert get_status("mlflow.example.com:5000") == 403
    assert get_status("mlflow:5000", password=None) == 401
    assert get_status("mlflow:5000", password="incorrect") == 401


def test_optuna_role_cannot_connect_to_the_mlflow_users_database(namespace):
    url = f"postgresql://optuna@{namespace.database_address}/mlflow_users"
    with pytest.raises(psycopg.OperationalError, match="permission denied"):
        psycopg.connect(url, password=namespace.secret["optuna-database-password"])


def test_rayjob_completes_a_sweep(
    namespace, tmp_path, tiny_spec, tiny_data, tiny_models, monkeypatch
):
    shared_directory = Path(namespace.to_local("/shared"))
    data_file_name = "Anrufe für $(HOME) $$.jsonl"
    shutil.copytree(tiny_models["bert"], shared_directory / "bert")
    shutil.copy(tiny_data, shared_directory / data_file_name)
    job = render_rayjob(
        tiny_spec,
        "--max-workers=2",
        f"--set=data.path=/shared/{data_file_name}",
        "--set=encoders=[{model: /shared/bert, layers: 2}]",
        "--set=search={trials: 4, cohort: 2, verdict: off}",
        "--set=resources={workers: 2, cpus: 1, gpus: 0}",
    )
    head, worker = get_container(job, "ray-head"), get_container(job, "ray-worker")
    start_params = get_cluster_spec(job)["headGroupSpec"]["rayStartParams"]
    peak_head_bytes = 0

    def poll_submitter():
        nonlocal peak_head_bytes
        peak_head_bytes = max(peak_head_bytes, measure_resident_bytes(cluster.head.process))
        return submitter.process.poll() is not None

    with run_ray_cluster(tmp_path) as cluster:
        node_environment = cluster.environment
        cluster.environment = node_environment | namespace.build_environment(head)
        cluster.start_head(*(f"--{name}={value}" for name, value in start_params.items()))
        cluster.environment = node_environment | namespace.build_environment(worker)
        for _ in range(get_cluster_spec(job)["workerGroupSpecs"][0]["maxReplicas"]):
            cluster.add_worker(cpus=worker["resources"]["limits"]["cpu"])
        script = f"ray job submit --address {cluster.url} -- {job['spec']['entrypoint']} ;"
        environment = cluster.base_environment | namespace.build_environment(
            get_container(job, "ray-submitter")
        )
        submitter = Command(
            tmp_path, namespace.to_local(script), program=["bash", "-c"], **environment
        )
        submitter.wait_until(poll_submitter)
        output = submitter.wait_for_exit().output

    assert "under Ray Train" in output
    logs = output + namespace.mlflow_server.output
    assert not [value for value in namespace.secret.values() if value in logs]
    assert not (namespace.directory / "outbound.log").exists()
    results = SweepResults(shared_directory / "results", "tiny")
    assert sum(results.summary["trials"].values()) == 4
    assert not list(results.output_directory.glob("**/*.db"))

    for name, value in namespace.build_environment(head).items():
        if name.startswith(("MLFLOW_", "PG")):
            monkeypatch.setenv(name, value)
    database_url = f"postgresql+psycopg://optuna@{namespace.database_address}/optuna"
    assert max(study.n_trials for study in optuna.get_all_study_summaries(database_url)) == 4
    mlflow_url = f"http://{namespace.mlflow_address}"
    client = MlflowClient(mlflow_url, mlflow_url)
    experiment_id = client.get_experiment_by_name("tiny").experiment_id
    assert len(client.search_runs([experiment_id], "tags.`slutune.role` = 'trial'")) == 4
    assert list(Path(namespace.to_local("/var/lib/mlflow")).glob("**/report.html"))

    [deployment] = load_resources("services", "Deployment")
    mlflow_bytes = measure_resident_bytes(namespace.mlflow_server.process)
    print(f"head: {peak_head_bytes / 2**30:.1f} GiB; MLflow: {mlflow_bytes / 2**30:.1f} GiB")
    assert peak_head_bytes < get_memory_limit_bytes(head) * (1 - OBJECT_STORE_MEMORY_FRACTION)
    assert mlflow_bytes < get_memory_limit_bytes(get_container(deployment, "mlflow"))


@pytest.mark.parametrize("component", ["ray-head", "ray-worker"])
def test_download_caches_are_on_the_shared_volume(component):
    [job] = load_resources("job")
    script = (
        "from huggingface_hub.constants import HF_HUB_CACHE\n"
        "from slutune.data.datasets import get_dataset_directory\n"
        "print(HF_HUB_CACHE, get_dataset_directory('trec6'))"
    )
    variables = resolve_environment(get_container(job, component), defaultdict(str))
    environment = get_image_environment() | variables
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert [Path(directory).parts[1] for directory in output.split()] == ["shared", "shared"]
