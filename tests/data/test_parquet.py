"""Tests of the Parquet reader."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from slutune.core.errors import UserError
from slutune.data import limits
from slutune.data.dataset import read_dataset
from slutune.data.table import get_slots


def test_read_parquet_converts_column_types_and_skips_audio(tmp_path):
    columns = {
        "audio": [{"bytes": b"\xff", "path": "a.wav"}],
        "sentence": pa.array(["Hi there"], pa.large_string()),
        "label": pa.array(["greet"]).dictionary_encode(),
        "id": pa.array([3], pa.int8()),
        "bio": [["O", "B-place"]],
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    table = read_dataset(str(tmp_path / "a.parquet"))
    assert [table[name][0].as_py() for name in ("id", "text", "intent")] == [
        "3",
        "hi there",
        "greet",
    ]
    assert get_slots(table) == [[("place", "there")]]


def test_size_limit_applies_to_the_decoded_size_of_repeated_strings(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 100_000)
    pq.write_table(pa.table({"text": ["a" * 1000] * 1000}), tmp_path / "a.parquet")
    with pytest.raises(UserError, match="1,000 rows and 1,000,000 bytes"):
        read_dataset(str(tmp_path / "a.parquet"))


@pytest.mark.parametrize("to_list_feature", [lambda item: [item], lambda item: {"feature": item}])
def test_class_label_indices_are_decoded_to_names(tmp_path, read_content, to_list_feature):
    features = {
        "label": {"names": ["alarm", "music"], "_type": "ClassLabel"},
        "tags": to_list_feature({"names": ["O", "B-time"], "_type": "ClassLabel"}),
    }
    columns = {"text": ["at six", "play"], "label": [1, -1], "tags": [[0, 1], [0]]}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(columns, metadata=metadata), tmp_path / "a.parquet")
    table = read_dataset(str(tmp_path / "a.parquet"))
    assert table["intent"].to_pylist() == ["music", None]
    assert get_slots(table) == [[("time", "six")], []]
    with pytest.raises(UserError, match=r"record 1: 'tags' contains integers, \[0, 1\]"):
        read_content(json.dumps(columns), "a.json")
