"""Replacements for the Hugging Face Hub: one that serves directories, and one that is silent."""

import hashlib
import shutil
import socket
import time
from pathlib import Path

import httpx2
import pytest
import safetensors.torch
import torch
from huggingface_hub import constants, set_client_factory
from huggingface_hub.utils._http import default_client_factory

COMMIT = "a" * 40
TIMEOUT_SECONDS = 0.2


class MockHub:
    """Serves each directory of `models` as the repository `test/NAME`."""

    def __init__(self, models):
        self.models, self.requests, self.weights_delay_seconds = dict(models), [], 0

    def handle_request(self, request):
        self.requests.append(request)
        _, name, *route = request.url.path.removeprefix("/api/models").strip("/").split("/")
        if name not in self.models:
            return httpx2.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        files = {path.name: path.read_bytes() for path in Path(self.models[name]).iterdir()}
        hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        match route:
            case ["resolve", _, file_name]:
                if request.method == "GET" and file_name.endswith(".safetensors"):
                    time.sleep(self.weights_delay_seconds)
                headers = {"X-Repo-Commit": COMMIT, "ETag": hashes[file_name]}
                return httpx2.Response(200, headers=headers, content=files[file_name])
            case ["tree", _]:
                entries = [
                    {"type": "file", "path": name, "size": len(content), "oid": hashes[name]}
                    for name, content in files.items()
                ]
                return httpx2.Response(200, json=entries)
        siblings = [{"rfilename": name} for name in files]
        return httpx2.Response(200, json={"id": name, "sha": COMMIT, "siblings": siblings})

    def get_requested_suffixes(self):
        return {Path(request.url.path).suffix for request in self.requests}


@pytest.fixture
def silent_hub(tmp_path, monkeypatch):
    """An empty cache, and an endpoint that accepts connections and never responds."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        endpoint = f"http://127.0.0.1:{server.getsockname()[1]}"
        url_template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("slutune.hub.request.TIMEOUT_SECONDS", TIMEOUT_SECONDS)
        monkeypatch.setattr("slutune.orchestration.preflight.HUB_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
        yield


@pytest.fixture
def mock_hub(silent_hub, tiny_models, monkeypatch):
    hub = MockHub(tiny_models)
    monkeypatch.setattr("slutune.hub.request.TIMEOUT_SECONDS", 20)
    monkeypatch.setattr("slutune.orchestration.preflight.HUB_TIMEOUT_SECONDS", 20)
    set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(hub.handle_request)))
    yield hub
    set_client_factory(default_client_factory)


def copy_with_pickled_weights(source, directory, extra_entries=(), **save_options):
    shutil.copytree(source, directory)
    weights = safetensors.torch.load_file(directory / "model.safetensors") | dict(extra_entries)
    torch.save(weights, directory / "pytorch_model.bin", **save_options)
    (directory / "model.safetensors").unlink()
    return directory
