"""Digits are spelled out only for a model whose training texts spell out numbers."""

import json
import shutil

import pytest

from slutune.data.dataset import read_dataset
from slutune.data.numbers import has_spelled_numbers
from slutune.data.table import get_slots, select_splits
from slutune.model import Model
from slutune.text.normalization import normalize_text
from slutune.text.numbers import spell_numbers
from tiny import write_jsonl

SPELLED_TEXTS = ["wake me at seven", "two tickets", "in twenty minutes"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Wake me at 7:30 a.m.", "wake me at seven thirty a m"),
        ("7.30 PM, 7:05 or 7:00pm", "seven thirty pm seven oh five or seven pm"),
        ("the 21st of May, 1937", "the twenty first of may nineteen thirty seven"),
        ("2017", "two thousand and seventeen"),
        ("$1,250", "one thousand two hundred and fifty dollars"),
        ("$1234", "one thousand two hundred and thirty four dollars"),
        ("50% at -5", "fifty percent at minus five"),
        ("107.45 FM", "one hundred and seven point four five fm"),
        ("007, 0 and 1,2", "zero zero seven zero and one two"),
        ("$5 million", "five million dollars"),
        ("the 1990s, 80's or 2000s", "the nineteen nineties eighties or two thousands"),
        (".25 or -.5", "point two five or minus point five"),
        ("3½, 2 3/4, 1-1/8", "three and a half two and three quarters one and an eighth"),
        ("⅔, 1/2 or -1/4", "two thirds one half or minus one quarter"),
        ("1/4-1/2", "one quarter to one half"),
        ("24/7, 9/11, on 3/4", "twenty four seven nine eleven on three four"),
        ("-$7, $-1, −2, +3", "minus seven dollars minus one dollar minus two plus three"),
        ("5–6, 5 - 6, 5%-6%", "five to six five to six five percent to six percent"),
        ("$5-$6, 9:30-10:15", "five dollars to six dollars nine thirty to ten fifteen"),
        ("-5--3", "minus five to minus three"),
        ("555-0100", "five hundred and fifty five zero one zero zero"),
        ("7:30 - 8:15", "seven thirty to eight fifteen"),
        ("10 - 2 pm, from 9 - 5", "ten to two pm from nine to five"),
        ("9 a.m.-5 p.m.", "nine a m to five p m"),
        ("from 1-1/2 cups", "from one and a half cups"),
        ("at 7 am -5 degrees", "at seven am minus five degrees"),
        ("from 1-2-3", "from one two three"),
        ("7-30 am, 7-05pm or 7-11 am", "seven thirty am seven oh five pm or seven to eleven am"),
        ("call 555-1200", "call five hundred and fifty five twelve hundred"),
        ("call 550-1200", "call five hundred and fifty twelve hundred"),
        ("text my son at 500-1500", "text my son at five hundred fifteen hundred"),
        ("a phone for 500-1500", "a phone for five hundred to fifteen hundred"),
        ("750-1500", "seven hundred and fifty to fifteen hundred"),
        ("1/12 cup or 1/1000", "one twelfth cup or one thousandth"),
        ("5/12 of an inch", "five twelfths of an inch"),
        ("by 1/12 or 3/15 of this year", "by one twelve or three fifteen of this year"),
        ("$1,50 or 2,05 €", "one dollar and fifty cents or two euros and five cents"),
        ("€1.234,50", "one thousand two hundred and thirty four euros and fifty cents"),
        ("$1,2,3", "one dollar two three"),
        ("1-2-3", "one two three"),
        ("4², 2³, 2⁻⁵", "four squared two cubed two to the power of minus five"),
        ("2e-3", "two times ten to the power of minus three"),
        ("6 - 2 * 3 + 1", "six minus two times three plus one"),
        ("$2.01, £0.50", "two dollars and one cent fifty pence"),
        ("€3.00, 5 €, $1.5m", "three euros five euros one point five million dollars"),
        ("₹1,00,000", "one hundred thousand rupees"),
        ("-4°C", "minus four degrees celsius"),
        ("mp3", "mp three"),
        ("9" * 5000, " ".join(["nine"] * 5000)),
        ("don't stop 七", "don't stop 七"),
    ],
    ids=lambda text: text[:12],
)
def test_spell_numbers_converts_digits_to_english_words(text, expected):
    assert spell_numbers(normalize_text(text)) == expected


@pytest.mark.parametrize(
    ("texts", "language", "expected"),
    [
        (SPELLED_TEXTS, None, True),
        (SPELLED_TEXTS, "en-GB", True),
        (SPELLED_TEXTS * 7 + ["play an mp3"], None, True),
        ([*SPELLED_TEXTS, "flight 825"], None, False),
        (SPELLED_TEXTS, "de-DE", False),
        (["réveille moi à six heures", "deux billets"], None, False),
    ],
)
def test_has_spelled_numbers_requires_english_number_words_and_few_digits(
    tmp_path, texts, language, expected
):
    rows = ({"text": text, "language": language} for text in texts)
    table = read_dataset(str(write_jsonl(tmp_path / "rows.jsonl", rows)))
    assert has_spelled_numbers(table) == expected


def test_evaluation_only_asr_column_is_spelled_but_does_not_affect_detection(
    create_harness, tmp_path
):
    rows = [
        {"split": split, "text": text, "wav2vec2": text, "whisper": "at 7:30", "intent": text[:2]}
        for split in ("train", "dev", "test")
        for text in SPELLED_TEXTS
    ]
    rows[-1] |= {"text": "at 7:30", "annotation": "at [time : 7:30]", "pos": "IN CD"}
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    table = create_harness(f"data={{path: {path}, columns: {{asr: wav2vec2}}}}").resolved_spec.table
    assert {*table["asr.whisper"].to_pylist()} == {"at seven thirty"}
    assert get_slots(select_splits(table, "test")) == [None, None, [("time", "seven thirty")]]
    assert table["tags"].null_count == len(table)


def test_predict_spells_digits_only_if_the_manifest_sets_spells_numbers(finished_sweep, tmp_path):
    _, results = finished_sweep
    model_directory = shutil.copytree(results.directory / "model", tmp_path / "model")

    def count_distinct_confidences():
        predictions = Model.load(model_directory).predict(["At 7!", "at seven"])
        return len({prediction["confidence"] for prediction in predictions})

    # The tiny data set has one number word, which is too few to set spells_numbers.
    assert count_distinct_confidences() == 2
    manifest_path = model_directory / "model.json"
    manifest = json.loads(manifest_path.read_text())
    manifest_path.write_text(json.dumps(manifest | {"spells_numbers": True}))
    assert count_distinct_confidences() == 1


def test_sweep_on_the_sample_data_set_sets_spells_numbers(create_harness):
    harness = create_harness("data.path=sample", "search.trials=1", "params.epochs=1")
    harness.run_search()
    manifest = json.loads(harness.context.get_model_directory(0).read_file("model.json"))
    assert manifest["spells_numbers"] is True
