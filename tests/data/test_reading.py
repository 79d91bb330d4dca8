"""Reading JSON Lines files."""

import pytest

from slutune.core.errors import UserError
from slutune.data.dataset import read_dataset
from slutune.data.table import hash_table
from tiny import write_jsonl


def test_read_dataset_converts_json_lines_to_the_table_schema(tmp_path):
    rows = [
        {"id": 7, "text": "Call Bob!", "asr": "", "intent": 3, "split": "Validation"},
        {
            "text": "call Bob",
            "annotation": "call [person : Bob]",
            "pos": ["VB", "NNP"],
            "intent": "",
        },
        {"asr": "null", "intent": " call ", "language": "en"},
    ]
    table = read_dataset(str(write_jsonl(tmp_path / "calls.jsonl", rows)))
    assert table.to_pydict() == {
        "id": ["7", None, None],
        "split": ["dev", "train", "train"],
        "language": [None, None, "en"],
        "text": ["call bob", "call bob", None],
        "asr": ["", None, "null"],
        "intent": ["3", None, "call"],
        "scenario": [None, None, None],
        "action": [None, None, None],
        "slots": [None, [{"type": "person", "value": "bob"}], None],
        "tags": [None, ["VB", "NNP"], None],
    }


def test_a_byte_order_mark_and_crlf_do_not_change_the_table_hash(tmp_path, tiny_data):
    text = tiny_data.read_text().replace('"intent"', '"Intent "').replace("\n", "\r\n\r\n")
    (tmp_path / "windows.JSONL").write_bytes(text.encode("utf-8-sig"))
    windows_table = read_dataset(str(tmp_path / "windows.JSONL"))
    original_table = read_dataset(str(tiny_data))
    assert hash_table(windows_table) == hash_table(original_table)
    # Existing sweeps store this hash, so it must never change.
    assert hash_table(original_table) == "5e36cb33958fb144"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a",}', "not valid JSON"),
        (b'["a"]', "one object"),
        (b'{"text": "a", "Text": "b"}', "duplicate key"),
        (b'{"query": "a"}', "neither text nor an ASR hypothesis"),
        (b'{"text": "a", "intent": ["x", "y"]}', "'intent' must be one string"),
        (b'{"text": "a", "split": "tset"}', "Did you mean 'test'"),
        (b'{"text": "a", "annotation": "[time 5]"}', r"\[type : value\]"),
        (b'{"text": "a b", "pos": ["DT"]}', "one tag for each word"),
        (b'{"text": "caf\xe9"}', "not UTF-8.*data.encoding"),
        (b'{"text": "\\ud83d"}', "surrogate"),
    ],
)
def test_an_invalid_line_is_reported_with_its_line_number(tmp_path, line, message):
    (tmp_path / "bad.jsonl").write_bytes(b'{"text": "fine"}\n' + line)
    with pytest.raises(UserError, match=f"bad.jsonl, line 2: .*{message}"):
        read_dataset(str(tmp_path / "bad.jsonl"))


def test_slots_in_the_output_format_of_predict_are_parsed(tmp_path):
    path = write_jsonl(
        tmp_path / "a.jsonl", [{"text": "a", "slots": [{"type": "t", "value": "A!"}]}]
    )
    assert read_dataset(str(path))["slots"].to_pylist() == [[{"type": "t", "value": "a"}]]


def test_a_conflicting_row_split_and_an_unrecognized_split_file_are_rejected(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", [{"text": "a", "split": "test"}])
    with pytest.raises(UserError, match="its split is 'test', but the file is the train split"):
        read_dataset(str(tmp_path))
    write_jsonl(tmp_path / "eval.jsonl", [{"text": "a"}])
    with pytest.raises(UserError, match=r"has eval\.jsonl, but no dev\.jsonl or test\.jsonl"):
        read_dataset(str(tmp_path))
