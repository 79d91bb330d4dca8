"""Held-out rows that are in train, and ids that contain their intent. Texts are model-written."""

import json

import numpy as np
import pyarrow as pa
import pytest

import tiny
from cli_runner import invoke_cli
from slutune.core.errors import UserError
from slutune.data.config import DataConfig
from slutune.data.dataset import prepare_dataset
from slutune.data.leakage import select_test_rows, validate_no_leakage
from slutune.data.statistics import compute_statistics
from slutune.data.summary import summarize_table
from slutune.data.table import SCHEMA, update_metadata
from slutune.inference.predictions import Predictions
from slutune.metrics.scorer import Scorer
from slutune.orchestration.planning import resolve_sweep

CONFIG = DataConfig(path="calls.csv")
TEXTS = [f"ring extension {number}" for number in range(20)]


def build_rows(split, texts, **columns):
    return [{"split": split, "text": text, "intent": "call", **columns} for text in texts]


def build_recordings(split, texts, takes):
    """Return a row for each text and take, each with a different hypothesis."""
    return [
        row | {"asr": f"{row['text']} {take}"} for row in build_rows(split, texts) for take in takes
    ]


def build_table(rows):
    return pa.Table.from_pylist(rows, SCHEMA)


LEAKED_ROWS = {
    "copy": build_rows("train", TEXTS) + build_rows("test", TEXTS[::-1]),
    "subset": build_rows("train", TEXTS) + build_rows("test", TEXTS[:5]),
    "one new row": build_rows("train", TEXTS) + build_rows("test", [*TEXTS, "hello"]),
    "dev": build_rows("train", TEXTS) + build_rows("dev", TEXTS),
    "repeated texts": build_rows("train", TEXTS * 3) + build_rows("test", TEXTS * 3),
    "recordings": build_recordings("train", TEXTS, "abc") + build_recordings("test", TEXTS, "a"),
    "zero-shot rows": build_rows("train", TEXTS, language="en")
    + build_rows("test", TEXTS, language="en")
    + build_rows("test", ["hallo"] * 50, language="de"),
}
HELD_OUT_ROWS = {
    "ordinary overlap": build_rows("train", TEXTS[:15]) + build_rows("test", TEXTS[10:]),
    "closed grammar": build_rows("train", TEXTS * 5) + build_rows("test", TEXTS),
    "new recordings": build_recordings("train", TEXTS, "ab")
    + build_recordings("test", TEXTS, "cd"),
    "new recordings of dev": build_recordings("train", TEXTS, "ab")
    + build_recordings("dev", TEXTS, "c")
    + build_recordings("test", TEXTS, "d"),
}


@pytest.mark.parametrize("name", LEAKED_ROWS)
def test_split_that_copies_train_is_refused_and_reported(name):
    table = build_table(LEAKED_ROWS[name])
    with pytest.raises(UserError, match=r"calls\.csv.* are in train, so the \w+ score is not held"):
        validate_no_leakage(table, CONFIG)
    [remark] = compute_statistics(table, 128)["remarks"]
    assert "not held out" in remark


@pytest.mark.parametrize("name", HELD_OUT_ROWS)
def test_independent_split_with_overlap_is_accepted_with_a_warning(name):
    table = build_table(HELD_OUT_ROWS[name])
    validate_no_leakage(table, CONFIG)
    assert "have a text that is also in train" in summarize_table(table).warnings[0]


@pytest.mark.parametrize("train_texts", [["hello"], TEXTS * 5])
def test_test_split_that_copies_dev_is_refused(train_texts):
    rows = build_rows("train", train_texts) + build_rows("dev", TEXTS) + build_rows("test", TEXTS)
    with pytest.raises(UserError, match=r"20 of 20 test rows \(100%\) are in dev"):
        validate_no_leakage(build_table(rows), CONFIG)


def test_leak_is_detected_in_the_anchor_language_of_paired_translations():
    train = [row | {"asr": row["text"], "text": "hallo"} for row in build_rows("train", TEXTS)]
    table = update_metadata(build_table(train + build_rows("test", TEXTS)), has_translations=True)
    assert all(select_test_rows(table)["in_train"].to_pylist())
    with pytest.raises(UserError, match=r"20 of 20 test rows \(100%\)"):
        validate_no_leakage(table, CONFIG)


@pytest.mark.parametrize("name", ["atis-slots", "slurp-tts", "phoneme-bert/atis.zip"])
def test_published_data_set_is_accepted(shared_data, name):
    config = DataConfig(path=str(shared_data / name))
    validate_no_leakage(prepare_dataset(config), config)


@pytest.mark.parametrize(
    ("train_texts", "expected"), [("ab", 0.5), ("d", 1.0), ("x", None), ("abcd", None)]
)
def test_unseen_accuracy_omits_the_rows_whose_text_is_in_train(train_texts, expected):
    table = build_table(build_rows("train", train_texts) + build_rows("test", "abcd"))
    scorer = Scorer(select_test_rows(table), ["call", "other"])
    scores = scorer.compute_scores(Predictions(np.eye(2)[[0, 0, 0, 1]]))
    assert (scores["accuracy"], scores.get("accuracy_unseen")) == (0.75, expected)


def test_texts_are_compared_with_their_numbers_spelled_if_the_model_spells_them():
    table = build_table(build_rows("train", ["ring two"]) + build_rows("test", ["ring 2"]))
    rows = select_test_rows(table, spells_numbers=True).select(["text", "in_train"])
    assert rows.to_pylist() == [{"text": "ring 2", "in_train": True}]


def test_sweep_refuses_ids_that_contain_the_intent_until_the_text_column_is_set(tmp_path):
    rows = [
        {
            "utt": f"wav/{row['intent'].title()}-{index}.wav",
            "query": row["text"],
            "intent": row["intent"],
        }
        for index, row in enumerate(tiny.generate_utterances())
    ]
    path = tiny.write_jsonl(tmp_path / "ids.jsonl", rows)
    [remark] = json.loads(invoke_cli("data", "check", path, "--json").stdout)["remarks"]
    assert "183 of 183 values of 'utt' are ids" in remark
    spec = {"name": "ids", "method": "dri-gan", "data": {"path": str(path)}}
    with pytest.raises(UserError, match=r"--set data\.columns\.text=query"):
        resolve_sweep(spec, [], str(tmp_path))
    resolve_sweep(spec, ["data.columns.text=query"], str(tmp_path))


@pytest.mark.parametrize("template", ["{intent}", "{intent} at {index}", "把{intent}调到{index}"])
def test_utterances_that_contain_their_intent_are_not_ids(read_content, template):
    lines = (f"{template.format(intent='alarm', index=index)},alarm\n" for index in range(9))
    validate_no_leakage(read_content("text,intent\n" + "".join(lines)), CONFIG)


@pytest.mark.parametrize(("text", "valid_row_count"), [("", 0), ("", 20), ("a ferry", 0)])
def test_ids_in_the_asr_column_are_refused_until_another_is_selected(
    read_content, text, valid_row_count
):
    lines = [f"{text},book_ferry_{index:04},a fairy,book_ferry\n" for index in range(9)]
    lines += ["a boat,a bolt,a bolt,book_ferry\n"] * valid_row_count
    content = "text,asr,decoded,intent\n" + "".join(lines)
    with pytest.raises(UserError, match=r"9 of 9 values of 'asr'.*data\.columns\.asr=decoded"):
        validate_no_leakage(read_content(content), CONFIG)
    validate_no_leakage(read_content(content, columns={"asr": "decoded"}), CONFIG)
