"""The linear method: its features, its SVM, its serialization format and the reference score."""

import json

import numpy as np
import pyarrow as pa
import pytest
from sklearn.svm import LinearSVC

from slutune.core.errors import UserError
from slutune.data.table import NBEST_COLUMN, NBEST_TYPE, SCHEMA, get_intents, select_splits
from slutune.methods.base import Paused, Runtime
from slutune.methods.linear import reference, svm
from slutune.methods.linear.features import TfidfFeatures, extract_word_ngrams
from slutune.methods.linear.predictor import LinearPredictor
from slutune.methods.linear.training_set import build_training_set, collect_samples
from slutune.model import Model
from slutune.spec.resolved import load_spec
from sweep_harness import CPU_DEVICE, SINGLE_PROCESS, RecordingMonitor


@pytest.fixture
def spec_file(tmp_path, tiny_data):
    spec = {"name": "linear", "method": "linear", "data": {"path": str(tiny_data)}}
    path = tmp_path / "linear.yaml"
    path.write_text(json.dumps(spec | {"search": {"trials": 3, "verdict": False}}))
    return path


@pytest.fixture
def table(spec_file):
    return load_spec(spec_file).table


def create_table(intents_by_text):
    rows = [{"split": "train", "text": text, "intent": i} for text, i in intents_by_text.items()]
    return pa.Table.from_pylist(rows, SCHEMA)


def fit_predictor(train, intents=None, noise_copies=0, max_features=1000, max_weights=10**6):
    intents = intents or get_intents(train)
    training_set = build_training_set(train, intents, noise_copies, max_features, seed=0)
    return svm.fit_svm(training_set, len(intents), 0.5, max_weights, seed=0)


def test_transform_equals_that_of_scikit_learn():
    texts = ["play play play jazz", "", "wake me at 7:30", "明日の天気 ok", "a"]
    features, expected = TfidfFeatures.fit(texts, max_features=60)
    assert features.transform_texts(texts).toarray() == pytest.approx(expected.toarray(), abs=1e-6)
    assert features.transform_texts(["€€€"]).nnz == 0


@pytest.mark.parametrize("classes_per_fit", [1, 2, 32])
def test_logits_equal_those_of_one_svm(table, monkeypatch, classes_per_fit):
    monkeypatch.setattr(svm, "_CLASSES_PER_FIT", classes_per_fit)
    monkeypatch.setattr(svm, "_TOLERANCE", 1e-5)
    train = select_splits(table, "train")
    samples = build_training_set(train, get_intents(train), 0, 1000, seed=0)
    expected = LinearSVC(C=0.5, tol=1e-5, dual=True)
    expected.fit(samples.matrix, samples.labels, samples.sample_weights)
    texts = select_splits(table, "dev")["asr"].to_pylist()
    expected_logits = expected.decision_function(samples.features.transform_texts(texts))
    assert fit_predictor(train).predict(texts).logits == pytest.approx(expected_logits, abs=2e-3)


@pytest.mark.parametrize("noise_copies", [0, 4])
@pytest.mark.parametrize(
    ("intents_by_text", "queries"),
    [
        ({"yes please": "a", "no thanks": "b"}, ["yes", "no"]),
        ({"明日の天気を教えて": "a", "音楽をかけて": "b"}, ["今日の天気は", "音楽が聞きたい"]),
        ({"พรุ่งนี้อากาศเป็นอย่างไร": "a", "เปิดเพลงหน่อย": "b"}, ["อากาศวันนี้", "ขอเพลง"]),
    ],
)
def test_one_row_per_intent_is_enough(intents_by_text, queries, noise_copies):
    predictor = fit_predictor(create_table(intents_by_text), noise_copies=noise_copies)
    assert predictor.predict(queries).intent_indices.tolist() == [0, 1]
    assert predictor.predict([]).logits.shape == (0, 2)


@pytest.mark.parametrize("intents_by_text", [{"yes": "b"}, {"yes": "b", "no": "d"}])
def test_intent_without_rows_is_never_predicted(intents_by_text):
    predictor = fit_predictor(create_table(intents_by_text), intents=["a", "b", "c", "d"])
    indices = predictor.predict([*intents_by_text, ""]).intent_indices
    assert ["abcd"[index] for index in indices[:-1]] == list(intents_by_text.values())
    assert "abcd"[indices[-1]] in intents_by_text.values()


def test_empty_texts_are_rejected():
    with pytest.raises(UserError, match="every labeled train row is empty"):
        fit_predictor(create_table({"": "a"}))


