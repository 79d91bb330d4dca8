"""Tests of the JSON reader."""

import json

import pytest

from slutune.core.errors import UserError
from slutune.data.dataset import read_dataset


@pytest.mark.parametrize(
    "document",
    [
        {"train": [{"text": "a", "intent": 1}]},
        {"version": "2", "data": [{"text": "a", "intent": 1}]},
        {"name": "calls", "utterances": [{"text": "a", "intent": 1}]},
        {"train": {"text": ["a"], "intent": [1]}, "test": []},
        {"text": ["a"], "intent": [1]},
        {"text": {"0": "a"}, "intent": {"0": 1.0}},
        {"text": "a", "intent": "1", "slots": []},
    ],
)
def test_read_json_accepts_each_supported_structure(read_content, document):
    table = read_content(json.dumps(document), "a.json")
    assert table.select(["text", "intent"]).to_pylist() == [{"text": "a", "intent": "1"}]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"train": [{"text": "a"}], "test": ["b"]}, "test, record 1: 'b' must be an object"),
        ({"0": {"text": "a"}, "1": {"text": "b"}}, 'not a table.*orient="records"'),
        ({"columns": ["text"], "data": [["a"]]}, 'not a table.*orient="records"'),
    ],
)
def test_read_json_rejects_an_unsupported_structure(read_content, document, message):
    with pytest.raises(UserError, match=message):
        read_content(json.dumps(document), "a.json")


def test_json_and_json_lines_are_detected_by_content(read_content):
    assert read_content('[\n{"text": "a"}\n]', "a.jsonl") == read_content('{"text": "a"}', "a.json")


def test_read_json_orders_train_before_test(read_content):
    splits = {"test": [{"text": "b"}], "train": [{"text": "a"}]}
    assert read_content(json.dumps(splits), "a.json")["split"].to_pylist() == ["train", "test"]


def test_top_level_metadata_is_not_read_as_a_row(tmp_path):
    rows = [{"text": "a", "intent": "x"}, {"text": "b", "intent": "y"}]
    (tmp_path / "all.json").write_text(json.dumps({"reference": "a paper", "utterances": rows}))
    assert read_dataset(str(tmp_path / "all.json"))["text"].to_pylist() == ["a", "b"]
