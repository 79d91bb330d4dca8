"""Single-utterance clients for the Python API, the command line and MLflow's server."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from slutune.model import Model

type PredictionClient = Callable[[str], object]

_TIMEOUT_SECONDS = 60


@contextmanager
def open_python_client(model_directory: Path) -> Iterator[PredictionClient]:
    model = Model.load(model_directory)
    yield lambda text: model.predict([text])


@contextmanager
def open_cli_client(model_directory: Path) -> Iterator[PredictionClient]:
    """Start one `slutune predict` process. Each request writes a line and reads the response."""
    with subprocess.Popen(
        [sys.executable, "-m", "slutune", "predict", str(model_directory)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def send_request(text: str) -> object:
            assert process.stdin and process.stdout
            print(text, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield send_request


def save_mlflow_model(model_directory: Path) -> None:
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
    import mlflow
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, Schema

    mlflow.pyfunc.save_model(
        str(model_directory.with_suffix(".mlflow")),
        loader_module="slutune.tracking.serving",
        data_path=str(model_directory),
        signature=ModelSignature(Schema([ColSpec("string")])),
        input_example=["wake me at six"],
        pip_requirements=["mlflow"],
    )


@contextmanager
def open_mlflow_client(model_directory: Path) -> Iterator[PredictionClient]:
    """Serve the result of `save_mlflow_model` on a free loopback port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # Disables proxies.

    def send_request(text: str) -> object:
        body, headers = (
            json.dumps({"inputs": [text]}).encode(),
            {"Content-Type": "application/json"},
        )
        request = urllib.request.Request(f"http://127.0.0.1:{port}/invocations", body, headers)
        with opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
            return json.load(response)

    mlflow_model_path = model_directory.with_suffix(".mlflow")
    options = ["-m", str(mlflow_model_path), "--env-manager=local", f"--port={port}"]
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with subprocess.Popen(
        [sys.executable, "-m", "mlflow", "models", "serve", "--host=127.0.0.1", *options],
        cwd=model_directory.parent,
        env={**os.environ, "PATH": search_path},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as server:
        try:
            _wait_for_port(port, server)
            yield send_request
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def _wait_for_port(port: int, server: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.05)
    raise OSError(f"MLflow's server exited, or did not open port {port} in {_TIMEOUT_SECONDS} s.")
