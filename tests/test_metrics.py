"""Intent and slot metrics, objectives and temperature scaling."""

import json
from operator import itemgetter

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import softmax

from slutune.core.errors import UserError
from slutune.data.table import SCHEMA, update_metadata
from slutune.inference.predictions import Predictions
from slutune.metrics.calibration import fit_temperature
from slutune.metrics.objective import Objective
from slutune.metrics.scorer import Scorer
from slutune.metrics.slots import compute_slot_counts
from slutune.metrics.slurp import score_slurp_predictions
from slutune.text.normalization import FORMAT_1_NORMALIZATION
from tiny import write_jsonl

SCORES_BY_TRIAL = {
    "d": {"accuracy": 0.5, "macro_f1": 0.4},
    "b": {"accuracy": 0.9, "macro_f1": 0.1},
    "a": {"accuracy": 0.5, "macro_f1": 0.4},
    "c": {"accuracy": 0.9, "macro_f1": 0.2},
}


def test_objective_compares_only_its_metric():
    scores, other_scores = SCORES_BY_TRIAL["b"], SCORES_BY_TRIAL["a"]
    assert Objective("macro_f1").get_value(scores) == 0.1
    assert Objective("accuracy").is_better(scores, other_scores)
    assert not Objective("macro_f1").is_better(scores, other_scores)


def test_objective_is_better_is_false_for_a_tie():
    scores, other_scores = SCORES_BY_TRIAL["b"], SCORES_BY_TRIAL["c"]
    assert not Objective("accuracy").is_better(scores, other_scores)
    assert not Objective("accuracy").is_better(other_scores, scores)


@pytest.mark.parametrize(
    ("name", "expected"), [("accuracy", ["b", "c", "d", "a"]), ("macro_f1", ["d", "a", "c", "b"])]
)
def test_objective_breaks_ties_by_input_order(name, expected):
    objective, items = Objective(name), list(SCORES_BY_TRIAL.items())
    assert [trial for trial, _ in objective.rank_items(items, itemgetter(1))] == expected
    assert objective.select_best(items, itemgetter(1))[0] == expected[0]


def test_intent_scores_match_hand_computed_values():
    rows = [
        {"text": "a", "asr": "x", "intent": "A"},  # correct only on the reference
        {"text": "b", "asr": "b", "intent": "B"},
        {"text": "c", "intent": "A"},  # no ASR hypothesis, so the reference is scored
        {"text": "d", "asr": "d", "intent": "unseen"},
        {"text": "e", "asr": "e"},  # unlabeled, so not scored
    ]
    scorer = Scorer(pa.Table.from_pylist(rows, SCHEMA), ["A", "B", "unused"])
    intent_indices = [{"a": 0, "b": 1, "c": 0, "d": 0, "x": 1}[text] for text in scorer.texts]
    assert scorer.compute_scores(Predictions(np.eye(3)[intent_indices])) == pytest.approx(
        {
            "accuracy": 2 / 4,
            "macro_f1": (1 / 2 + 2 / 3 + 0) / 3,
            "accuracy_clean": 3 / 4,
            "accuracy_noisy": 0,
        }
    )


@pytest.mark.parametrize(
    ("gold", "predicted", "span_f1", "slu_f1"),
    [
        (["five am"], ["nine am"], 0, 0.717949),
        (["bob"], ["rob and tom"], 0, 0.34375),
        (["bob"], [""], 0, 0.5),
        (["bob"], ["Bob"], 0, 0.6),
        (["ann"], ["bob", "ann"], 2 / 3, 0.4),
        (["ann"], ["ann", "bob"], 2 / 3, 2 / 3),
        ([], [], 0, 0),
    ],
)
def test_slot_scores_match_the_official_scorer(gold, predicted, span_f1, slu_f1):
    slots = [[("type", value) for value in values] for values in (gold, predicted)]
    scores = {name: counts.value for name, counts in compute_slot_counts({0: slots}).items()}
    assert scores == pytest.approx({"span_f1": span_f1, "slu_f1": slu_f1}, abs=1e-6)


def test_slots_are_scored_on_the_hypothesis_and_reference_of_annotated_rows():
    slots = [{"type": "who", "value": "bob"}]
    rows = [
        {"text": "a bob", "asr": "b bob", "intent": "A", "slots": slots},
        {"text": "c ann", "intent": "A"},
    ]
    predicted_slots = [[("who", "bob")], [("what", "bob")], [("who", "ann")]]
    scorer = Scorer(pa.Table.from_pylist(rows, SCHEMA), ["A"])
    scores = scorer.compute_scores(Predictions(np.zeros((3, 1)), predicted_slots))
    assert (scores["slu_f1"], scores["slu_f1_clean"], scores["span_f1_clean"]) == (0, 1, 1)


def test_scorer_scores_the_aligned_slots_and_rejects_nan_logits():
    rows = [{"text": "call bob", "intent": "A", "slots": [{"type": "who", "value": "bob"}]}]
    scorer = Scorer(pa.Table.from_pylist(rows, SCHEMA), ["A"])
    predictions = Predictions(np.zeros((1, 1)), [[("who", "bob bob"), ("when", "nine")]])
    assert scorer.compute_scores(predictions)["slu_f1"] == 1
    with pytest.raises(UserError, match="NaN or infinite"):
        scorer.compute_scores(Predictions(np.full((1, 1), np.nan)))


