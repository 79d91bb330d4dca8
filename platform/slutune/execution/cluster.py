"""Connects the driver to the cluster at `RAY_ADDRESS`, or starts a private one on loopback.

Ray reads its environment variables at import, so `connect_cluster` sets them and then imports it.
Only the driver process may call it.
"""

import gc
import json
import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slutune.core.errors import SweepError, UserError
from slutune.storage.paths import StoragePath
from slutune.storage.uris import redact_credentials

_JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
_CONNECT_TIMEOUT_SECONDS = 10

_EMBEDDED_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Binds every listener to loopback, on Linux too.
    "RAY_AUTH_MODE": "token",
    "RAY_enable_metrics_collection": "0",  # Without a dashboard, nothing reads the metrics.
    # With few cores, Ray would otherwise kill the idle worker that has already imported torch.
    "RAY_num_workers_soft_limit": "8",
    "GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
}
_DRIVER_ENVIRONMENT = {
    "RAY_AIR_NEW_OUTPUT": "0",  # The new output prints a banner even with verbose=0.
    "RAY_SCHEDULER_EVENTS": "0",  # slutune reports resource shortages itself.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",  # Tune's experiment state is never restored.
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "86400",
}
_WORKER_ENVIRONMENT = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    # By default, glibc unmaps each large tensor when it is freed, and the next step page-faults it
    # in again. These two settings keep the memory in the process.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**34),
    # oneDNN and torch's wrapper each cache kernels for 1,024 shapes. Batches rarely repeat a
    # shape, and the cached kernels fragment the heap.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
    "LRU_CACHE_CAPACITY": "64",
    # OpenMP threads spin for milliseconds at each barrier. With another busy process on the
    # machine, that made small steps ten times slower.
    "GOMP_SPINCOUNT": "500",
}


@dataclass(frozen=True)
class Cluster:
    is_embedded: bool
    session_directory: Path

    def create_scratch_directory(self) -> Path:
        """Return a new directory for the files of Tune and Train, which slutune never reads."""
        return Path(tempfile.mkdtemp(prefix="slutune-", dir=self.session_directory))


def get_cluster_address() -> str | None:
    return os.environ.get("RAY_ADDRESS") or None


def validate_persistent_paths(output_directory: StoragePath, encoder_names: Iterable[str]) -> None:
    """Refuse paths in a submitted job's working directory, which Ray deletes after the job."""
    job_config = json.loads(os.environ.get(_JOB_CONFIG_VARIABLE, "{}"))
    if not job_config.get("runtime_env", {}).get("working_dir"):
        return
    working_directory = Path.cwd().resolve()
    if Path(output_directory.path).is_relative_to(working_directory):
        raise UserError(
            "The results would be deleted with this job's working directory. "
            "Set --out to an absolute path that every node can reach, or to an s3:// URI."
        )
    for path in map(Path, encoder_names):
        if path.is_relative_to(working_directory):
            raise UserError(
                f"The encoder {path.relative_to(working_directory)} would be deleted with this "
                "job's working directory, and the sweep could not resume. "
                "Move it to a path that every node can reach."
            )


@contextmanager
def connect_cluster() -> Iterator[Cluster]:
    os.environ.update(_DRIVER_ENVIRONMENT)
    with ExitStack() as stack:
        head, runtime_env = None, None
        if address := get_cluster_address():
            _validate_address(address)
            runtime_env = {"env_vars": _WORKER_ENVIRONMENT}
        else:
            os.environ.update(_EMBEDDED_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
            head = stack.enter_context(_start_embedded_head())

        import ray  # The import overlaps with the head's start-up.

        address = _read_head_address(head) if head else address
        sigterm_handler = signal.getsignal(signal.SIGTERM)  # ray.init replaces it.
        try:
            context: Any = ray.init(
                address=address,
                log_to_driver=False,
                logging_level=logging.CRITICAL,
                runtime_env=runtime_env,
            )
        except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            raise SweepError(f"Cannot connect to the Ray cluster at {address}: {error}") from error
        signal.signal(signal.SIGTERM, sigterm_handler)
        try:
            yield Cluster(head is not None, Path(context.address_info["session_dir"]))
        finally:
            # Tune leaves actor handles in reference cycles. If another thread frees one during the
            # shutdown, Ray terminates the process.
            gc.collect()
            ray.shutdown()


def _start_embedded_head() -> subprocess.Popen[str]:
    # TMPDIR can be too long a prefix for the paths of Ray's sockets.
    directory = tempfile.mkdtemp(prefix="slutune-", dir=os.environ.get("RAY_TMPDIR", "/tmp"))
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "slutune.execution.embedded_head", directory],
        # With a runtime environment instead, Ray could not use the workers that it prestarts.
        env=os.environ | _WORKER_ENVIRONMENT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,  # The head kills its own process group when it exits.
    )


def _read_head_address(head: subprocess.Popen[str]) -> str:
    assert head.stdout
    output = ""
    for line in head.stdout:
        if line.startswith("127.0.0.1:"):
            return line.strip()
        output += line
    raise SweepError(f"The embedded Ray cluster did not start:\n{output}")


def _validate_address(address: str) -> None:
    if "://" in address:
        raise UserError(
            f"RAY_ADDRESS is {redact_credentials(address)}, but a sweep must run on a node of its "
            "cluster. Submit it with `ray job submit`, or unset RAY_ADDRESS to run it locally."
        )
    host, _, port = address.rpartition(":")
    try:
        if host:  # Ray would retry an unreachable address for 15 minutes.
            endpoint = host.strip("[]"), int(port)
            socket.create_connection(endpoint, timeout=_CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise SweepError(f"No Ray cluster responds at {address}: {error}.") from error
