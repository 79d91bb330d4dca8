"""Prediction and scoring from N-best lists, with given probabilities for each text."""

import json
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from mlflow.exceptions import MlflowException

from cli_runner import invoke_cli
from slutune.core.errors import UserError
from slutune.data.table import NBEST_COLUMN, NBEST_TYPE, OUT_OF_SCOPE_COLUMN, SCHEMA
from slutune.inference.manifest import Manifest
from slutune.inference.nbest import NbestWeights
from slutune.inference.predictions import Predictions
from slutune.model import Model
from slutune.tracking.serving import _PyfuncModel

PROBABILITIES = {
    "tall ann": [0.3, 0.6, 0.1],
    "call anne": [0.7, 0.2, 0.1],
    "call ann": [0.8, 0.1, 0.1],
    "stall": [0.35, 0.05, 0.6],
    "": [0.001, 0.001, 0.998],
}
NBEST = ["Tall Ann", "Call Anne!", "call ann"]


@dataclass
class LookupPredictor:
    calls: list = field(default_factory=list)

    def predict(self, texts):
        self.calls.append(list(texts))
        slots = [[("name", word) for word in text.split()[1:]] for text in texts]
        return Predictions(np.log(np.float32([PROBABILITIES[text] for text in texts])), slots)


def create_model(nbest_weights=None):
    intents = ["call", "height", "wait"]
    manifest = Manifest(
        method="lookup", params={}, intents=intents, languages=[], encoders=[], precision="fp32"
    )
    return Model(
        predictor=LookupPredictor(),
        intents=intents,
        preprocess_text=manifest.preprocess_text,
        temperature=1,
        nbest_weights=nbest_weights,
        manifest=manifest,
    )


def build_table(rows):
    """Build a table from (intent, [(text, score), ...]) pairs. A null intent is out of scope."""
    schema = SCHEMA.append(pa.field(NBEST_COLUMN, NBEST_TYPE))
    records = [
        {
            "intent": intent,
            "asr": nbest[0][0],
            "slots": [{"type": "name", "value": "anne"}],
            NBEST_COLUMN: nbest,
            OUT_OF_SCOPE_COLUMN: intent is None,
        }
        for intent, nbest in rows
    ]
    return pa.Table.from_pylist(records, schema.append(pa.field(OUT_OF_SCOPE_COLUMN, pa.bool_())))


def test_intent_is_the_mean_and_slots_are_spans_of_the_first_supporting_hypothesis():
    model = create_model()
    predictions = model.predict(
        [NBEST, {"hypotheses": [*NBEST, "tall ann."]}, {"text": "call ann"}]
    )
    slot = {"type": "name", "value": "Anne", "start": 5, "end": 9, "normalized_value": "anne"}
    expected = {"text": "Call Anne!", "intent": "call", "slots": [slot]}
    assert predictions[:2] == [expected | {"confidence": pytest.approx(0.6)}] * 2
    assert predictions[2]["confidence"] == pytest.approx(0.8)
    assert model.predictor.calls == [["call ann", "call anne", "tall ann"]]


@pytest.mark.parametrize(
    ("weights", "scores", "expected_weights"),
    [
        (None, [-1, -9], [1, 1]),
        (NbestWeights(score=1), [0.6, 0.2], [3, 1]),
        (NbestWeights(score=2, rank=1), [-5, -6], [1, np.exp(-2) / 2]),
        (NbestWeights(score=2, rank=1), [-5, None], [1, 1 / 2]),
        (NbestWeights(score=1), [1e308, -1e308], [1, 0]),
    ],
)
def test_hypotheses_are_weighted_by_score_and_rank(weights, scores, expected_weights):
    texts = ["call ann", "tall ann"]
    nbest = [{"text": text, "score": score} for text, score in zip(texts, scores, strict=True)]
    [prediction] = create_model(weights).predict([nbest])
    expected = np.average([0.8, 0.3], weights=expected_weights)
    assert prediction["confidence"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("nbest", "text", "intent", "confidence"),
    [
        (["[noise]", "call ann"], "call ann", "call", (1 / 3 + 0.8) / 2),
        (["[noise]", ""], "[noise]", "wait", 0),
        ([], "", "wait", 0),
        (["tall ann", "stall"], "stall", "wait", 0.35),
    ],
)
def test_empty_hypothesis_supports_no_intent(nbest, text, intent, confidence):
    [prediction] = create_model().predict([nbest])
    assert (prediction["text"], prediction["intent"]) == (text, intent)
    assert prediction["confidence"] == pytest.approx(confidence)


def test_most_probable_hypothesis_is_returned_if_none_predicts_the_intent(monkeypatch):
    monkeypatch.setitem(PROBABILITIES, "stall", [0.45, 0.01, 0.54])
    [prediction] = create_model().predict([["tall ann", "stall"]])
    assert (prediction["text"], prediction["intent"]) == ("stall", "call")


