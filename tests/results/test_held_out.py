"""`evaluate MODEL spec.yaml` scores only held-out rows, and a sweep keeps its normalization."""

import json
import shutil
from types import SimpleNamespace

import pytest

from cli_runner import invoke_cli
from slutune.core.errors import UserError
from slutune.data.config import DataConfig
from slutune.data.dataset import prepare_dataset
from slutune.data.table import get_metadata, hash_table, select_splits
from slutune.inference.manifest import Manifest
from slutune.orchestration.planning import resolve_sweep
from slutune.results.held_out import find_format_1_sweep, read_held_out_rows
from slutune.results.identity import initialize_sweep
from slutune.spec.resolved import load_training_table, read_spec, resolve_spec
from tiny import write_jsonl

ROWS = [
    {"text": f"{intent} number {index}", "asr": f"a {index}", "hyp": f"b {index}", "intent": intent}
    for intent in ("call", "play")
    for index in range(20)
]


def create_manifest(**values):
    return Manifest(
        method="linear",
        params={},
        intents=[],
        languages=[],
        encoders=[],
        precision="fp32",
        **values,
    )


def write_spec(directory, data_path, **data_values):
    spec = {"name": "calls", "method": "dri-gan", "data": {"path": str(data_path), **data_values}}
    (directory / "calls.yaml").write_text(json.dumps(spec))
    return directory / "calls.yaml"


def start_format_1_sweep(spec_path, output_directory):
    """Store the files that a format 1 sweep has before its first trial, and return its table."""
    _, directory = resolve_sweep(spec_path, ["data.empty_asr=silence"], str(output_directory))
    resolved_spec = resolve_spec(read_spec(spec_path), "spoken-1")
    initialize_sweep(directory, resolved_spec, resolved_spec.spec.encoders)
    (output_directory / "calls/optuna.db").touch()
    manifest_path = output_directory / "calls/sweep.json"
    manifest = json.loads(manifest_path.read_text())
    del manifest["normalisation"]
    manifest_path.write_text(json.dumps(manifest | {"format": 1}))
    return resolved_spec.table


def test_new_sweep_and_model_are_format_2_with_spoken_2(finished_sweep):
    for file_name in ("sweep.json", "model/model.json"):
        record = json.loads((finished_sweep[1].directory / file_name).read_text())
        assert (record["format"], record["normalisation"]) == (2, "spoken-2")


def test_evaluate_skips_or_rejects_training_rows(finished_sweep, tiny_data, tmp_path):
    results = finished_sweep[1]
    model_directory = shutil.copytree(results.directory / "model", tmp_path / "model")
    arguments = ["evaluate", model_directory, results.directory / "spec.yaml", "--json"]
    assert json.loads(invoke_cli(*arguments).stdout) == results.summary["test"]

    rows = [json.loads(line) for line in tiny_data.read_text().splitlines()]
    copied_row = next(row for row in rows if row["split"] == "train") | {"split": "test"}
    path = write_jsonl(tmp_path / "copied.jsonl", [*rows, copied_row])
    assert "whose text is in train or dev" in invoke_cli(*arguments, "--set", f"path={path}").stderr

    swapped_splits = {"train": "test", "dev": "dev", "test": "train"}
    write_jsonl(path, [row | {"split": swapped_splits[row["split"]]} for row in rows])
    result = invoke_cli(*arguments, "--set", f"path={path}", expected_status=2)
    assert "not the data that the model was trained on" in result.stderr


