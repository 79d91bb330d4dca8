"""`slutune compare`: the pairing of test rows, the intervals and the output formats."""

import csv
import io
import json
import math
import shutil
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from markdown_it import MarkdownIt
from scipy.stats import t as t_distribution

from cli_runner import invoke_cli
from slutune.data.table import SCHEMA
from slutune.report.table_formats import format_latex_table

FORMAT_1_ARCHIVE = Path(__file__).parents[1] / "fixtures/format_1/results.tar.xz"
SPECIAL_NAME = "=a_b|*c* <i>&$x$ \\ 100% \x1b[31m"
ROW_COUNT = 100


@pytest.fixture(scope="module")
def format_1_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format-1")
    with tarfile.open(FORMAT_1_ARCHIVE) as archive:
        archive.extractall(directory)
    return directory / "results"


@pytest.fixture
def write_sweep(format_1_results, tmp_path):
    """A function that stores a sweep with the given predictions in `tmp_path`."""

    def write_sweep(name, rows, normalization="spoken-2", **summary_overrides):
        source, directory = format_1_results / "finished-dri-gan", tmp_path / name
        directory.mkdir(parents=True)
        overrides = {
            "sweep.json": {"normalisation": normalization},
            "summary.json": summary_overrides,
        }
        for file_name, values in overrides.items():
            content = json.loads((source / file_name).read_text()) | values
            (directory / file_name).write_text(json.dumps(content))
        schema = SCHEMA.append(pa.field("predicted", pa.string()))
        pq.write_table(pa.Table.from_pylist(rows, schema), directory / "predictions.parquet")
        return directory

    return write_sweep


def build_rows(incorrect_indices=()):
    return [
        {
            "text": f"text {index}",
            "intent": "a",
            "predicted": "b" if index in incorrect_indices else "a",
        }
        for index in range(ROW_COUNT)
    ]


def compare_as_json(*arguments):
    return json.loads(invoke_cli("compare", *arguments, "--format", "json").stdout)


def test_interval_is_paired_whatever_the_row_order(write_sweep):
    first = write_sweep("first", build_rows(incorrect_indices=range(30)))
    second = write_sweep("second", build_rows(incorrect_indices=range(20))[::-1])
    baseline, result = compare_as_json(first, second)
    assert (baseline["baseline"], baseline["difference"], result["baseline"]) == (
        None,
        None,
        "first",
    )
    # The variance of the mean of ten ones and 90 zeros, plus the pseudo-count.
    half_width = t_distribution.ppf(0.975, 99) * math.sqrt(0.1 * 0.9 / 99 + 100**-2)
    expected = {"difference": 0.1, "low": 0.1 - half_width, "high": 0.1 + half_width}
    assert result["difference"] == pytest.approx(expected | {"finding": "better"})


@pytest.mark.parametrize("overrides", [{"text": "other"}, {"asr": "other"}, {"intent": "b"}])
def test_sweep_is_paired_only_with_one_that_has_the_same_rows(write_sweep, overrides):
    rows = build_rows()
    other_rows = [rows[0] | overrides, *rows[1:]]
    all_rows = {"a": rows, "b": other_rows, "c": rows[1:], "d": other_rows, "e": rows}
    directories = [write_sweep(name, rows) for name, rows in all_rows.items()]
    baselines = [result["baseline"] for result in compare_as_json(*directories)]
    assert baselines == [None, None, None, "b", "a"]
    assert "none is paired" in invoke_cli("compare", *directories[:2]).stdout


def test_rows_are_paired_across_normalization_versions(write_sweep):
    rows = build_rows()
    old = write_sweep("old", [rows[0] | {"text": "3 4"}, *rows[1:]], normalization="spoken-1")
    new = write_sweep("new", [rows[0] | {"text": "3-4"}, *rows[1:]])
    other = write_sweep("other", [row | {"asr": "other"} for row in rows])
    assert [item["baseline"] for item in compare_as_json(old, new, other)] == [None, "old", None]


