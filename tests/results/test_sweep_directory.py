import json

import pytest

from slutune.core.errors import UserError
from slutune.results.records import SWEEP_FORMAT, TrialHistory
from slutune.results.sweep_directory import SweepDirectory
from slutune.storage.paths import StoragePath


@pytest.fixture
def directory(tmp_path):
    return SweepDirectory(StoragePath.from_path(tmp_path), "tiny")


def test_read_record_returns_the_written_record_or_none(directory):
    assert directory.read_record("history.json", TrialHistory) is None
    history = TrialHistory(objective="accuracy", seconds=1.5)
    directory.write_record("history.json", history)
    assert directory.read_record("history.json", TrialHistory) == history


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "EOF while parsing"),
        (b'{"objective": "accu', "EOF while parsing"),
        (b"\xff\xfe", "expected value"),
        (b"[]", ""),
        (b'{"format": "one"}', ""),
        (b"{}", "'objective' is invalid"),
        (b'{"objective": "accuracy", "trials": [{}]}', "'trials.0.number' is invalid"),
    ],
)
def test_read_record_rejects_corrupt_json(directory, content, reason):
    directory.root.write_file("history.json", content)
    with pytest.raises(UserError, match=f"history.json is corrupt: {reason}"):
        directory.read_record("history.json", TrialHistory)


def test_read_record_rejects_a_newer_format_before_validating_its_fields(directory):
    directory.root.write_file("history.json", json.dumps({"format": SWEEP_FORMAT + 1}).encode())
    with pytest.raises(UserError, match="was written by a newer slutune"):
        directory.read_record("history.json", TrialHistory)
