"""A sweep's published model, through the Python API, the command line and MLflow's server."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import packages_distributions
from pathlib import Path

import mlflow
import pytest

from cli_runner import Command, find_free_port, invoke_cli, start_sweep
from slutune.cli.lines import read_line_batches
from slutune.core.errors import UserError
from slutune.model import Model
from slutune.storage.paths import StoragePath
from slutune.storage.uris import build_sqlite_url
from slutune.training.serialization import serialize_model
from sweep_harness import SweepHarness

INPUT_TEXTS = [
    *("play jazz now", "Play JAZZ, now!", "", "   ", "wake me " * 100_000),
    *("मुझे सुबह जगा दो", "明日の天気", "rain\u2028today \x0b\x85", "null", "007", "<s> </s>"),
]

PREDICT_WITH_LOGGED_CODE_SCRIPT = """
import json, sys
sys.path.insert(0, "code")
import slutune.cli
slutune.cli.app(["predict", "data/model"], standalone_mode=False)
print(json.dumps([slutune.__file__, *sys.modules]))
"""


@pytest.fixture(params=["finished_sweep", "finished_moe_sweep"])
def method_results(request):
    """The results of a finished sweep of each built-in method."""
    _, results = request.getfixturevalue(request.param)
    return results


@pytest.fixture
def dri_gan_results(finished_sweep):
    _, results = finished_sweep
    return results


def request_predictions(port, body):
    """Return the predictions of the MLflow server on `port`, or None if the request fails."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/invocations",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    with suppress(urllib.error.URLError), opener.open(request) as response:
        return json.load(response)["predictions"]


def find_imported_distributions(code_directory, module_names):
    """Return the distributions that slutune's loaded modules import at module level, except cli."""
    module_paths = (code_directory / name.replace(".", "/") for name in module_names)
    source = "".join(
        file.read_text()
        for module_path in module_paths
        for file in (module_path.with_suffix(".py"), module_path / "__init__.py")
        if file.is_file() and "cli" not in module_path.parts[-2:]
    )
    imported_packages = set(re.findall(r"^(?:import|from) (\w+)", source, re.MULTILINE))
    distributions_by_package = packages_distributions()
    return {
        distributions_by_package[name][0].lower().replace("_", "-")
        for name in imported_packages & distributions_by_package.keys() & {*module_names}
    } - {"slutune"}


def test_evaluate_reproduces_the_test_scores_of_the_summary(method_results, tiny_data):
    summary = method_results.summary
    result = invoke_cli("evaluate", method_results.directory / "model", tiny_data, "--json")
    assert result.stderr == f"Scored {summary['data']['rows']['test']} test rows.\n"
    assert json.loads(result.stdout) == summary["test"]


def test_evaluate_reports_the_row_count_and_unseen_intents(dri_gan_results, tmp_path):
    data_path = tmp_path / "new.csv"
    data_path.write_text("text,intent\nwake me,alarm\npizza,food\nsoup,food\nhm,\n")
    result = invoke_cli("evaluate", dri_gan_results.directory / "model", data_path)
    assert result.stderr.splitlines()[0] == (
        "Scored 3 rows, since the data has no test split. "
        "The model lacks the intents of 2 rows (food), counted as wrong."
    )


def test_predict_returns_zero_confidence_and_no_slots_for_empty_text(method_results):
    model = Model.load(method_results.directory / "model")
    *empty_predictions, nonempty_prediction = model.predict(["", " ?! ", "play jazz"])
    for prediction in empty_predictions:
        assert (prediction["confidence"], prediction["slots"]) == (0, [])
    assert nonempty_prediction["confidence"] > 0


@pytest.mark.parametrize(
    ("method_name", "param_overrides"),
    # Without slots, MoE-SLU computes its last layer only at the first token.
    [("dri-gan", {}), ("moe-slu", {"slots": False}), ("moe-slu", {})],
)
def test_concurrent_predict_calls_match_sequential_calls(
    create_harness, tiny_specs, tmp_path, method_name, param_overrides
):
    harness = create_harness(spec_path=tiny_specs[method_name])
    learner = harness.create_learner(param_overrides)
    params = harness.resolved_spec.method.params(**harness.get_params(**param_overrides))
    files = serialize_model(harness.context, params, learner.export(0))
    StoragePath.from_path(tmp_path).commit_files({**learner.files, **files})
    batches = [["play jazz " * count, "rain"][: 1 + count % 2] for count in range(1, 9)] * 4
    model = Model.load(tmp_path)
    with ThreadPoolExecutor(8) as pool:  # These are the first calls, which would race to load.
        concurrent_predictions = list(pool.map(model.predict, batches))
    assert concurrent_predictions == list(map(model.predict, batches[:8])) * 4


@contextmanager
def serve_model(directory, output_directory, model_uri):
    """Run `mlflow models serve`, and yield its port once it responds."""
    port = find_free_port()
    server = Command(
        directory,
        *("models", "serve", "-m", model_uri, "--env-manager=local", "-p", port),
        program=[sys.executable, "-m", "mlflow"],
        MLFLOW_TRACKING_URI=build_sqlite_url(output_directory / "mlflow.db"),
        MLFLOW_DISABLE_TELEMETRY="true",
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    )
    try:
        server.wait_until(lambda: request_predictions(port, {"inputs": ["hi"]}), timeout_seconds=90)
        yield port
    finally:
        server.kill_process_tree()


def request_concurrently(port, texts):
    bodies = [{"inputs": [text]} for text in texts]
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(partial(request_predictions, port), bodies))