@pytest.mark.parametrize("metric", ["accuracy", "macro_f1"])
def test_format_1_difference_equals_that_of_the_stored_scores(format_1_results, metric):
    names = ["finished-dri-gan", "finished-moe-slu"]
    first, second = compare_as_json(*names, "--out", format_1_results, "--metric", metric)
    expected_difference = second["test"][metric] - first["test"][metric]
    assert second["difference"]["difference"] == pytest.approx(expected_difference)
    assert (second["method"], second["latency_ms"]) == ("moe-slu", None)


@pytest.mark.parametrize("metric", ["span_f1", "slu_f1"])
def test_slot_metric_is_compared_among_sweeps_that_have_it(format_1_results, tmp_path, metric):
    source = format_1_results / "finished-moe-slu"
    copy = shutil.copytree(source, tmp_path / "perfect")
    table = pq.read_table(copy / "predictions.parquet")
    table = table.drop_columns("predicted_slots").append_column("predicted_slots", table["slots"])
    pq.write_table(table, copy / "predictions.parquet")
    no_slots = format_1_results / "finished-dri-gan"
    _, baseline, result = compare_as_json(no_slots, source, copy, "--metric", metric)
    assert result["baseline"] == "finished-moe-slu"
    assert result["difference"]["difference"] == pytest.approx(1 - baseline["test"][metric])
    error = invoke_cli("compare", no_slots, "--metric", metric, expected_status=2).stderr
    assert "none of the sweeps has that test score" in error


def test_every_format_shows_a_name_as_text(write_sweep):
    members = [{"candidate": name, "weight": 0.5} for name in "ab"]
    model = {"members": members, "dev": {}, "latency_ms": 1.5, "size_mb": 20}
    directories = [
        write_sweep(SPECIAL_NAME, build_rows()),
        write_sweep("second", build_rows(range(5)), model=model),
    ]
    outputs = {
        name: invoke_cli("compare", *directories, "--format", name).stdout
        for name in ("table", "markdown", "latex", "csv", "json")
    }
    assert not any("\x1b" in output for output in outputs.values())
    shown_name = SPECIAL_NAME.replace("\x1b", r"\x1b")
    assert json.loads(outputs["json"])[0]["sweep"] == SPECIAL_NAME
    assert outputs["table"].splitlines()[1].startswith(shown_name)
    assert {"ensemble", "−5.0", "1.50", "20.0"} <= set(outputs["table"].splitlines()[2].split())
    _, record = csv.DictReader(io.StringIO(outputs["csv"]))
    assert record["baseline"] == f"'{shown_name}"
    assert float(record["difference"]) == pytest.approx(-0.05)
    tokens = MarkdownIt("js-default", {"html": True}).parse(outputs["markdown"])
    cells = [[child.content for child in token.children] for token in tokens if token.children]
    assert cells.count([shown_name]) == 2
    assert outputs["latex"].count(r"=a\_b\textbar{}{*}c{*} \textless{}i\textgreater{}\&\$x\$") == 2


def test_latex_table():
    assert format_latex_table([["name", "%"], ["[a]--{^~\\#}", "−1"]], {1}).splitlines() == [
        r"\begin{tabular}{lr}",
        r"\hline",
        r"name & \% \\",
        r"\hline",
        r"{[}a]-{}-\{\textasciicircum{}\textasciitilde{}\textbackslash{}\#\} & $-$1 \\",
        r"\hline",
        r"\end{tabular}",
    ]


def test_directory_of_sweeps_skips_an_unfinished_one(write_sweep, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("may/calls", "june/calls", "june/unfinished"):
        write_sweep(name, build_rows())
    (tmp_path / "june/unfinished/summary.json").unlink()
    result = invoke_cli("compare", "may", "june", "may/calls", "--format", "json")
    assert [item["sweep"] for item in json.loads(result.stdout)] == ["may/calls", "june/calls"]
    assert "unfinished has no published model" in result.stderr
    invoke_cli("compare", "may", "june/unfinished", expected_status=2)
    (tmp_path / "may/calls/predictions.parquet").write_bytes(b"")
    assert "is corrupt" in invoke_cli("compare", "may", expected_status=2).stderr
