"""Post-processing of given predictor outputs. The texts and labels are model-written."""

import random
from dataclasses import dataclass

import numpy as np
import pytest
import regex

from slutune.core.errors import UserError
from slutune.inference.pipeline import InferencePipeline
from slutune.inference.predictions import Predictions
from slutune.text.normalization import normalize_text
from slutune.text.numbers import spell_numbers


@dataclass
class ConstantPredictor:
    values: list
    logits: tuple = (1, 0)

    def predict(self, texts):
        slots = [("name", value) for value in self.values]
        return Predictions(np.float32([self.logits] * len(texts)), [slots] * len(texts))


def preprocess_text(text):
    return spell_numbers(normalize_text(regex.sub(r"\[[^]]*\]", " ", text)))


def create_pipeline(predictor, preprocess_text=preprocess_text):
    return InferencePipeline(
        predictor=predictor, intents=["a", "b"], preprocess_text=preprocess_text, temperature=1
    )


def predict_slots(text, values, **options):
    [prediction] = create_pipeline(ConstantPredictor(values), **options).predict([text])
    for slot in prediction["slots"]:
        assert slot["value"] == text[slot["start"] : slot["end"]] != ""
    return prediction["slots"]


@pytest.mark.parametrize(
    "annotated_text",
    [
        "Ring {Odalys O'Brannock-Tey}, now",
        "Is it cold in {Mt.  Żółwin}?",
        "Write to {j_ulm+x@example.org}.",
        "Play Play {Run Run Run} by {AC/Vo & the Terns}!",
        "Tell {Ilk} that Ilk's late",
        "From {Ur} to {Ur} via Urd",
        "Wake me at {7:30}, or at {8:00}.",
        "Send {$5 million} to {İpek}",
        "At {7}am on the {21st}",
        "[loud music] {music}, please",
        "{Music} [loud music]",
        "Play {Tides (Live)} (now)",
        "ﬁnd the {Cafe\u0301} on \u200b{Straße}",
        "🙂 明天，{北京}的天气",
    ],
)
def test_value_is_the_span_of_the_raw_text(annotated_text):
    matches = list(regex.finditer(r"\{(.*?)\}", annotated_text))
    expected_slots = [
        {
            "type": "name",
            "value": match[1],
            "start": match.start() - 2 * index,
            "end": match.end() - 2 * index - 2,
            "normalized_value": preprocess_text(match[1]),
        }
        for index, match in enumerate(matches)
    ]
    values = [slot["normalized_value"] for slot in expected_slots]
    assert predict_slots(regex.sub("[{}]", "", annotated_text), values) == expected_slots


@pytest.mark.parametrize(
    ("text", "values", "expected"),
    [
        ("Wake me tomorow", ["tomorrow"], [("tomorow", "tomorrow")]),
        ("Open face book", ["facebook"], [("face book", "facebook")]),
        ("Ring Ulvestad", ["mary"], []),
        ("Ring Marwick", ["mary"], [("Marwick", "marwick")]),
        ("Ring Joan", ["john"], [("Joan", "joan")]),
        ("Ring Maria", ["mario"], [("Maria", "maria")]),
        ("Ring Daniel", ["danielle"], [("Daniel", "daniel")]),
        ("For seventeen", ["seventeenth"], [("seventeen", "seventeen")]),
        ("Ring Marta Smith", ["mark smith"], [("Marta Smith", "marta smith")]),
        ("Ring Annika", ["ann"], [("Annika", "annika")]),
        ("Ring Annabelle", ["annabell"], [("Annabelle", "annabelle")]),
        ("Ring Kigali", ["kigalii"], [("Kigali", "kigali")]),
        ("Wake me at 7", ["seven"], [("7", "seven")]),
        ("In Bora Bora?", ["bora bora bora"], [("Bora Bora", "bora bora")]),
        ("Ring Ulf", ["ulf", "ulf", ""], [("Ulf", "ulf")]),
        ("Ulf Lane, Ulf", ["ulf", "ulf lane"], [("Ulf", "ulf"), ("Ulf Lane", "ulf lane")]),
        ("Pay 1000002", ["1000003"], [("1000002", "1000002")]),
        ("At 7:30", ["7"], [("7:30", "7:30")]),
        ("?!", ["mary"], []),
    ],
)
def test_value_is_repaired_only_if_its_span_supports_it(text, values, expected):
    slots = predict_slots(text, values, preprocess_text=normalize_text)
    assert [(slot["value"], slot["normalized_value"]) for slot in slots] == expected


@pytest.mark.parametrize(
    ("text", "values", "expected"),
    [
        ("Set it to -5", ["five"], [("-5", "minus five")]),
        ("Set it to 25", ["twenty"], [("25", "twenty five")]),
        ("Set it to 25", ["twenty", "five"], [("25", "twenty"), ("25", "five")]),
    ],
)
def test_normalized_value_has_the_whole_quantity_of_its_span(text, values, expected):
    slots = predict_slots(text, values)
    assert [(slot["value"], slot["normalized_value"]) for slot in slots] == expected


def test_texts_with_the_same_normalized_form_have_their_own_offsets():
    predictions = create_pipeline(ConstantPredictor(["ulf"])).predict(["ring ulf", " Ring, ULF!"])
    slots = [slot for prediction in predictions for slot in prediction["slots"]]
    assert [(slot["value"], slot["start"]) for slot in slots] == [("ulf", 5), ("ULF", 7)]


def test_every_word_of_a_random_text_gets_a_span():
    rng = random.Random(0)
    for _ in range(100):
        text = "".join(rng.choices("aB 17.:-$%'[]()İßﬁ½北\u0301\u200b\n", k=12))
        words = preprocess_text(text).split()
        assert [slot["normalized_value"] for slot in predict_slots(text, words)] == words


@pytest.mark.parametrize("logits", [(np.nan, 0), (0, np.inf), (-np.inf, -np.inf)])
def test_predict_rejects_logits_that_give_a_nan_confidence(logits):
    with pytest.raises(UserError, match="NaN or infinite"):
        create_pipeline(ConstantPredictor([], logits)).predict(["ring ulf"])


def test_predict_accepts_a_masked_intent():
    [prediction] = create_pipeline(ConstantPredictor([], (-np.inf, 0))).predict(["ring ulf"])
    assert (prediction["intent"], prediction["confidence"]) == ("b", 1)