def test_invalid_item_is_named():
    with pytest.raises(UserError, match=r"texts\[1\] contains no transcript"):
        create_model().predict(["call ann", {"txt": "call ann"}])


def test_scores_use_the_combined_prediction_and_omit_out_of_scope_rows():
    nbest = [("tall ann", None), ("call anne", None), ("call ann", None)]
    table = build_table([("call", nbest), ("wait", [("stall", None)]), (None, nbest)])
    scores, rows = create_model().evaluate_with_predictions(table)
    assert (scores["accuracy"], scores["accuracy_1best"]) == (1, 0.5)
    assert (scores["span_f1"], scores["span_f1_1best"]) == (pytest.approx(2 / 3), 0)
    assert rows["predicted"].to_pylist() == ["call", "wait"]
    assert rows["predicted_slots"].to_pylist() == [[{"type": "name", "value": "anne"}], []]
    assert rows["confidence"].to_pylist() == pytest.approx([0.6, 0.6])


def test_weights_are_fitted_on_dev_and_stored_in_the_manifest():
    def build_rows(scale):
        # The first hypothesis is correct if its score is much higher, and otherwise half the time.
        texts = {"call": "call ann", "height": "tall ann"}
        return [
            (intent, [(texts[first], 0.0), (texts[second], -gap * scale)])
            for first, second in [("call", "height"), ("height", "call")] * 50
            for intent, gap in [(first, 3), (first, 3), (first, 0.1), (second, 0.1)]
        ]

    model = create_model().calibrate_temperature(build_table(build_rows(scale=1)))
    rescaled = create_model().calibrate_temperature(build_table(build_rows(scale=100)))
    assert model.nbest_weights.score > 0.5
    assert model.nbest_weights.score == pytest.approx(100 * rescaled.nbest_weights.score, rel=0.01)
    stored = Manifest.model_validate_json(model.manifest.to_json())
    assert (stored.nbest_weights, stored.temperature) == (model.nbest_weights, model.temperature)
    table = build_table(build_rows(scale=1))
    assert (create_model().evaluate(table)["accuracy"], model.evaluate(table)["accuracy"]) == (
        0.5,
        0.75,
    )
    without_lists = create_model().calibrate_temperature(table.drop_columns(NBEST_COLUMN))
    assert b"nbest" not in without_lists.manifest.to_json()


@pytest.fixture
def lookup_model(monkeypatch):
    monkeypatch.setattr("slutune.api.load", lambda *_, **__: create_model())


def test_jsonl_lines_equal_the_python_predictions(lookup_model, tmp_path):
    google = {"results": [{"alternatives": [{"transcript": text} for text in NBEST]}]}
    items = [{"text": "stall"}, {"hypotheses": NBEST}, google, "call ann"]
    path = tmp_path / "lines.jsonl"
    path.write_text("\ufeff" + "".join(json.dumps(item) + "\r\n" for item in items) + "\n")
    expected = create_model().predict(["stall", NBEST, NBEST, "call ann", ""])
    for result in (
        invoke_cli("predict", "model", path),
        invoke_cli("predict", "model", "--jsonl", stdin=path.read_bytes()),
    ):
        assert list(map(json.loads, result.stdout.splitlines())) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("call ann", "Line 2 is not valid JSON"),
        ('"\\ud800"', "Line 2 is not valid JSON"),
        pytest.param("[" * 100_000, "Line 2 is not valid JSON", id="deep"),
        ('{"hypotheses": [7]}', "Line 2 contains 7"),
    ],
)
def test_invalid_jsonl_line_is_reported_after_the_earlier_predictions(lookup_model, line, message):
    stdin = f'"stall"\n{line}\n"stall"\n'
    result = invoke_cli("predict", "model", "--jsonl", stdin=stdin, expected_status=2)
    assert len(result.stdout.splitlines()) == 1
    assert message in result.stderr


@pytest.mark.parametrize(
    "model_input",
    [
        ["stall", NBEST, None],
        pd.DataFrame([{"id": 1, "text": "stall"}, {"hypotheses": NBEST}, {"id": 3}]),
        pd.DataFrame({0: ["stall", NBEST, None]}),
        {"text": np.array(["stall", NBEST, None], object)},
        [{"text": np.array("stall")}, {"hypotheses": np.array(NBEST)}, {"text": np.array(None)}],
    ],
)
def test_mlflow_model_accepts_texts_and_lists_in_each_input_type(model_input):
    predictions = _PyfuncModel(create_model()).predict(model_input)
    assert predictions.to_dict("records") == create_model().predict(["stall", NBEST, ""])


def test_mlflow_model_rejects_rows_without_a_text_column():
    with pytest.raises(MlflowException, match="The columns are: query"):
        _PyfuncModel(create_model()).predict(pd.DataFrame({"query": ["stall"]}))
