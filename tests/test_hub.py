"""Resolving, downloading and configuring Hugging Face models."""

import json
import logging
import os
import shutil
import time
from fractions import Fraction
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import constants

import hub_fixtures
from cli_runner import invoke_cli
from hub_fixtures import COMMIT, copy_with_pickled_weights
from slutune.core.errors import UserError
from slutune.core.hashing import hash_file, hash_json
from slutune.hub import (
    download_model,
    get_cached_revision,
    load_pretrained,
    load_safe_config,
    resolve_revision,
)

mock_hub, silent_hub = hub_fixtures.mock_hub, hub_fixtures.silent_hub


@pytest.fixture
def model_directory(tiny_models, tmp_path):
    return Path(shutil.copytree(tiny_models["bert"], tmp_path / "bert"))


def load_model(model, **options):
    return load_pretrained(str(model), None, transformers.AutoModel, torch.float32, **options)[1]


@pytest.mark.skipif("HF_HUB_OFFLINE" in os.environ, reason="the test downloads a model")
def test_fetch_populates_an_empty_cache_for_offline_use(tmp_path, monkeypatch):
    # huggingface_hub copies its environment variables to these constants at import time.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for is_offline in (False, True):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", is_offline)
        invoke_cli("fetch", "quickstart")
    suffixes = {file.suffix for file in tmp_path.glob("*/snapshots/*/*")}
    assert suffixes == {".json", ".txt", ".safetensors"}


def test_revision_of_a_directory_depends_only_on_its_contents(tiny_models, tmp_path):
    revision = resolve_revision(tiny_models["bert"])
    copied_directory = shutil.copytree(tiny_models["bert"], str(tmp_path / "copy"))
    assert resolve_revision(copied_directory, revision) == revision
    with pytest.raises(UserError, match="have changed"):
        resolve_revision(tiny_models["roberta"], revision)


def test_load_safe_config_drops_keys_that_select_code_or_weights():
    values = {"model_type": "bert", "attn_implementation": "a/b", "transformers_weights": "c.bin"}
    config = load_safe_config(json.dumps(values).encode())
    assert config._attn_implementation is None
    assert not hasattr(config, "transformers_weights")


def test_get_cached_revision_rejects_an_invalid_model_name():
    with pytest.raises(UserError, match="it is not a directory"):
        get_cached_revision("models/bert/small")


def test_revision_of_a_directory_ignores_files_that_loading_does_not_read(model_directory):
    revision = resolve_revision(str(model_directory))
    for name in ("NOTES.txt", "scores.json", "optimizer.safetensors", "pytorch_model.bin"):
        (model_directory / name).write_text("{}")
    assert resolve_revision(str(model_directory)) == revision
    (model_directory / "tokenizer_config.json").write_text("{}")
    assert resolve_revision(str(model_directory)) != revision


def test_format_1_revision_of_a_directory_is_accepted(model_directory):
    (model_directory / "scores.json").write_text("{}")
    revision = hash_json({path.name: hash_file(path) for path in model_directory.iterdir()})
    assert resolve_revision(str(model_directory), revision) == revision
    (model_directory / "NOTES.txt").write_text("added later")
    assert resolve_revision(str(model_directory), revision) == revision
    (model_directory / "model.safetensors").write_text("other weights")
    with pytest.raises(UserError, match="have changed"):
        resolve_revision(str(model_directory), revision)


@pytest.mark.parametrize("function", [resolve_revision, download_model])
def test_silent_hub_fails_within_the_timeout_and_names_the_model(silent_hub, function):
    start_time = time.monotonic()
    with pytest.raises(UserError, match=r"'test/bert'.*no response in 0\.2 s"):
        function("test/bert")
    assert time.monotonic() - start_time < 5


def test_download_may_take_longer_than_the_timeout(mock_hub, monkeypatch):
    resolve_revision("test/bert")
    monkeypatch.setattr("slutune.hub.request.TIMEOUT_SECONDS", 0.5)
    mock_hub.weights_delay_seconds = 0.6
    assert (download_model("test/bert") / "model.safetensors").exists()


def test_model_cached_by_transformers_needs_no_request(mock_hub, tiny_models):
    repository = Path(constants.HF_HUB_CACHE) / "models--test--bert"
    shutil.copytree(tiny_models["bert"], repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    load_model("test/bert")
    assert mock_hub.requests == []


def test_interrupted_download_of_shards_is_completed(mock_hub, model_directory):
    model = load_model(model_directory)
    model.save_pretrained(model_directory, max_shard_size="20KB")
    (model_directory / "model.safetensors").unlink()
    mock_hub.models["bert"] = model_directory
    shard = max(download_model("test/bert").glob("*.safetensors"))
    shard.unlink()
    torch.testing.assert_close(load_model("test/bert").state_dict(), model.state_dict())


def test_loading_prints_nothing_and_sends_no_telemetry(mock_hub, monkeypatch, capfd, caplog):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr("transformers.utils.logging._tqdm_active", True)
    logger = transformers.logging.get_logger()
    monkeypatch.setattr(logger, "propagate", True)
    with caplog.at_level(logging.WARNING, logger.name):
        load_model("test/data2vec-text")  # Its MLM head is unused, which transformers reports.
        assert logger.level == logging.WARNING
    assert (capfd.readouterr().err, caplog.text) == ("", "")
    assert not any("torch" in request.headers["user-agent"] for request in mock_hub.requests)
    assert not constants.HF_HUB_DISABLE_TELEMETRY


def test_pickled_weights_are_downloaded_and_loaded_only_if_allowed(mock_hub, tiny_models, tmp_path):
    mock_hub.models["pickled"] = copy_with_pickled_weights(tiny_models["bert"], tmp_path / "copy")
    with pytest.raises(UserError, match=r"encoders\.allow_pickle"):
        load_model("test/pickled")
    assert ".bin" not in mock_hub.get_requested_suffixes()
    weights = load_model("test/pickled", allow_pickle=True).state_dict()
    torch.testing.assert_close(weights, load_model(tiny_models["bert"]).state_dict())
    with pytest.raises(UserError, match=r"encoders\.allow_pickle"):
        load_model("test/pickled")


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"_use_new_zipfile_serialization": False}, r"format from before version 1\.6"),
        ({"extra_entries": {"ratio": Fraction(1, 2)}}, "objects other than tensors"),
    ],
)
def test_pickle_that_weights_only_refuses_is_a_user_error(
    tiny_models, tmp_path, options, expected_message
):
    directory = copy_with_pickled_weights(tiny_models["bert"], tmp_path / "copy", **options)
    with pytest.raises(UserError, match=expected_message):
        load_model(directory, allow_pickle=True)


def test_safetensors_index_cannot_select_a_pickle(tiny_models, tmp_path):
    directory = copy_with_pickled_weights(tiny_models["bert"], tmp_path / "copy")
    index = {"metadata": {}, "weight_map": {"pooler.dense.bias": "pytorch_model.bin"}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match="no usable weights"):
        load_model(directory)


def test_weights_that_do_not_match_the_config_are_rejected(model_directory):
    config = json.loads((model_directory / "config.json").read_text())
    (model_directory / "config.json").write_text(json.dumps(config | {"intermediate_size": 8}))
    with pytest.raises(UserError, match=r"has shape \[32\], but \[8\] is expected"):
        load_model(model_directory)
