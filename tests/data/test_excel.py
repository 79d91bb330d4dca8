"""Tests of the Excel reader."""

import datetime

import pytest

from slutune.core.errors import UserError
from slutune.data.dataset import read_dataset
from slutune.data.table import get_metadata
from workbooks import build_workbook

ROWS_WITH_TITLE = [
    ["Calls"],
    [],
    [None, "Text", "Intent"],
    [None, 7, 1],
    [None, "b"],
    [],
    [None, "c"],
]


def save_and_read_workbook(workbook, directory):
    workbook.save(directory / "a.xlsx")
    return read_dataset(str(directory / "a.xlsx"))


def build_workbook_with_merged_header(*asr_names):
    rows = [["Text", "Intent", "ASR"], [None, None, *asr_names], ["a b", "x", "a", "b"]]
    workbook = build_workbook(calls=rows)
    for cell_range in ("A1:A2", "B1:B2", "C1:D1"):
        workbook["calls"].merge_cells(cell_range)
    return workbook


def test_merged_header_uses_the_recognized_names_of_its_lower_row(tmp_path):
    table = save_and_read_workbook(build_workbook_with_merged_header("Google", "Whisper"), tmp_path)
    rows = table.select(["text", "asr.google", "asr.whisper"]).to_pylist()
    assert rows == [{"text": "a b", "asr.google": "a", "asr.whisper": "b"}]


def test_merged_header_with_unrecognized_lower_names_is_rejected(tmp_path):
    with pytest.raises(UserError, match="row 2: this repeats the header"):
        save_and_read_workbook(build_workbook_with_merged_header("old", "new"), tmp_path)


def test_read_excel_handles_titles_number_formats_merged_cells_and_other_sheets(tmp_path):
    workbook = build_workbook(notes=[["Text"], ["ask Ann"]], calls=ROWS_WITH_TITLE)
    workbook["calls"]["B4"].number_format = "000"
    workbook["calls"].merge_cells("C4:C5")
    table = save_and_read_workbook(workbook, tmp_path)
    assert table.select(["text", "intent"]).to_pydict() == {
        "text": ["007", "b", "c"],
        "intent": ["1", "1", None],
    }
    assert "sheets not read: notes" in get_metadata(table).warnings[0]


def test_read_excel_infers_splits_from_sheet_names(tmp_path):
    workbook = build_workbook(
        Train=ROWS_WITH_TITLE, Test=ROWS_WITH_TITLE, test_notes=[["ask"], ["Ann"]]
    )
    assert (
        save_and_read_workbook(workbook, tmp_path)["split"].to_pylist()
        == ["train"] * 3 + ["test"] * 3
    )


@pytest.mark.parametrize(
    ("rows_by_sheet", "message"),
    [
        (
            {"a": [["text"], [datetime.time(7, 30)]]},
            "sheet a, row 2: 'text' contains a date or time",
        ),
        ({"a": [["text", "asr"], ["x", "=A2"]]}, "row 2: 'asr' contains a formula"),
        ({"train": [["text"], ["x"]], "test": [["query"], ["y"]]}, "sheet test has no column"),
        ({"a": [["text"], ["#NAME?"]]}, "Excel's error #NAME"),
        ({"a": [["text"], ["x"]], "b": [["text"], ["y"]]}, "several sheets: a, b"),
    ],
)
def test_read_excel_rejects_an_invalid_workbook(tmp_path, rows_by_sheet, message):
    with pytest.raises(UserError, match=message):
        save_and_read_workbook(build_workbook(**rows_by_sheet), tmp_path)
