"""Tests of `add_asr_hypotheses`, which implements `slutune data speak`."""

import json

import pytest

from slutune.core.errors import UserError
from slutune.data import speech_synthesis
from slutune.data.asr_augmentation import add_asr_hypotheses
from slutune.data.config import DataConfig
from slutune.data.dataset import read_dataset


def run_augmentation(input_path, output_path):
    """Call `add_asr_hypotheses`, and return the arguments of its `on_progress` calls."""
    progress_calls = []
    add_asr_hypotheses(
        DataConfig(path=str(input_path)),
        output_path,
        voices=["en_US-ljspeech-medium"],
        recognizer="facebook/wav2vec2-base-960h",
        snr=(40, 40),
        seed=0,
        on_progress=lambda *counts: progress_calls.append(counts),
    )
    return progress_calls


def test_output_has_an_asr_column_and_all_input_fields(tmp_path):
    row = {"text": "Good morning!", "intent": "greet", "speaker": 4}
    input_path, output_path = tmp_path / "input.jsonl", tmp_path / "output.jsonl"
    input_path.write_text(json.dumps(row))
    run_augmentation(input_path, output_path)
    assert json.loads(output_path.read_text()) == row | {"asr": "good morning"}
    assert read_dataset(str(output_path))["asr"].to_pylist() == ["good morning"]


def test_directory_input_keeps_its_splits_and_reports_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(
        speech_synthesis, "synthesize_hypotheses", lambda texts, **_: [text[1:] for text in texts]
    )
    for split in ("train", "test"):
        (tmp_path / f"{split}.csv").write_text(f"Utterance,label\nPlay {split},7\n")
    output_path = tmp_path / "output.jsonl"
    assert run_augmentation(tmp_path, output_path) == [(0, 2), (1, 2), (2, 2)]
    table = read_dataset(str(output_path)).select(["split", "text", "asr", "intent"])
    assert table.to_pylist() == [
        {"split": split, "text": f"play {split}", "asr": f"lay {split}", "intent": "7"}
        for split in ("train", "test")
    ]


def test_existing_output_file_is_not_overwritten(tiny_data):
    with pytest.raises(UserError, match="exists already"):
        run_augmentation(tiny_data, tiny_data)
