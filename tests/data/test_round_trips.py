"""Rows that are written in any supported format are read back unchanged."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slutune.data.config import DataConfig
from slutune.data.dataset import read_dataset
from slutune.data.table import get_slots
from slutune.text.normalization import normalize_text
from workbooks import build_workbook


def write_csv(path, rows):
    with path.open("w", encoding="utf-8", newline="") as output:
        writer = csv.DictWriter(output, rows[0], delimiter="\t" if path.suffix == ".tsv" else ",")
        writer.writeheader()
        writer.writerows(rows)


def write_xlsx(path, rows):
    workbook = build_workbook(
        calls=[list(rows[0]), *([row[name] for name in rows[0]] for row in rows)]
    )
    for row in workbook["calls"].iter_rows():
        for cell in row:
            cell.data_type = "s"  # otherwise a leading "=" makes the cell a formula
    workbook.save(path)


WRITERS = {
    "csv": write_csv,
    "tsv": write_csv,
    "jsonl": lambda path, rows: path.write_text("\n".join(map(json.dumps, rows))),
    "json": lambda path, rows: path.write_text(json.dumps(rows, indent=1)),
    "parquet": lambda path, rows: pq.write_table(pa.Table.from_pylist(rows), path),
    "xlsx": write_xlsx,
}
EDGE_CASE_STRINGS = st.sampled_from(
    ["null", "NA", "007", "1e5", "1.10", "True", "=1", 'a "b', "a,b;c|d"]
)
CHARACTERS = st.characters(categories=["L", "M", "N", "P", "S"]) | st.sampled_from(" \t\n,\"'")
TEXTS = EDGE_CASE_STRINGS | st.text(CHARACTERS, max_size=12)
SLOTS_BY_ANNOTATION = {
    "": None,
    "at [time : six] [date : may 1]": [("time", "six"), ("date", "may 1")],
    "[a:b]": [("a", "b")],
}
ROWS = st.fixed_dictionaries(
    {
        "text": TEXTS.filter(str.strip),
        "asr": TEXTS,
        "intent": EDGE_CASE_STRINGS | st.sampled_from(["", "3", "größe"]),
        "split": st.sampled_from(["train", "dev", "test"]),
        "annotation": st.sampled_from(list(SLOTS_BY_ANNOTATION)),
    }
)


@pytest.mark.parametrize("suffix", WRITERS)
@settings(derandomize=True, max_examples=30, database=None, deadline=None)
@given(rows=st.lists(ROWS, min_size=1, max_size=5))
def test_every_format_preserves_rows_in_a_round_trip(tmp_path_factory, suffix, rows):
    path = tmp_path_factory.mktemp("round_trip") / f"calls.{suffix}"
    WRITERS[suffix](path, rows)
    table = read_dataset(DataConfig(path=str(path), empty_asr="silence"))
    assert table.select(["text", "asr", "intent", "split"]).to_pylist() == [
        {name: normalize_text(row[name]) for name in ("text", "asr")}
        | {"intent": row["intent"] or None, "split": row["split"]}
        for row in rows
    ]
    assert get_slots(table) == [SLOTS_BY_ANNOTATION[row["annotation"]] for row in rows]


@pytest.mark.parametrize(
    ("tokens", "slots"),
    [
        ("""['i', "'m", 'in', 'new york']""", "['O', 'O', 'O', 'B-city']"),
        ("""['i' "'m" 'in'\n 'new york']""", "['O' 'O' 'O'\n 'B-city']"),
        (r"""["i", "\u2019m", "in", "new york"]""", "[{'type': 'city', 'value': 'new york'}]"),
    ],
)
def test_list_literals_in_csv_cells_are_parsed(tmp_path, tokens, slots):
    write_csv(tmp_path / "a.csv", [{"tokens": tokens, "slots": slots}])
    table = read_dataset(str(tmp_path / "a.csv"))
    assert table["text"].to_pylist() == ["i'm in new york"]
    assert get_slots(table) == [[("city", "new york")]]