def test_word_ngrams_are_never_a_whole_unspaced_utterance():
    assert extract_word_ngrams("ok天気") == ["ok", "天", "気", "ok 天", "天 気"]
    assert max(map(len, extract_word_ngrams("x" * 1000))) == 61


def test_size_limits_retain_the_largest_weights(table):
    train = select_splits(table, "train")
    full, pruned = (fit_predictor(train, max_features=90, max_weights=n) for n in (10**6, 50))
    assert pruned.weights.shape[0] == 90
    assert sorted(abs(pruned.weights.data)) == sorted(abs(full.weights.data))[-50:]


def test_samples_are_weighted_references_hypotheses_and_alternatives():
    rows = [
        {"text": "call mom", "asr": "call tom", "intent": "b"},
        {"text": "stop", "intent": "a"},
        {"text": "unlabeled"},
    ]
    nbest = [[{"text": text} for text in ("call tom", "call mom", "tall tom")], None, None]
    train = pa.Table.from_pylist(rows, SCHEMA)
    train = train.append_column(NBEST_COLUMN, pa.array(nbest, NBEST_TYPE))
    expected = {("call mom", 1): 1.5, ("call tom", 1): 1, ("tall tom", 1): 0.5, ("stop", 0): 2}
    assert collect_samples(train, ["a", "b"], 0, seed=0) == expected
    noisy_samples = collect_samples(train, ["a", "b"], 16, seed=0)
    assert noisy_samples.keys() > expected.keys()
    assert noisy_samples == collect_samples(train, ["a", "b"], 16, seed=0)
    assert noisy_samples != collect_samples(train, ["a", "b"], 16, seed=1)


def test_out_of_range_intent_index_is_rejected(table):
    predictor = fit_predictor(select_splits(table, "train"))
    arrays = predictor.to_arrays()
    arrays["intent_indices"][0] = 3
    with pytest.raises(ValueError, match="must be < 3"):
        LinearPredictor.from_arrays(arrays, predictor.features.serialize_vocabulary())


def test_member_equals_a_cohort_of_one_and_is_restored_from_a_checkpoint(create_harness):
    harness, texts = create_harness(), ["play jazz", "cold morning"]
    cohort_learner = harness.create_learner({}, {"c": 0.05})
    first, second = (predictions.logits for predictions in cohort_learner.predict(texts))
    single_learner = harness.create_learner({"c": 0.05})
    assert np.array_equal(single_learner.predict(texts)[0].logits, second)
    assert not np.allclose(first, second, atol=0.01)
    single_learner.restore(0, cohort_learner.state(0))
    assert np.array_equal(single_learner.predict(texts)[0].logits, first)


def test_fitting_pauses_on_request(create_harness):
    harness, monitor = create_harness(), RecordingMonitor()
    monitor.working = lambda activity: True
    method = harness.context.method
    with pytest.raises(Paused):
        method.learner(
            [method.params()], harness.task, Runtime(CPU_DEVICE, SINGLE_PROCESS, monitor, 60)
        )


def test_sweep_publishes_a_model_of_json_and_safetensors(create_harness):
    harness = create_harness()
    summary = harness.run_sweep()
    model_directory = harness.path / "model"
    file_names = {path.name for path in model_directory.iterdir()}
    assert {"vocabulary.json", "weights.safetensors"} <= file_names
    assert all(name.endswith((".json", ".safetensors", "COMMITTED")) for name in file_names)
    model = Model.load(model_directory)
    assert model.predict(["Play a jazz song!"])[0]["intent"] == "music"
    dev_scores = model.evaluate(select_splits(harness.task.table, "dev"))
    assert dev_scores["accuracy"] == summary.best.dev["accuracy"] > 0.8


def test_encoders_are_rejected(spec_file):
    with pytest.raises(UserError, match="linear method uses no encoder"):
        load_spec(spec_file, ["encoders=some/encoder"])


def test_reference_is_the_default_model_without_noise(table):
    result = reference.score_linear_reference(table)
    predictor = fit_predictor(select_splits(table, "train"), max_features=120_000)
    test_rows, intents = select_splits(table, "test"), np.array(get_intents(table))
    predicted = intents[predictor.predict(test_rows["asr"].to_pylist()).intent_indices]
    assert result.test["accuracy"] == np.mean(predicted == test_rows["intent"].to_pylist())
    assert result.train_row_count == 91


def test_reference_samples_a_large_train_split(table, monkeypatch):
    monkeypatch.setattr(reference, "_MAX_COST", 33 * 40)
    assert reference.score_linear_reference(table).train_row_count == 40
    monkeypatch.setattr(reference, "_MAX_COST", 33 * 29)
    assert reference.score_linear_reference(table) is None
