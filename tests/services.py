"""Real PostgreSQL, S3, MLflow and Ray servers on loopback, each with generated credentials."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest
from pyarrow import fs

from cli_runner import Command, find_free_port

RAY_EXECUTABLE = str(Path(sys.executable).with_name("ray"))
SECRET_PREFIX = "confidential0"  # Lets a test search output for any generated password or token.
# `ray start` refuses to add a node to a loopback-only cluster. This disables only that check.
_JOIN_ON_LOOPBACK_SCRIPT = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda *_: "127.0.0.1"
main()
"""


def require_program(name):
    """Return the path of the executable `name`, or call `skip_unless_ci`."""
    if not (path := shutil.which(name)):
        skip_unless_ci(f"{name} is not on the PATH")
    return path


def skip_unless_ci(reason):
    """Skip the test for a missing prerequisite. In CI, fail it instead."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def generate_secret():
    return f"{SECRET_PREFIX}{secrets.token_hex(12)}"


def is_successful(action):
    """Return whether `action()` completes without an I/O or database connection error."""
    try:
        action()
    except OSError, psycopg.OperationalError:
        return False
    return True


def run_concurrently(*functions):
    """Call each function in a separate thread, and return their results in order."""
    with ThreadPoolExecutor(len(functions)) as pool:
        return list(pool.map(lambda function: function(), functions))


@contextlib.contextmanager
def run_server(command, is_ready):
    """Yield `command` once `is_ready()` is true, and kill its process tree on exit."""
    try:
        command.wait_until(lambda: command.process.poll() is not None or is_ready())
        assert command.process.poll() is None, command.output
        yield command
    finally:
        command.kill_process_tree()
        command.process.wait()


@contextlib.contextmanager
def run_postgres(directory):
    """Yield a database URL that includes the password."""
    password, port = generate_secret(), find_free_port()
    user_option = {"user": "nobody"} if os.geteuid() == 0 else {}  # It refuses to run as root.
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as working_directory,
        (directory / "postgres.log").open("w") as log,
    ):
        Path(working_directory, "password").write_text(password)
        if user_option:
            shutil.chown(working_directory, **user_option)
        options = {"cwd": working_directory, "stdout": log, "stderr": log, **user_option}
        initdb = [require_program("initdb"), "data", "--encoding=UTF8", "--no-locale", "--no-sync"]
        initdb += ["--username=slutune", "--pwfile=password", "--auth=scram-sha-256"]
        subprocess.run(initdb, check=True, **options)
        arguments = ["-D", "data", "-F", "-h", "127.0.0.1", "-p", str(port), "-k", ""]
        with subprocess.Popen([require_program("postgres"), *arguments], **options) as server:
            url = f"postgresql://slutune:{password}@127.0.0.1:{port}/postgres"
            try:
                while not is_successful(lambda: psycopg.connect(url).close()):
                    assert server.poll() is None, Path(log.name).read_text()
                    time.sleep(0.1)
                yield url
            finally:
                server.send_signal(signal.SIGQUIT)


@contextlib.contextmanager
def run_s3(directory):
    """Run SeaweedFS with the bucket `sweeps`, and yield a client's environment variables."""
    credentials, port = {"accessKey": "slutune", "secretKey": generate_secret()}, find_free_port()
    identity = {"name": "slutune", "credentials": [credentials], "actions": ["Admin"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {f"{component}.port": find_free_port() for component in ("master", "volume", "filer")}
    ports["s3.port"] = port
    ports |= {f"{name}.grpc": find_free_port() for name in ports} | {"s3.port.iceberg": 0}
    options = "server -s3 -s3.config=s3.json -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1"
    options += " -master.telemetry=false -master.electionTimeout=1s -master.volumeSizeLimitMB=64"
    options += " -volume.max=100 -volume.minFreeSpace=0 -filer.localSocket=f -s3.localSocket=s "
    options += " ".join(f"-{name}={number}" for name, number in ports.items())
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": credentials["accessKey"],
        "AWS_SECRET_ACCESS_KEY": credentials["secretKey"],
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    filesystem = fs.S3FileSystem(
        access_key=credentials["accessKey"],
        secret_key=credentials["secretKey"],
        region="us-east-1",
        endpoint_override=environment["AWS_ENDPOINT_URL"],
        allow_bucket_creation=True,
    )

    def write_probe_object():
        filesystem.create_dir("sweeps")
        with filesystem.open_output_stream("sweeps/.ready") as file:
            file.write(b"ready")

    server = Command(directory, *options.split(), program=[require_program("weed")])
    with run_server(server, lambda: is_successful(write_probe_object)):
        yield environment


class MlflowServer:
    """A tracking server with basic authentication. It can be stopped and restarted."""

    def __init__(self, directory):
        self.directory, self._port = directory, find_free_port()
        self._stack = contextlib.ExitStack()
        self.environment = {
            "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{self._port}",
            "MLFLOW_TRACKING_USERNAME": "admin",
            "MLFLOW_TRACKING_PASSWORD": generate_secret(),
        }
        (directory / "auth.ini").write_text(
            "[mlflow]\ndefault_permission = READ\ndatabase_uri = sqlite:///users.db\n"
            "admin_username = admin\nauth_cache_ttl_seconds = 600\n"
        )

    def start(self):
        server = Command(
            self.directory,
            *f"server --app-name=basic-auth --workers=1 --port={self._port}".split(),
            program=[sys.executable, "-m", "mlflow"],
            MLFLOW_AUTH_CONFIG_PATH="auth.ini",
            MLFLOW_AUTH_ADMIN_PASSWORD=self.environment["MLFLOW_TRACKING_PASSWORD"],
            MLFLOW_FLASK_SERVER_SECRET_KEY=generate_secret(),
            MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
            MLFLOW_DISABLE_TELEMETRY="true",
        )
        self._stack.enter_context(run_server(server, self._is_healthy))
        return self

    def stop(self):
        self._stack.close()

    def _is_healthy(self):
        health_url = f"http://127.0.0.1:{self._port}/health"
        return is_successful(lambda: urllib.request.urlopen(health_url).close())


class RayCluster:
    """A head node without CPUs and its worker nodes, with token authentication."""

    def __init__(self, directory, temporary_directory, environment):
        self.directory = directory
        self._port, self._dashboard_port = find_free_port(), find_free_port()
        self._stack = contextlib.ExitStack()
        self.address = f"127.0.0.1:{self._port}"
        self.url = f"http://127.0.0.1:{self._dashboard_port}"
        # With this file in its home directory, Ray does not query cloud metadata addresses.
        (directory / "home").mkdir(exist_ok=True)
        (directory / "home" / "ray_bootstrap_config.yaml").write_text("cluster_name: local\n")
        self.base_environment = {k: v for k, v in os.environ.items() if k.startswith("RAY_")} | {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": generate_secret(),
            "RAY_TMPDIR": temporary_directory,
            "GLOO_SOCKET_IFNAME": "lo",
        }
        """The variables of every node and client."""
        self.environment = self.base_environment | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "RAY_health_check_period_ms": "1000",  # Detects a dead node sooner.
            "RAY_health_check_initial_delay_ms": "1000",
            "RAY_enable_metrics_collection": "0",
            # A sweep's runtime environment cannot use prestarted workers.
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            # The default ports are fixed, and would conflict between concurrent clusters.
            "AUTOSCALER_METRIC_PORT": str(find_free_port()),
            "DASHBOARD_METRIC_PORT": str(find_free_port()),
            **environment,
        }
        """The variables of each node."""
        self.driver_environment = self.base_environment | {"RAY_ADDRESS": self.address}
        """The variables of a sweep that connects directly, without a job."""

    def start_head(self, *options, dashboard=True):
        ports = [f"--port={self._port}", f"--dashboard-port={self._dashboard_port}"]
        ports.append(f"--ray-client-server-port={find_free_port()}")
        head_options = ["--head", "--num-cpus=0", f"--include-dashboard={dashboard}", *ports]
        self.head = self._start_node([RAY_EXECUTABLE], *head_options, *options)
        return self

    def add_worker(self, *options, cpus=1, wrapper=()):
        """Start a worker node, and return its `Command`. `wrapper` prefixes its command line."""
        program = [*wrapper, sys.executable, "-c", _JOIN_ON_LOOPBACK_SCRIPT]
        worker_options = [f"--address={self.address}", f"--num-cpus={cpus}"]
        # With the head's directory, the node would replace a running job's working directory.
        temporary_directory = tempfile.mkdtemp(prefix="", dir=self.base_environment["RAY_TMPDIR"])
        worker_options.append(f"--temp-dir={temporary_directory}")
        return self._start_node(program, *worker_options, *options)

    def start_autoscaling(self, **worker_groups):
        """Start a head with Ray's autoscaler, whose nodes are local processes.

        Each worker group is a tuple `(resources, max_workers)`.
        """
        from ray.autoscaler._private.fake_multi_node import node_provider

        node_types = {node_provider.FAKE_HEAD_NODE_TYPE: ({"CPU": 0}, 0), **worker_groups}
        config = {
            "cluster_name": "test",
            "max_workers": 8,
            "cluster_synced_files": [],
            **{key: {} for key in ("auth", "file_mounts")},
            **{f"{prefix}setup_commands": [] for prefix in ("", "head_", "worker_")},
            "provider": {
                "type": "external",
                "module": f"{node_provider.__name__}.FakeMultiNodeProvider",
                "gcs_address": self.address,
                "launch_multiple": True,
                "disable_node_updaters": True,
                "use_node_id_as_ip": True,
            },
            "head_node_type": node_provider.FAKE_HEAD_NODE_TYPE,
            "available_node_types": {
                name: {"resources": resources, "max_workers": max_workers, "node_config": {}}
                for name, (resources, max_workers) in node_types.items()
            },
        }
        (self.directory / "autoscaling.json").write_text(json.dumps(config))
        self.environment |= {
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": node_provider.FAKE_HEAD_NODE_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": node_provider.FAKE_HEAD_NODE_ID,
        }
        return self.start_head("--autoscaling-config=autoscaling.json", dashboard=False)

    def run_job_command(self, *arguments, **options):
        """Start `ray job ARGUMENTS` with a client's environment, and return its `Command`."""
        environment = self.base_environment | {"RAY_API_SERVER_ADDRESS": self.url}
        return Command(
            self.directory, "job", *arguments, program=[RAY_EXECUTABLE], **options, **environment
        )

    def stop(self):
        self._stack.close()

    def _start_node(self, program, *options):
        arguments = ["start", "--block", "--object-store-memory=200000000"]
        arguments += ["--dashboard-agent-listen-port=0", "--include-log-monitor=false"]
        arguments += ["--min-worker-port=0", "--max-worker-port=0"]
        node = Command(self.directory, *arguments, *options, program=program, **self.environment)
        return self._stack.enter_context(run_server(node, lambda: "runtime started" in node.output))


@contextlib.contextmanager
def run_ray_cluster(directory, **environment):
    """Yield a `RayCluster` without nodes. Every node that it starts gets `environment`."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as temporary_directory:
        cluster = RayCluster(directory, temporary_directory, environment)
        try:
            yield cluster
        finally:
            cluster.stop()
