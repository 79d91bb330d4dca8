"""An ensemble of all three methods as a model directory, and the measurement of a model's cost."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import log_softmax

import slutune
from slutune import hub, model_cost
from slutune.core.errors import UserError
from slutune.data.table import get_distinct_texts, select_splits
from slutune.inference.ensemble import EnsembleMember
from slutune.methods.ensemble.packaging import package_ensemble
from slutune.methods.ensemble.selection import EnsembleSelection
from slutune.methods.model_files import (
    compute_model_bytes,
    is_manifest_edited,
    is_model_intact,
    package_model,
    read_manifest,
)
from slutune.metrics.cost import ModelCost
from slutune.model import Model
from slutune.storage.checksums import CorruptFileError
from slutune.storage.paths import StoragePath
from slutune.tracking import serving
from slutune.training.serialization import serialize_model
from sweep_harness import SweepHarness, train_steps

MEMBERS = {
    2: EnsembleMember(weight=0.6, temperature=0.2),
    0: EnsembleMember(weight=0.3, temperature=1),
    1: EnsembleMember(weight=0.1, temperature=2),
}
SELECTION = EnsembleSelection(MEMBERS, 1, 0.8, ModelCost(0, 0), {}, 0, True)


@pytest.fixture(scope="module")
def harnesses(tiny_spec, tiny_moe_spec, tiny_data, stage_directory, tmp_path_factory):
    """A DRI-GAN, a MoE-SLU and a linear sweep, in each of which trial 0 has a model."""
    linear_spec = {"name": "linear", "method": "linear", "data": {"path": str(tiny_data)}}
    harnesses = []
    for spec in (tiny_spec, tiny_moe_spec, linear_spec):
        harness = SweepHarness.from_spec(spec, [], stage_directory, tmp_path_factory.mktemp("out"))
        learner = harness.create_learner({})
        train_steps(learner)
        params = harness.context.method.params(**harness.get_params())
        files = serialize_model(harness.context, params, learner.export(0))
        harness.context.get_model_directory(0).commit_files({**learner.files, **files})
        harnesses.append(harness)
    return harnesses


@pytest.fixture
def member_directories(harnesses):
    return [harness.context.get_model_directory(0) for harness in harnesses]


@pytest.fixture
def dev_table(harnesses):
    return select_splits(harnesses[0].task.table, "dev")


@pytest.fixture
def directory(member_directories, tmp_path):
    """The ensemble, copied once more as a sweep does when it publishes a model."""
    packaged, published = (StoragePath.from_path(tmp_path / name) for name in ("first", "model"))
    package_ensemble(SELECTION, member_directories, packaged)
    package_model(packaged, read_manifest(packaged), published)
    return published


def edit_json(path, **overrides):
    path = Path(path.path)
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))


def test_ensemble_combines_its_members(directory, member_directories, dev_table):
    texts = get_distinct_texts(dev_table)[:8]
    outputs = [Model.load(member).predictor.predict(texts) for member in member_directories]
    expected_logits = sum(
        member.weight * log_softmax(outputs[index].logits / member.temperature, axis=1)
        for index, member in MEMBERS.items()
    )
    model = slutune.load(directory.path)
    actual = model.predictor.predict(texts)
    assert actual.logits == pytest.approx(expected_logits, abs=1e-5)
    assert actual.slots == outputs[1].slots is not None
    expected_confidence = np.exp(log_softmax(expected_logits[0] / 0.8).max())
    assert model.predict(texts[:1])[0]["confidence"] == pytest.approx(expected_confidence, abs=1e-4)
    assert {"accuracy", "slu_f1"} <= model.evaluate(dev_table.slice(0, 8)).keys()
    served = serving._load_pyfunc(directory.path)._model
    assert served.predict(texts[:1]) == model.predict(texts[:1])


def test_directory_contains_every_file_that_it_loads(directory):
    encoders = read_manifest(directory / "members" / 1).encoders
    assert [encoder.model for encoder in encoders] == [f"./encoders/{index}" for index in range(3)]
    file_paths = [path for path in Path(directory.path).rglob("*") if path.is_file()]
    assert compute_model_bytes(directory) == sum(path.stat().st_size for path in file_paths)
    assert len(json.loads(directory.read_file("COMMITTED"))) == len(file_paths) - 1


@pytest.mark.parametrize("name", ["0/vocabulary.json", "1/encoders/2/config.json"])
def test_changed_member_file_is_detected(directory, name):
    assert is_model_intact(directory, is_published=True)
    with Path(directory.path, "members", name).open("a") as file:
        file.write(" ")
    assert not is_model_intact(directory, is_published=True)
    with pytest.raises(UserError, match=f"{name} is corrupt"):
        Model.load(directory)


def test_missing_member_is_detected(directory):
    shutil.rmtree(Path(directory.path, "members", "2"))
    with pytest.raises(UserError, match=r"members/2/.* is missing"):
        Model.load(directory)


def test_corrupt_trial_model_is_not_packaged(member_directories, tmp_path):
    copy = StoragePath.from_path(shutil.copytree(member_directories[2].path, tmp_path / "copy"))
    copy.write_file("vocabulary.json", b"{}")
    with pytest.raises(CorruptFileError):
        package_ensemble(SELECTION, [*member_directories[:2], copy], copy.parent / "ensemble")


@pytest.mark.parametrize("method_name", ["my_package:MyMethod", "ensemble"])
def test_member_must_have_a_built_in_method(directory, harnesses, method_name):
    assert not is_manifest_edited(directory)
    edit_json(directory / "members" / 0 / "model.json", method=method_name)
    assert is_manifest_edited(directory)
    with pytest.raises(UserError, match=f"member 0, {method_name}, is not built in"):
        Model.load(directory, method=harnesses[2].context.method)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"intents": ["a", "b"]}, "different intent counts"),
        ({"params": {"members": []}}, "params.members"),
        ({"params": {"members": [{"weight": -1, "temperature": 1}]}}, "members.0.weight"),
        ({"params": {"members": [{"weight": 1, "temperature": 1}], "slot_member": 1}}, "less than"),
    ],
)
def test_invalid_manifest_is_a_user_error(directory, overrides, message):
    edit_json(directory / "model.json", **overrides)
    with pytest.raises(UserError, match=message):
        Model.load(directory)


def test_size_includes_frozen_encoders_but_not_a_fine_tuned_one(member_directories):
    frozen, fine_tuned, _ = member_directories
    encoder_directories = [Path(encoder.model) for encoder in read_manifest(frozen).encoders]
    encoder_files = [path for item in encoder_directories for path in hub.list_loaded_files(item)]
    encoder_bytes = sum(path.stat().st_size for path in encoder_files)
    assert compute_model_bytes(frozen) == frozen.get_size() + encoder_bytes
    assert compute_model_bytes(fine_tuned) == fine_tuned.get_size()


def test_latency_is_the_median_over_single_texts_on_one_thread(
    member_directories, dev_table, monkeypatch
):
    clock, calls = [0.0], []

    def predict(model, texts):
        calls.append((len(texts), torch.get_num_threads()))
        clock[0] += len(texts[0]) / 1000

    monkeypatch.setattr(Model, "predict", predict)
    monkeypatch.setattr(model_cost, "perf_counter", lambda: 3 * clock[0])  # a busy core
    monkeypatch.setattr(model_cost, "process_time", lambda: clock[0])
    torch.set_num_threads(2)
    cost = model_cost.measure_model_cost(member_directories[2], dev_table)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    assert (set(calls), thread_count) == ({(1, 1)}, 2)
    expected_latency = np.median([len(text) for text in dev_table["asr"].to_pylist()])
    assert cost == pytest.approx((expected_latency, member_directories[2].get_size() / 1e6))
