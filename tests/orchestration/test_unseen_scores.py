"""The test scores without the rows whose text is in train."""

import json

import pyarrow.parquet as pq
import pytest

import tiny
from cli_runner import invoke_cli
from slutune.orchestration.planning import build_overview


def test_sweep_and_evaluate_report_the_same_unseen_accuracy(create_harness, tmp_path):
    rows = list(tiny.generate_utterances())
    rows += [row | {"split": "test"} for row in rows[:9]]
    path = tiny.write_jsonl(tmp_path / "data.jsonl", rows)
    harness = create_harness(f"data.path={path}", "search.trials=1", "search.verdict=off")
    summary = harness.run_sweep()
    assert "9 of 40 test rows (22%) have a text that is also in train." in summary.data.warnings
    unseen_rows = pq.read_table(harness.path / "predictions.parquet").to_pylist()[:31]
    correct_count = sum(row["predicted"] == row["intent"] for row in unseen_rows)
    assert summary.test["accuracy_unseen"] == pytest.approx(correct_count / 31)
    for data in (path, harness.path / "spec.yaml"):
        result = invoke_cli("evaluate", summary.model_directory, data, "--json")
        assert json.loads(result.stdout) == summary.test


def test_overview_and_summary_report_truncated_texts(create_harness, tiny_models):
    harness = create_harness(
        f"encoders=[{{model: {tiny_models['bert']}, max_tokens: 8}}]",
        "params={width: 16, epochs: 1, lambda: [0, 1]}",
        *("search.trials=1", "search.verdict=off"),
    )
    warnings = build_overview(harness.resolved_spec, harness.directory).data.warnings
    assert any("max_tokens of 8 truncates" in warning for warning in warnings)
    assert harness.run_sweep().data.warnings == warnings
