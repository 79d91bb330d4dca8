"""The `slutune data check` command."""

import json

import pytest

from cli_runner import invoke_cli
from data_fixtures import write_files
from slutune.cli.data import resolve_data_argument
from slutune.cli.output.data_summary import format_data_summary
from slutune.data.config import DataConfig
from slutune.data.dataset import prepare_dataset, read_dataset
from slutune.data.summary import summarize_table

CALLS_CSV = f"""query,asr,intent,split,lang,speaker
Play jazz,play jas,music,train,en,1
play jazz!,play jazz,radio,train,en,2
play jazz,,music,test,en,3
play jazz,play jazz,taxi,dev,de,4
{"a " * 7},{"a " * 7},,train,en,5
"""
RARE_INTENTS_WARNING = (
    "Intents with fewer than 4 labeled train rows: music (1), radio (1). "
    "Their rows stay in train, and dev cannot score them."
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    spec = "method: dri-gan\ndata: {path: ../calls.csv}\nencoders: [{model: a/b, max_tokens: 8}]"
    monkeypatch.chdir(write_files(tmp_path, {"calls.csv": CALLS_CSV, "specs/a.yaml": spec}))


def run_check(*arguments):
    return invoke_cli("data", "check", *arguments).stdout


def test_check_prints_the_statistics_of_a_specs_data_as_json():
    statistics = json.loads(run_check("specs/a.yaml", "--set", "columns.text=query", "--json"))
    del statistics["hash"], statistics["columns"]
    assert statistics == {
        "rows": {"train": 3, "dev": 1, "test": 1},
        "unlabelled": 1,
        "intents": 3,
        "slot_types": 0,
        "wer": 3 / 15,
        "cer": None,
        "out_of_scope": 0,
        "oracle_wer": None,
        "oracle_cer": None,
        "nbest": None,
        "wer_by_asr": {},
        "cer_by_asr": {},
        "empty_hypotheses": 1,
        "languages": {
            "de": {"train": 0, "dev": 1, "test": 0},
            "en": {"train": 3, "dev": 0, "test": 1},
        },
        "shared_texts": {"train_dev": 0, "train_test": 1, "dev_test": 0},
        "labels_missing_from_train": {"dev": {"taxi": 1}, "test": {}},
        "conflicting_labels": 1,
        "truncated": 1,
        "max_tokens": 8,
        "ignored_columns": ["speaker"],
        "remarks": [RARE_INTENTS_WARNING],
    }


def test_check_prints_the_statistics_as_text():
    output = run_check("calls.csv", "--set", "data.columns.text=query")
    assert "3 train, 1 dev, 1 test" in output
    assert "text (query)" in output
    assert "dev: 1 row (taxi), counted as wrong" in output


def test_check_reports_the_wer_of_each_asr_column_without_a_selection(tmp_path):
    write_files(tmp_path, {"two.csv": "text,asr_a,asr_b\nx y,x y,x\n"})
    assert "asr_a 0.0%, asr_b 50.0%" in run_check("two.csv")


def test_check_reports_the_cer_of_scripts_without_word_spaces(tmp_path):
    rows = "text,asr\n打开厨房的灯,打开 除房的灯\nเปิดไฟ,เปิดไฟ\n"
    write_files(tmp_path, {"unspaced.csv": rows, "mixed.csv": rows + "lights on,light on\n"})
    statistics = json.loads(run_check("unspaced.csv", "--json"))
    assert (statistics["wer"], statistics["cer"]) == (None, 1 / 12)
    output = run_check("unspaced.csv")
    assert "CER          8.3%" in output
    assert "WER" not in output
    assert "WER 50.0%, CER 8.3%" in format_data_summary(summarize_table(read_dataset("mixed.csv")))


def test_sweep_summary_has_every_finding_of_check():
    table = read_dataset(DataConfig(path="calls.csv", columns={"text": "query"}))
    assert summarize_table(table, max_tokens=8).warnings == [
        RARE_INTENTS_WARNING,
        "1 of 1 test rows (100%) have a text that is also in train.",
        "Train lacks the dev intents of 1 row (taxi), counted as wrong.",
        "Texts with more than one intent: 1.",
        "The encoders' max_tokens of 8 truncates about 1 text.",
    ]


def test_data_without_hypotheses_gets_a_hint_about_the_speak_command(tmp_path):
    write_files(tmp_path, {"plain.csv": "text,intent\nx,y\n"})
    assert "slutune data speak" in run_check("plain.csv")
    warnings = summarize_table(prepare_dataset(DataConfig(path="plain.csv"))).warnings
    assert "slutune data speak" in warnings[-1]


def test_a_directory_takes_precedence_over_a_named_dataset(tmp_path):
    assert resolve_data_argument("atis") == (DataConfig(path="atis"), None)
    (tmp_path / "atis").mkdir()
    assert resolve_data_argument("atis").config.path == str(tmp_path / "atis")
    assert resolve_data_argument("specs/a.yaml").spec.name == "a"
