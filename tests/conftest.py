import json
import multiprocessing
import os
import shutil
import sqlite3
from pathlib import Path

import pytest
import sqlalchemy

# Ray, MLflow and transformers read these at import, in this process and in its children.
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    MLFLOW_DISABLE_TELEMETRY="true",
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    OMP_NUM_THREADS="1",  # The tiny models gain nothing from threads, and tests run in parallel.
)
for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "SLUTUNE_DATABASE_URL", "FORCE_COLOR"):
    os.environ.pop(name, None)

import tiny  # noqa: E402
from cli_runner import SweepResults, start_sweep  # noqa: E402

_SLOW_SHARED_FIXTURES = (
    *("finished_sweep", "finished_moe_sweep", "forkserver"),
    *("services", "namespace", "kubectl"),
)


@sqlalchemy.event.listens_for(sqlalchemy.Engine, "connect")
def disable_sqlite_fsync(connection, _record):
    """Speed up the databases of this process. Commands in subprocesses keep the default."""
    if isinstance(connection, sqlite3.Connection):
        connection.execute("PRAGMA synchronous=OFF")


@pytest.hookimpl(tryfirst=True)  # Before pytest-xdist reads the groups.
def pytest_collection_modifyitems(items):
    """Run all users of a slow shared fixture on one xdist worker, so that it is set up once."""
    for item in items:
        for name in _SLOW_SHARED_FIXTURES:
            if name in item.fixturenames or name in item.name.partition("[")[2]:
                item.add_marker(pytest.mark.xdist_group(name))


@pytest.fixture(scope="session")
def forkserver():
    """A multiprocessing context whose processes do not import torch and transformers again."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["pretraining_worker", "transformers.models.roberta.modeling_roberta"]
    )
    return context


@pytest.fixture(scope="session")
def shared_data():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the published data sets are not next to this clone")
    return directory


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {
        family: str(tiny.save_model(family, root / family))
        for family in tiny.CONFIGS | tiny.ENCODERS
    }


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    return tiny.write_jsonl(
        tmp_path_factory.mktemp("data") / "tiny.jsonl", tiny.generate_utterances()
    )


@pytest.fixture(scope="session")
def tiny_spec(tmp_path_factory, tiny_models, tiny_data):
    """A DRI-GAN sweep whose trials take a fraction of a second."""
    spec = {
        "name": "tiny",
        "method": "dri-gan",
        "data": {"path": str(tiny_data)},
        "encoders": [
            {"model": tiny_models["llama"], "layers": 2},
            tiny_models["bert"],
            tiny_models["roberta"],
        ],
        "params": {
            "lambda": {"low": 0, "high": 0.9},
            "tau": {"low": 0.05, "high": 2, "log": True},
            "margin": [0.2, 0.5, 1.0],
            "unsupervised_weight": {"low": 0.01, "high": 1, "log": True},
            "width": 16,
            "noise_size": 8,
            "batch_size": 32,
            "epochs": 6,
            "learning_rate": 0.01,
        },
        "search": {
            "trials": 8,
            "cohort": 4,
            "halving": {"first_rung": 0.5},
            "verdict": {"top": 2, "rates": 2},
        },
        "resources": {"precision": "fp32"},
    }
    path = tmp_path_factory.mktemp("spec") / "tiny.yaml"
    path.write_text(json.dumps(spec))
    return path


@pytest.fixture(scope="session")
def tiny_moe_spec(tiny_spec, tiny_models):
    params = {
        "lambda": {"low": 0.1, "high": 0.9},
        "tau": {"low": 0.05, "high": 1, "log": True},
        "gamma": {"low": 0, "high": 4},
        "pretrain_steps": 3,
        "pretrain_batch_size": 15,
        "pretrain_learning_rate": 1e-3,
        "batch_size": 32,
        "epochs": 2,
        "learning_rate": 0.003,
        "head_learning_rate": 0.003,
    }
    spec = json.loads(tiny_spec.read_text()) | {
        "method": "moe-slu",
        "encoders": [tiny_models["roberta"]],
        "tagger": {"function_words": "english"},
        "params": params,
        "search": {"trials": 4, "cohort": 2, "verdict": {"top": 1, "rates": 1}},
    }
    path = tiny_spec.with_name("moe.yaml")
    path.write_text(json.dumps(spec))
    return path


@pytest.fixture(scope="session")
def tiny_candidates_spec(tiny_spec, tiny_moe_spec, tiny_models):
    """A sweep with one candidate of each method."""
    gan, moe = (json.loads(path.read_text()) for path in (tiny_spec, tiny_moe_spec))
    gan |= {"encoders": gan["encoders"][:1], "params": gan["params"] | {"epochs": 4}}
    candidates = [
        {"name": name, **{key: spec[key] for key in ("method", "encoders", "params")}}
        for name, spec in {"gan": gan, "moe": moe}.items()
    ]
    spec = {key: moe[key] for key in ("name", "data", "tagger", "resources")}
    spec |= {"candidates": [*candidates, {"method": "linear"}], "search": {"trials": 5}}
    path = tiny_spec.with_name("candidates.yaml")
    path.write_text(json.dumps(spec))
    return path


@pytest.fixture(scope="session")
def tiny_specs(tiny_spec, tiny_moe_spec):
    return {"dri-gan": tiny_spec, "moe-slu": tiny_moe_spec}


@pytest.fixture(params=["dri-gan", "moe-slu"])
def method_name(request):
    return request.param


@pytest.fixture(scope="session")
def stage_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("stages")


@pytest.fixture
def spec_file(tiny_spec):
    """The default spec of `create_harness`. A test module may override this fixture."""
    return tiny_spec


@pytest.fixture
def create_harness(spec_file, stage_directory, tmp_path_factory):
    """A factory of `SweepHarness` objects, each with a new output directory."""
    from sweep_harness import SweepHarness

    def create_harness(*overrides, spec_path=spec_file, stage_directory=stage_directory):
        output_directory = tmp_path_factory.mktemp("sweep")
        return SweepHarness.from_spec(spec_path, overrides, stage_directory, output_directory)

    return create_harness


@pytest.fixture(scope="session")
def finished_sweep(tmp_path_factory, tiny_spec):
    """The `Command` and the `SweepResults` of a whole DRI-GAN sweep."""
    directory = tmp_path_factory.mktemp("a sweep")
    return start_sweep(directory, tiny_spec).wait_for_exit(), SweepResults(directory / "results")


@pytest.fixture(scope="session")
def finished_moe_sweep(tmp_path_factory, tiny_moe_spec):
    """The same for MoE-SLU. It trains in this process; the command then writes MLflow's store."""
    from sweep_harness import SweepHarness

    directory, overrides = tmp_path_factory.mktemp("moe"), ["search.objective=slu_f1"]
    output_directory = directory / "results"
    stage_directory = output_directory / "stages"
    SweepHarness.from_spec(tiny_moe_spec, overrides, stage_directory, output_directory).run_sweep()
    command = start_sweep(directory, tiny_moe_spec, *overrides)
    return command.wait_for_exit(), SweepResults(output_directory)


@pytest.fixture
def results_with_stages(tmp_path, finished_sweep):
    """The results of a new sweep, whose output directory already has the embeddings."""
    shutil.copytree(finished_sweep[1].output_directory / "stages", tmp_path / "results" / "stages")
    return SweepResults(tmp_path / "results")