@pytest.mark.parametrize("model_format", [1, 2])
def test_sampled_test_split_is_returned_only_for_the_data_of_the_sweep(tmp_path, model_format):
    data_path = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    spec_path = write_spec(tmp_path, data_path, columns={"asr": "asr"})
    table = start_format_1_sweep(spec_path, tmp_path / "results")
    split_hashes = get_metadata(table).split_hashes if model_format == 2 else {}
    manifest = create_manifest(normalisation="spoken-1", split_hashes=split_hashes)

    def read_rows(*overrides, model_location=str(tmp_path / "results/calls/model")):
        sweep = find_format_1_sweep(model_location, str(spec_path), str(tmp_path), "calls")
        return read_held_out_rows(read_spec(spec_path, overrides), manifest, lambda: sweep)[0]

    expected_texts = select_splits(table, "test")["text"].to_pylist()
    assert read_rows()["text"].to_pylist() == expected_texts
    assert read_rows("data.columns.asr=hyp")["text"].to_pylist() == expected_texts
    if model_format == 1:
        with pytest.raises(UserError, match=r"has no sweep\.json"):
            read_rows(model_location="models:/calls/1")
    write_jsonl(data_path, [row | {"text": f"please {row['text']}"} for row in ROWS])
    with pytest.raises(UserError, match="not the data that the model was trained on"):
        read_rows()


def test_format_1_sweep_resumes_with_its_normalization_and_empty_cells(tmp_path):
    lines = (f"[Music] {row['text']} .5,,{row['intent']}\n" for row in ROWS)
    (tmp_path / "rows.csv").write_text("text,asr,intent\n" + "".join(lines))
    spec_path = write_spec(tmp_path, tmp_path / "rows.csv")
    with pytest.raises(UserError, match=r"data\.empty_asr"):
        resolve_sweep(spec_path, [], str(tmp_path / "results"))
    stored_table = start_format_1_sweep(spec_path, tmp_path / "results")
    table = resolve_sweep(spec_path, [], str(tmp_path / "results"))[0].table
    assert (table["text"][0].as_py(), table["asr"][0].as_py()) == ("music call number 0 5", "")
    assert hash_table(table) == hash_table(stored_table)


@pytest.mark.parametrize(
    ("spells_numbers", "expected"),
    [(False, "add .5 to 3 4 cups"), (True, "add point five to three to four cups")],
)
def test_spoken_1_model_input_has_no_tags_and_keeps_quantities(spells_numbers, expected):
    manifest = create_manifest(format=1, normalisation="spoken-1", spells_numbers=spells_numbers)
    assert manifest.preprocess_text("[Music] Add .5 to 3-4 cups") == expected


@pytest.mark.parametrize(
    ("rows", "is_sweep_data"),
    [(ROWS, True), (ROWS[:5], False), ([row | {"split": "dev"} for row in ROWS], False)],
)
def test_evaluate_scores_only_the_sampled_test_split_of_the_sweep_file(
    tmp_path, run_evaluate, rows, is_sweep_data
):
    data_path = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    spec = read_spec(write_spec(tmp_path, data_path, columns={"asr": "asr"}))
    table = resolve_spec(spec, "spoken-2").table
    manifest = create_manifest(split_hashes=get_metadata(table).split_hashes)
    write_jsonl(data_path, rows)
    scored_rows, stderr = run_evaluate(manifest, "model", data_path, "--set", "columns.asr=asr")
    expected_rows = select_splits(table, "test").to_pylist() if is_sweep_data else rows
    assert [row["text"] for row in scored_rows] == [row["text"] for row in expected_rows]
    assert ("only its sampled test split" in stderr) == is_sweep_data


def test_format_1_sweep_keeps_its_columns_labels_and_sampled_splits(tmp_path):
    rows = [
        {
            "text": f"call [ann](name) {index}",
            "asr": f"tall ann {index}",
            "scenario": "st"[index % 2],
            "intent": ["query", "cancel", "oos"][index % 3],
            "slots": [{"type": "name", "value": "Anna", "start": 6, "end": 9}],
            "nbest": ["a", "b"],
            "training": index % 5 > 0,
            "conversation_id": index // 4,
        }
        for index in range(60)
    ]
    config = DataConfig(path=str(write_jsonl(tmp_path / "rows.jsonl", rows)))
    # Commit c3ef1d3 computed this hash.
    assert hash_table(prepare_dataset(config, "spoken-1")) == "53aab6f881785da3"


