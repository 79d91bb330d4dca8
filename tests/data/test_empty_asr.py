"""An empty ASR cell is silence or a missing hypothesis, and `data.empty_asr` says which."""

import pytest

from slutune.core.errors import UserError
from slutune.data.config import DataConfig
from slutune.data.dataset import prepare_dataset, read_dataset
from slutune.data.findings import inspect_table
from slutune.data.table import hash_table
from tiny import write_jsonl
from workbooks import build_workbook


def create_rows(row_count, empty_count, empty_value=""):
    return [
        {"text": f"call {index}", "asr": empty_value if index < empty_count else "all"}
        for index in range(row_count)
    ]


def format_rows(rows, delimiter=","):
    return "\n".join(map(delimiter.join, [rows[0].keys(), *(row.values() for row in rows)]))


@pytest.mark.parametrize(("file_name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t")])
def test_many_empty_cells_are_rejected(read_content, file_name, delimiter):
    with pytest.raises(UserError, match=r"'asr' is empty in 4 of 10 rows.*data.empty_asr=missing"):
        read_content(format_rows(create_rows(10, 4), delimiter), file_name)


def test_many_empty_worksheet_cells_are_rejected(tmp_path):
    rows = [["text", "asr"], ["call Ann", "all an"], ["call Bo"], ["call Cy"]]
    build_workbook(calls=rows).save(tmp_path / "a.xlsx")
    with pytest.raises(UserError, match="'asr' is empty in 2 of 3 rows"):
        read_dataset(str(tmp_path / "a.xlsx"))


@pytest.mark.parametrize(("meaning", "json_value"), [("missing", None), ("silence", "")])
def test_csv_with_empty_asr_key_equals_jsonl(read_content, tmp_path, meaning, json_value):
    csv_table = read_content(format_rows(create_rows(10, 4)), empty_asr=meaning)
    json_table = read_dataset(
        str(write_jsonl(tmp_path / "a.jsonl", create_rows(10, 4, json_value)))
    )
    assert csv_table["asr"].to_pylist() == [json_value] * 4 + ["all"] * 6
    assert hash_table(csv_table) == hash_table(json_table)


def test_rare_empty_cells_are_silence(read_content):
    table = read_content(format_rows(create_rows(1000, 16)))
    assert table["asr"].to_pylist().count("") == 16


def test_empty_cells_of_non_speech_references_are_silence(read_content):
    table = read_content("text,asr\n[noise],\n[cough],\ncall Ann,all an\n")
    assert table["asr"].to_pylist() == ["", "", "all an"]


def create_rows_with_empty_test_split():
    train_rows = [row | {"split": "train"} for row in create_rows(500, 0)]
    return train_rows + [row | {"split": "test"} for row in create_rows(5, 5)]


def test_limit_applies_to_each_split(read_content):
    with pytest.raises(UserError, match="'asr' is empty in 5 of 5 test rows, first in line 502"):
        read_content(format_rows(create_rows_with_empty_test_split()))


@pytest.mark.parametrize("empty_asr", [None, "silence", "missing"])
@pytest.mark.parametrize(("suffix", "normalization"), [("jsonl", "spoken-2"), ("csv", "spoken-1")])
def test_accepted_excess_warns_unless_the_key_is_set(tmp_path, suffix, normalization, empty_asr):
    rows = create_rows_with_empty_test_split()
    write_jsonl(tmp_path / "a.jsonl", rows)
    (tmp_path / "a.csv").write_text(format_rows(rows))
    config = DataConfig(path=str(tmp_path / f"a.{suffix}"), empty_asr=empty_asr)
    remarks = inspect_table(prepare_dataset(config, normalization), None).remarks
    remarks = [remark for remark in remarks if "No row has an intent" not in remark]
    if empty_asr:
        assert not remarks
    else:
        [remark] = remarks
        assert "in 5 of 5 test rows" in remark
        assert "data.empty_asr=missing" in remark
        assert ("new sweep name" in remark) == (normalization == "spoken-1")
