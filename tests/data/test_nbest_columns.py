"""N-best lists in list columns, in numbered columns and in the responses of ASR services."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from slutune.core.errors import UserError
from slutune.data.numbers import spell_table_numbers
from slutune.data.statistics import compute_statistics
from slutune.data.table import get_asr_columns, get_nbest_lists, hash_table

REFERENCES = ["wake me up", "call ann"]
LISTS = [[("Make me up.", -1.0), ("make me up", -2.0), ("wake me up", -3.0)], [("tall ann", -4.0)]]


def build_numbered_cells(items):
    cells = {}
    for rank, (text, score) in enumerate([*items, (None, None), (None, None)][:3]):
        cells |= {f"hyp{rank}": text, f"hyp{rank}_score": score}
    return cells


def build_objects(items, text_key="hyp"):
    return [{text_key: text, "score": score} for text, score in items]


CELL_BUILDERS = {
    "objects": lambda items: {"nbest": build_objects(items)},
    "numbered": build_numbered_cells,
    "parallel": lambda items: dict(
        zip(["hypotheses", "scores"], map(list, zip(*items, strict=True)), strict=True)
    ),
    "with best": lambda items: {"asr": items[0][0], "nbest": build_objects(items)},
    "response": lambda items: {
        "reply": {"results": [{"alternatives": build_objects(items, "transcript")}]}
    },
}


def serialize_rows(rows, suffix):
    if suffix == "jsonl":
        return "".join(json.dumps(row) + "\n" for row in rows)
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO())
        return buffer.getvalue()
    writer = csv.DictWriter(output := io.StringIO(), rows[0])  # It writes Python literals.
    writer.writeheader()
    writer.writerows(rows)
    return output.getvalue()


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("form", CELL_BUILDERS)
def test_each_form_gives_the_same_lists_and_error_rates(read_content, form, suffix):
    rows = [
        {"text": text, "intent": "x"} | CELL_BUILDERS[form](items)
        for text, items in zip(REFERENCES, LISTS, strict=True)
    ]
    table = read_content(serialize_rows(rows, suffix), f"a.{suffix}")
    assert get_nbest_lists(table) == [[("make me up", -1), ("wake me up", -3)], [("tall ann", -4)]]
    assert table["asr"].to_pylist() == ["make me up", "tall ann"]
    statistics = compute_statistics(table, 128)
    assert (statistics["wer"], statistics["oracle_wer"]) == (2 / 5, 1 / 5)
    assert statistics["nbest"] == {"rows": 2, "hypotheses": 3}


def test_null_is_a_missing_list_and_an_empty_list_is_silence(read_content):
    rows = [{"text": "a", "nbest": cell} for cell in (None, [], "b | c")]
    table = read_content(serialize_rows(rows, "jsonl"), "a.jsonl")
    assert table["asr"].to_pylist() == [None, "", "b"]
    assert get_nbest_lists(table) == [None, [("", None)], [("b", None), ("c", None)]]


def test_lists_of_one_hypothesis_equal_a_plain_column(read_content):
    plain_table = read_content("text,asr\na,[noise] b\n")
    assert hash_table(read_content("text,asr\na,['b']\n")) == hash_table(plain_table)


@pytest.mark.parametrize(
    ("header", "columns"), [("asr_1,asr_2", {"asr": "asr_1"}), ("asr_v1,asr_v2", {})]
)
def test_selected_or_versioned_columns_are_separate_recognizers(read_content, header, columns):
    table = read_content(f"text,{header}\na,b,c\n", columns=columns)
    assert list(get_asr_columns(table)) == header.split(",")
    assert get_nbest_lists(table) == [None]


def test_only_the_selected_recognizer_keeps_its_lists(read_content):
    content = "text,google_1,google_2,whisper_1,whisper_2\na,b,c,d,e\n"
    table = read_content(content, columns={"asr": "whisper"})
    assert get_nbest_lists(table) == [[("d", None), ("e", None)]]
    assert table["asr.google"].to_pylist() == ["b"]


def test_number_spelling_merges_equal_hypotheses(read_content):
    table = spell_table_numbers(read_content("asr_1,asr_2,asr_3\nat 6,at six,at 7\n"))
    assert get_nbest_lists(table) == [[("at six", None), ("at seven", None)]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('text,nbest\na,"[""b"", ""c"\n', "'nbest' is neither valid JSON nor a Python literal"),
        ("text,asr_1,asr_2,score_1,score_2\na,b,c,1,high\n", "'asr_1 to asr_2' has the score"),
        ("text,nbest,scores\na,['b'],\"[1, 2]\"\n", "'nbest' must have one hypothesis for each"),
        ('text,nbest\na,"[""\\ud800""]"\n', "'nbest' contains a lone surrogate"),
    ],
)
def test_malformed_list_is_rejected(read_content, content, message):
    with pytest.raises(UserError, match=f"line 2: {message}"):
        read_content(content)