@pytest.fixture
def run_evaluate(monkeypatch):
    """A function that runs `evaluate` with a manifest, and returns the scored rows and stderr."""

    def evaluate(manifest, *arguments, expected_status=0):
        rows = []
        model = SimpleNamespace(
            manifest=manifest, intents=[], evaluate=lambda table: rows.extend(table.to_pylist())
        )
        monkeypatch.setattr("slutune.api.load", lambda *_, **__: model)
        result = invoke_cli("evaluate", *arguments, "--json", expected_status=expected_status)
        return rows, result.stderr

    return evaluate


@pytest.fixture
def format_1_csv(tmp_path):
    """The CSV file of a format 1 sweep, with empty ASR cells and `oos`, and the sweep's table."""
    rows = (f"say {index},,{['call', 'play', 'oos'][index % 3]}\n" for index in range(40))
    (data_path := tmp_path / "rows.csv").write_text("text,asr,intent\n" + "".join(rows))
    return data_path, start_format_1_sweep(write_spec(tmp_path, data_path), tmp_path / "results")


def test_format_1_model_is_scored_on_the_sampled_test_split_of_its_csv(
    tmp_path, format_1_csv, run_evaluate
):
    data_path, table = format_1_csv
    manifest = create_manifest(format=1, normalisation="spoken-1")
    expected_texts = select_splits(table, "test")["text"].to_pylist()
    moved_path = data_path.rename(tmp_path / "moved.csv")
    for model_location in (tmp_path / "results/calls/model", "models:/calls/1"):
        rows, _ = run_evaluate(manifest, model_location, moved_path, "--out", tmp_path / "results")
        assert [row["text"] for row in rows] == expected_texts

    data_path.write_text("text,intent\nsay 1,oos\n")
    _, stderr = run_evaluate(
        manifest, tmp_path / "results/calls/model", data_path, expected_status=2
    )
    assert "not the data that the model was trained on" in stderr
    _, stderr = run_evaluate(manifest, tmp_path / "copied-model", data_path)
    assert "does not record its training rows" in stderr


def test_fetch_accepts_the_csv_of_a_format_1_sweep(tmp_path, format_1_csv, monkeypatch):
    monkeypatch.setattr("slutune.hub.download_model", lambda *_, **__: "cached")
    assert "cached" in invoke_cli("fetch", tmp_path / "results/calls/spec.yaml").stdout


@pytest.mark.parametrize("argument", ["rows.jsonl", "calls.yaml"])
def test_grown_data_is_scored_on_its_test_rows_that_were_not_in_train_or_dev(
    tmp_path, run_evaluate, argument
):
    """The one-row intents stay in train, until they grow and their sentences are sampled."""
    rows = [
        {
            "text": f"say {index}",
            "intent": f"rare {index % 20}" if index < 20 or index >= 80 else "ab"[index % 2],
        }
        for index in range(200)
    ]
    spec_path = write_spec(tmp_path, write_jsonl(tmp_path / "rows.jsonl", rows[:80]))
    old_table = load_training_table(read_spec(spec_path), "spoken-2")
    write_jsonl(tmp_path / "rows.jsonl", rows)
    new_table = load_training_table(read_spec(spec_path), "spoken-2")
    test_texts = set(select_splits(new_table, "test")["text"].to_pylist())
    trained_texts = set(select_splits(old_table, "train", "dev")["text"].to_pylist())
    assert test_texts & trained_texts

    manifest = create_manifest(split_hashes=get_metadata(old_table).split_hashes)
    scored_rows, stderr = run_evaluate(manifest, "model", tmp_path / argument)
    assert {row["text"] for row in scored_rows} == test_texts - trained_texts
    assert "whose text is in train or dev" in stderr


def test_intents_get_their_scenario_if_those_of_the_model_have_it(tmp_path, run_evaluate):
    (tmp_path / "new.csv").write_text("text,scenario,intent\nhi,ferry,query\n")
    manifest = create_manifest().model_copy(update={"intents": ["ferry_query", "bakery_query"]})
    [row], _ = run_evaluate(manifest, "model", tmp_path / "new.csv")
    assert row["intent"] == "ferry_query"