def test_each_language_is_scored_and_zero_shot_accuracy_excludes_trained_languages():
    texts = {"hi": ["right"], "ta": ["right", "wrong"], "bn": ["right", "right", "right", "wrong"]}
    rows = [
        {"id": str(index), "language": language, "text": text, "intent": "A"}
        for language in texts
        for index, text in enumerate(texts[language])
    ]
    scorer = Scorer(pa.Table.from_pylist(rows, SCHEMA), ["A", "B"], ["hi", "te"])
    scores = scorer.compute_scores(Predictions(np.eye(2)))
    assert [scores[f"accuracy/{language}"] for language in texts] == [1, 1 / 2, 3 / 4]
    assert scores["accuracy_zero_shot"] == (1 / 2 + 3 / 4) / 2
    assert scorer.get_sentence_ids().tolist() == [0, 0, 1, 0, 1, 2, 3]  # translations share an ID


def test_metrics_that_need_references_or_slots_are_omitted_without_them():
    table = pa.Table.from_pylist([{"asr": "a", "intent": "A", "slots": []}], SCHEMA)
    scores = Scorer(table, ["A"]).compute_scores(Predictions(np.ones((1, 1)), [[]]))
    assert list(scores) == ["accuracy", "macro_f1"]


def test_each_asr_column_is_scored_on_its_non_null_rows():
    table = pa.Table.from_pylist([{"text": "a", "asr": "a", "intent": "A"}] * 3, SCHEMA)
    table = table.append_column("asr.other", pa.array(["a", "b", None]))
    scores = Scorer(table, ["A", "B"]).compute_scores(Predictions(np.eye(2)))
    assert (scores["accuracy"], scores["accuracy/asr.other"]) == (1, 1 / 2)


def test_fit_temperature_recovers_the_scale_of_overconfident_logits():
    rng = np.random.default_rng(0)
    true_logits = rng.normal(0, 2, (20_000, 5))
    gold_indices = (true_logits + rng.gumbel(size=true_logits.shape)).argmax(1)
    assert fit_temperature(3 * true_logits, gold_indices) == pytest.approx(3, rel=0.03)


def test_fit_temperature_keeps_confidence_below_one_on_a_dev_split_without_errors():
    logits = 10 * np.eye(2)[[0, 1] * 4]
    temperature = fit_temperature(logits, logits.argmax(1))
    assert softmax(logits / temperature, -1).max(-1) == pytest.approx(0.95, abs=1e-3)


def test_missing_slurp_prediction_is_incorrect_unless_official(tmp_path):
    labels = {"scenario": "s", "action": "a", "entities": []}
    gold_file = write_jsonl(
        tmp_path / "gold", [labels | {"slurp_id": slurp_id, "tokens": []} for slurp_id in (1, 2)]
    )
    predictions_file = write_jsonl(
        tmp_path / "predictions", [labels | {"slurp_id": slurp_id} for slurp_id in ("1", "9")]
    )
    assert score_slurp_predictions(gold_file, predictions_file, official=True)["accuracy"] == 1
    assert score_slurp_predictions(gold_file, predictions_file, official=False)["accuracy"] == 0.5
    with pytest.raises(UserError, match="line 1: this is not a line of SLURP's gold file"):
        score_slurp_predictions(predictions_file, gold_file, official=False)


@pytest.mark.parametrize("system_name", ["gold_hermit", "google_hermit", "multi_sfid"])
def test_published_slurp_predictions_match_their_official_scores(shared_data, system_name):
    directory = shared_data / "slurp" / "predictions"
    file_name = f"{system_name}_predictions.jsonl"
    expected = json.loads((directory / "official_scores.json").read_text())[file_name]
    scores = score_slurp_predictions(
        directory.parent / "test.jsonl", directory / file_name, official=True
    )
    official_metric_names = {
        "accuracy": "intent",
        "scenario_accuracy": "scenario",
        "span_f1": "span",
        "slu_f1": "slu",
    }
    for name, official_name in official_metric_names.items():
        assert scores[name] == pytest.approx(expected[official_name]["f1"], abs=1e-9)
    assert scores["scored"] == expected["scored"]


# Every WER is 1, so the hash that breaks ties could select the expected row of a single case.
@pytest.mark.parametrize("noisiest_hypothesis", ["大凯除方得等", "答凯出方得登", "达楷初芳地瞪"])
def test_noisy_rows_of_a_script_without_word_spaces_have_the_highest_cer(noisiest_hypothesis):
    hypotheses = ["打开除房的灯", "打开厨房的等", "大开厨房的灯", noisiest_hypothesis]
    rows = [{"text": "打开厨房的灯", "asr": asr, "intent": "A"} for asr in hypotheses]
    scorer = Scorer(pa.Table.from_pylist(rows, SCHEMA), ["A", "B"])
    logits = np.eye(2)[[int(text == hypotheses[-1]) for text in scorer.texts]]
    assert scorer.compute_scores(Predictions(logits))["accuracy_noisy"] == 0


def test_table_of_a_format_1_sweep_is_scored_without_slot_alignment_or_cer():
    slots = [{"type": "city", "value": "oslo"}]
    rows = [
        {"text": "明日の天気を教えて", "asr": "明日の電気を教えて", "intent": "A", "slots": slots},
        {"text": "rain in oslo", "asr": "train in now", "intent": "B", "slots": slots},
    ]
    table = pa.Table.from_pylist(rows, SCHEMA)
    predictions = Predictions(np.float32([[1, 0]] * 4), [[("city", "oslo")]] * 4)
    scores = Scorer(table, ["A", "B"]).compute_scores(predictions)
    assert (scores["span_f1"], scores["accuracy_noisy"]) == (0, 0)
    table = update_metadata(table, normalization=FORMAT_1_NORMALIZATION)
    scores = Scorer(table, ["A", "B"]).compute_scores(predictions)
    assert (scores["span_f1"], scores["accuracy_noisy"]) == (1, 1)
