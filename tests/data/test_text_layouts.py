"""Tests of files without a header or an extension, token lines, pairs, and a file per intent."""

import json

import pytest
from openpyxl import Workbook

from data_fixtures import write_files
from slutune.core.errors import UserError
from slutune.data.config import DataConfig
from slutune.data.dataset import read_dataset, read_raw_tables
from slutune.data.table import get_metadata, get_slots

PAIRS = [("Hi, there", "greet"), ("stop", "end"), ("good morning", "greet"), ("quit now", "end")]
EXPECTED_COLUMNS = {
    "text": ["hi there", "stop", "good morning", "quit now"],
    "intent": ["greet", "end", "greet", "end"],
}


def format_pairs(template):
    return "".join(template.format(*pair) + "\n" for pair in PAIRS)


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("a.csv", format_pairs('"{}",{}')),
        ("a.csv", "\n" + format_pairs("{};{};")),
        ("a.csv", "sep=,\n# Exported today\n,\n" + format_pairs('"{}",{}')),
        ("a.tsv", format_pairs("{1}\t{0}")),
        ("a.txt", format_pairs("{}\t{}")),
        ("a", "intent|text\n" + format_pairs("{1}|{0}")),
        ("a", format_pairs('{{"text": "{}", "intent": "{}"}}')),
        ("a.json", json.dumps(PAIRS)),
        ("a.json", json.dumps({"data": [pair[::-1] for pair in PAIRS]})),
        ("a.train", json.dumps([("Utterance", "label"), *PAIRS])),
    ],
)
def test_text_and_intent_are_detected_by_content(read_content, file_name, content):
    table = read_content(content, file_name)
    assert table.select(["text", "intent"]).to_pydict() == EXPECTED_COLUMNS


def test_worksheet_without_a_header_is_read_with_a_warning(tmp_path):
    workbook = Workbook()
    workbook.active.append(["Exported intents"])
    for pair in PAIRS:
        workbook.active.append([None, *pair])
    workbook.save(tmp_path / "a.xlsx")
    table = read_dataset(str(tmp_path / "a.xlsx"))
    assert table.select(["text", "intent"]).to_pydict() == EXPECTED_COLUMNS
    assert "text and intent, starting at row 2" in get_metadata(table).warnings[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("question,goal\n" + format_pairs('"{}",{}'), "no column of utterances"),
        ("a.wav,x\nb.wav,x\nc.wav,y\nd.wav,y\n", "no column of utterances"),
        (format_pairs('"{}",{}') + "well, hello,greet\n", "line 5: the table has 2 fields"),
    ],
)
def test_ambiguous_file_without_a_header_is_rejected(read_content, content, message):
    with pytest.raises(UserError, match=message):
        read_content(content)


def test_out_of_scope_pairs_are_read_into_their_splits(tmp_path):
    keys = ("oos_test", "val", "train", "oos_train", "extra")
    write_files(tmp_path, {"a.json": json.dumps({key: [[key, "x"]] for key in keys})})
    tables = list(read_raw_tables(DataConfig(path=str(tmp_path))))
    assert [(table.split, *table.get_cells("text")) for table in tables] == [
        ("train", "train"),
        ("train", "oos_train"),
        ("dev", "val"),
        ("test", "oos_test"),
    ]
    assert tables[0].warnings == [f"{tmp_path / 'a.json'}: not read: extra."]


def test_column_of_two_token_lists_is_not_read_as_pairs(read_content):
    table = read_content('{"tokens": [["at", "six"]]}', "a.json")
    assert table["text"].to_pylist() == ["at six"]


def test_list_of_pairs_rejects_another_element(read_content):
    with pytest.raises(UserError, match=r"record 2: \['b'\] must be a pair"):
        read_content('[["a", "x"], ["b"]]', "a.json")


@pytest.mark.parametrize(
    "content",
    [
        "room O\n# B-number\n5 I-number\ngo#book\n\nhi O\ngreet\n",
        "go#book\nroom\tO\n#\tB-number\n5\tI-number\n\n\ngreet\nhi\tO",
        "# intent = go#book\nroom  O\n# B-number\n5 I-number\n\n# intent: greet\nhi O\n",
    ],
)
def test_token_lines_are_read_with_the_intent_in_any_position(read_content, content):
    table = read_content(content, "a.txt")
    assert table["intent"].to_pylist() == ["go#book", "greet"]
    assert get_slots(table) == [[("number", "# 5")], []]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a O\nx\nb O\ny\n", "line 2: 'x' has no tag"),
        ("a O\nnew york B-city\nb O\nx\n", "line 2: a token line must have a token and a tag"),
    ],
)
def test_malformed_token_line_is_rejected(read_content, content, message):
    with pytest.raises(UserError, match=message):
        read_content(content, "a.txt")


def test_each_text_file_is_an_intent(tmp_path):
    files = {"book_train.txt": "a seat\n\nyes, two\n", "go_on.txt": "more", "README.txt": "data"}
    table = read_dataset(str(write_files(tmp_path, files)))
    assert table.select(["text", "intent", "split"]).to_pydict() == {
        "text": ["a seat", "yes two", "more"],
        "intent": ["book_train", "book_train", "go_on"],
        "split": ["train"] * 3,
    }
    assert "not read: README.txt" in get_metadata(table).warnings[1]


@pytest.mark.parametrize(
    "files",
    [
        {"sentences.txt": "a b\nc d\n", "labels.txt": "x\ny\n"},
        {"monday.txt": "a b\tx\nc d\ty\n", "tuesday.txt": "e f\tx\n"},
        {"1.txt": "a b\n", "2.txt": "c d\n"},
    ],
)
def test_file_names_of_other_layouts_are_not_read_as_intents(tmp_path, files):
    with pytest.raises(UserError, match=r"no train, dev or test split|no column of utterances"):
        read_dataset(str(write_files(tmp_path, files)))


@pytest.mark.parametrize(
    ("names", "expected_splits"),
    [
        (["trainset/a.csv", "devset/a.csv", "test_set/a.csv"], ["train", "dev", "test"]),
        (["train", "test", "LICENSE", "vocab.txt"], ["train", "test"]),
        (["atis.train", "atis.test"], ["train", "test"]),
        (["train.csv", "train.txt", "test.txt"], ["train", "test"]),
    ],
)
def test_splits_are_inferred_without_a_table_extension(tmp_path, names, expected_splits):
    table = read_dataset(str(write_files(tmp_path, dict.fromkeys(names, "text,intent\na,x\n"))))
    assert table["split"].to_pylist() == expected_splits


def test_format_1_sweep_still_skips_a_testset_directory(tmp_path):
    write_files(tmp_path, dict.fromkeys(["train.csv", "testset/a.csv"], "text,intent\na,x\n"))
    config = DataConfig(path=str(tmp_path))
    assert read_dataset(config)["split"].to_pylist() == ["train", "test"]
    assert read_dataset(config.to_format_1())["split"].to_pylist() == ["train"]
