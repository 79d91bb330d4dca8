"""`--dry-run` checks that the encoders can load, without their weights."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

import hub_fixtures
from cli_runner import invoke_cli
from hub_fixtures import copy_with_pickled_weights
from slutune.core.errors import UserError
from slutune.orchestration.preflight import validate_encoders
from slutune.spec.resolved import load_spec
from tiny import CAUSAL, CONFIGS, ENCODERS

mock_hub, silent_hub = hub_fixtures.mock_hub, hub_fixtures.silent_hub


def run_dry_run(spec_path, encoder, tmp_path, expected_status=0):
    arguments = [spec_path, "--dry-run", "--out", tmp_path, f"--set=encoders=[{encoder}]"]
    return invoke_cli(
        "sweep", *arguments, "--set=params.tau=0.5", expected_status=expected_status
    ).output


def validate_encoder(spec_path, encoder):
    return validate_encoders(
        load_spec(spec_path, {"encoders": [encoder], "params.tau": 0.5}), [None]
    )


def test_dry_run_downloads_no_weights_and_caches_nothing(mock_hub, tiny_spec, tmp_path):
    assert "Unchecked" not in run_dry_run(tiny_spec, "test/bert", tmp_path)
    assert mock_hub.get_requested_suffixes() == {"", ".json"}
    assert not Path(constants.HF_HUB_CACHE).exists()


def test_dry_run_rejects_an_unknown_model(mock_hub, tiny_spec, tmp_path):
    output = run_dry_run(tiny_spec, "test/absent", tmp_path, expected_status=2)
    assert "'test/absent': it is not a directory, and Hugging Face rejects it" in output


def test_dry_run_reports_an_encoder_that_it_cannot_check(silent_hub, tiny_spec, tmp_path):
    output = run_dry_run(tiny_spec, "test/bert", tmp_path)
    assert "test/bert is not cached, and Hugging Face is unavailable" in output


@pytest.mark.parametrize(
    ("family", "options", "expected_message"),
    [
        ("bert", {"layers": 4}, "layers is 4, but test/bert has 3"),
        ("llama", {"pooling": "first"}, "is causal"),
        ("llama", {"pooling": "pooler"}, "no trained pooler"),
    ],
)
def test_unsupported_options_are_rejected(mock_hub, tiny_spec, family, options, expected_message):
    with pytest.raises(UserError, match=expected_message):
        validate_encoder(tiny_spec, {"model": f"test/{family}", **options})


@pytest.mark.parametrize("family", CONFIGS | ENCODERS)
def test_only_moe_slu_requires_a_bidirectional_encoder(tiny_specs, tiny_models, family):
    assert validate_encoder(tiny_specs["dri-gan"], tiny_models[family]) == []
    if family in (*CAUSAL, "t5"):
        with pytest.raises(UserError, match="not a bidirectional text encoder"):
            validate_encoder(tiny_specs["moe-slu"], tiny_models[family])
    else:
        assert validate_encoder(tiny_specs["moe-slu"], tiny_models[family]) == []


@pytest.mark.parametrize(
    ("replaced_files", "expected_message"),
    [
        ({"model.safetensors": None}, "no usable weights"),
        ({"model.safetensors": "version https://git-lfs"}, "is not a safetensors file"),
        ({"config.json": json.dumps({"model_type": "custom"})}, "can't load .* custom"),
        ({"config.json": None}, r"can't load .*config\.json"),
        ({"tokenizer.json": None}, "can't load"),
        ({"tokenizer.json": None, "tokenizer_config.json": None}, "no tokenizer vocabulary"),
    ],
)
def test_broken_directory_is_rejected(
    tiny_spec, tiny_models, tmp_path, replaced_files, expected_message
):
    directory = shutil.copytree(tiny_models["bert"], tmp_path / "bert")
    for name, content in replaced_files.items():
        (directory / name).unlink()
        if content:
            (directory / name).write_text(content)
    with pytest.raises(UserError, match=expected_message):
        validate_encoder(tiny_spec, str(directory))


@pytest.mark.parametrize("dataset", ["atis", "slurp", "trec6"])
def test_data2vec_specs_accept_pickled_weights(mock_hub, tiny_models, tiny_data, tmp_path, dataset):
    directory = copy_with_pickled_weights(tiny_models["data2vec-text"], tmp_path / "copy")
    mock_hub.models["data2vec-text-base"] = directory
    resolved_spec = load_spec(f"moe_slu_data2vec_{dataset}", {"data": {"path": tiny_data}})
    assert validate_encoders(resolved_spec, [None]) == []
    assert ".bin" not in mock_hub.get_requested_suffixes()


def test_learner_loads_pickled_weights_if_the_spec_allows_them(
    create_harness, tiny_specs, tiny_models, tmp_path, method_name
):
    directory = copy_with_pickled_weights(tiny_models["data2vec-text"], tmp_path / "copy")
    harness = create_harness(
        f"encoders=[{{model: {directory}, allow_pickle: true}}]",
        "params={width: 16, lambda: [0, 1]}" if method_name == "dri-gan" else "params.epochs=1",
        spec_path=tiny_specs[method_name],
        stage_directory=tmp_path / "stages",
    )
    assert harness.create_learner({}).export(0)
