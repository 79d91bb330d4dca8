"""The bundled sample. It is read with `json` only, so a reader bug cannot mask a data error."""

import json
import re
from collections import Counter
from itertools import combinations
from pathlib import Path

import pytest

SAMPLE_DIRECTORY = Path(__file__).parents[2] / "platform" / "slutune" / "data" / "sample"
ROW_COUNTS = {"train": 1030, "dev": 247, "test": 246}
SLOT_PATTERN = re.compile(r"\[([a-z]+) : ([^\[\]]+)\]")


def read_rows(*splits):
    files = (SAMPLE_DIRECTORY / f"{split}.jsonl" for split in splits)
    return [json.loads(line) for file in files for line in file.read_text("utf-8").splitlines()]


@pytest.mark.parametrize("split", ROW_COUNTS)
def test_each_split_has_the_expected_row_count_and_fields(split):
    rows = read_rows(split)
    assert len(rows) == ROW_COUNTS[split]
    for row in rows:
        assert list(row) == ["id", "text", "asr", "intent", "annotation", "template"]
        assert row["template"].startswith(row["intent"] + "/")


@pytest.mark.parametrize("field", ["id", "text"])
def test_ids_and_texts_are_unique_across_all_splits(field):
    assert len({row[field] for row in read_rows(*ROW_COUNTS)}) == sum(ROW_COUNTS.values())


@pytest.mark.parametrize("pair", list(combinations(ROW_COUNTS, 2)))
def test_splits_share_no_template(pair):
    first, second = ({row["template"] for row in read_rows(split)} for split in pair)
    assert not first & second
    # Two templates with different names could still have the same wording.
    first, second = (
        {SLOT_PATTERN.sub("_", row["annotation"]) for row in read_rows(split)} for split in pair
    )
    assert not first & second


def test_annotations_match_the_text():
    for row in read_rows(*ROW_COUNTS):
        assert SLOT_PATTERN.sub(r"\2", row["annotation"]) == row["text"]
        assert re.fullmatch(r"[a-z']+( [a-z']+)*", row["text"])


@pytest.mark.parametrize("split", ROW_COUNTS)
def test_every_intent_is_in_every_split(split):
    counts = Counter(row["intent"] for row in read_rows(split))
    assert counts.keys() == {row["intent"] for row in read_rows(*ROW_COUNTS)}
    assert len(counts) == 12
    assert min(counts.values()) >= 10


def test_every_dev_and_test_slot_type_occurs_in_train():
    def get_slot_types(rows):
        return {
            slot_type for row in rows for slot_type, _ in SLOT_PATTERN.findall(row["annotation"])
        }

    assert get_slot_types(read_rows("dev", "test")) <= get_slot_types(read_rows("train"))


@pytest.mark.parametrize("split", ROW_COUNTS)
def test_hypotheses_are_lowercase_and_most_differ_from_the_reference(split):
    rows = read_rows(split)
    assert all(row["asr"] == row["asr"].lower() for row in rows)
    assert len(rows) / 2 < sum(row["asr"] != row["text"] for row in rows) < len(rows)