@pytest.mark.parametrize(
    "method_results",
    [pytest.param("finished_sweep", marks=pytest.mark.cluster), "finished_moe_sweep"],
    indirect=True,
)
def test_cli_mlflow_server_and_python_api_return_the_same_predictions(method_results, tmp_path):
    client, output_directory = method_results.mlflow, method_results.output_directory
    [version] = client.search_model_versions()
    assert client.get_registered_model("tiny").aliases == {}
    client.set_registered_model_alias("tiny", "champion", version.version)

    expected = Model.load(method_results.directory / "model").predict(INPUT_TEXTS)
    assert [prediction["text"] for prediction in expected] == INPUT_TEXTS
    assert expected[1]["confidence"] == expected[0]["confidence"]
    for prediction in expected:
        for slot in prediction["slots"]:
            assert slot["value"] == prediction["text"][slot["start"] : slot["end"]]
    for prediction in expected:
        prediction["confidence"] = pytest.approx(prediction["confidence"], abs=1e-5)

    input_path = tmp_path / "texts.txt"
    input_path.write_text("\n".join(INPUT_TEXTS) + "\n")
    model_uri = "models:/tiny@champion"
    with serve_model(tmp_path, output_directory, model_uri) as port:
        # A subprocess, so that `wait_for_exit` also asserts that it makes no outbound connection.
        command = Command(tmp_path, "predict", model_uri, input_path, "--out", output_directory)
        command.wait_for_exit()
        assert [json.loads(line) for line in command.output.splitlines()] == expected

        assert request_predictions(port, {"inputs": INPUT_TEXTS}) == expected
        assert request_concurrently(port, INPUT_TEXTS * 2) == [[item] for item in expected] * 2
        records = [{"text": text} for text in INPUT_TEXTS]
        assert request_predictions(port, {"dataframe_records": records}) == expected
        utterances = [{"text": "rain"}, {"hypotheses": [{"text": "play"}, "play jazz"]}]
        for key in ("inputs", "dataframe_records"):
            assert request_predictions(port, {key: utterances}) == [
                item | {"confidence": pytest.approx(item["confidence"], abs=1e-5)}
                for item in Model.load(method_results.directory / "model").predict(utterances)
            ]
        invalid_records = [{"id": "1", "query": "rain"}]
        assert request_predictions(port, {"dataframe_records": invalid_records}) is None


@pytest.mark.cluster
def test_mlflow_server_answers_concurrent_requests_for_moe_slu_without_slots(
    tiny_moe_spec, tmp_path
):
    """Only without slots does the encoder use hooks, to restrict its last layer."""
    overrides = ["params.slots=false", "search.trials=1", "search.verdict=off"]
    output_directory = tmp_path / "results"
    stage_directory = output_directory / "stages"
    SweepHarness.from_spec(tiny_moe_spec, overrides, stage_directory, output_directory).run_sweep()
    start_sweep(tmp_path, tiny_moe_spec, *overrides).wait_for_exit()  # Registers the model.
    texts = ["play jazz " * count for count in range(1, 9)]
    with serve_model(tmp_path, output_directory, "models:/tiny/1") as port:
        expected = [request_predictions(port, {"inputs": [text]}) for text in texts]
        assert all(expected)
        assert request_concurrently(port, texts * 25) == expected * 25


def test_logged_model_includes_its_code_and_predicts_without_ray_or_mlflow(method_results):
    [mlmodel_path] = method_results.output_directory.glob("mlflow.artifacts/**/MLmodel")
    artifact_directory = mlmodel_path.parent
    with subprocess.Popen(
        [sys.executable, "-Bc", PREDICT_WITH_LOGGED_CODE_SCRIPT],
        cwd=artifact_directory,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        for text in ("rain", "jazz"):  # each prediction must arrive before the next input line
            print(text, file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["text"] == text
        package_file, *module_names = json.loads(process.communicate()[0])
    assert Path(package_file).is_relative_to(artifact_directory / "code")
    assert not {"ray", "mlflow", "optuna"} & {*module_names}

    imported_distributions = find_imported_distributions(artifact_directory / "code", module_names)
    requirements = (artifact_directory / "requirements.txt").read_text().split()
    assert "torch" in imported_distributions
    assert imported_distributions <= {requirement.split("==")[0] for requirement in requirements}
    assert not any(requirement.startswith("slutune") for requirement in requirements)


def test_importing_the_model_module_does_not_import_torch():
    script = "import sys, slutune.model; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_predict_rejects_an_unknown_alias(dri_gan_results, request):
    request.addfinalizer(lambda: mlflow.set_tracking_uri(None))  # the command sets it globally
    result = invoke_cli(
        *("predict", "models:/tiny@other", os.devnull, "--out", dri_gan_results.output_directory),
        expected_status=2,
    )
    assert result.stderr.startswith("Error: Can't download models:/tiny@other from MLflow")


@pytest.mark.parametrize(
    ("manifest_changes", "expected_message"),
    [
        ({"method": "os:system"}, "may not choose"),
        ({"format": 3}, "newer"),
        ({"normalisation": "other"}, "normalisation is 'other'"),
    ],
)
def test_load_rejects_an_unsupported_manifest(
    dri_gan_results, tmp_path, manifest_changes, expected_message
):
    model_directory = shutil.copytree(dri_gan_results.directory / "model", tmp_path / "model")
    manifest_path = model_directory / "model.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | manifest_changes))
    with pytest.raises(UserError, match=expected_message):
        Model.load(model_directory)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("has_trailing_newline", [True, False])
def test_read_line_batches_decodes_input_that_arrives_one_byte_at_a_time(
    monkeypatch, newline, has_trailing_newline
):
    class SingleByteStream(io.BytesIO):
        def read1(self, size):
            return super().read1(1)

    texts = ["é जगा", "", "last"]
    content = (newline.join(texts) + newline * has_trailing_newline).encode("utf-8-sig")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(SingleByteStream(content)))
    assert [line for batch in read_line_batches(None) for line in batch] == texts
