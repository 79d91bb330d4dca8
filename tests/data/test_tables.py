"""Header detection, column roles and cell parsing in tabular files."""

import json

import pytest

from slutune.core.errors import UserError
from slutune.data.table import get_metadata, get_slots, hash_table

CANONICAL_CSV = 'text,asr,intent,split\n"Café, now",cafe,3,train\nnull,,7,dev\n'
CSV_VARIANTS = {
    "BOM and CRLF": "\ufeff" + CANONICAL_CSV.replace("\n", "\r\n"),
    "CR": CANONICAL_CSV.replace("\n", "\r"),
    "semicolons": "text;asr;intent;split\nCafé, now;cafe;3;train\nnull;;7;dev\n",
    "sep line": "sep=;\ntext;asr;intent;split\nCafé, now;cafe;3;train\nnull;;7;dev",
    "quoted tabs": 'text\tasr\tintent\tsplit\nCafé now\tcafe\t"3"\ttrain\n \nnull\t\t"7"\tdev',
    "title": "Transcript,,,\n\nExported, by me\n" + CANONICAL_CSV,
    "title with column names": "Transcript,Whisper,,\n\n" + CANONICAL_CSV,
    "blank rows": CANONICAL_CSV.replace("train\n", "train\n\n  \n,,,\n") + ",,,\n\n",
    "column aliases": CANONICAL_CSV.replace(
        "text,asr,intent,split", " Utterance,HYPOTHESIS ,Label,Partition"
    ),
    "split aliases": CANONICAL_CSV.replace("dev", " Validation"),
    "spaces": 'split, text, asr, intent\ntrain, "Café, now", cafe, "3"\ndev, null, , 7\n',
    "trailing delimiter": CANONICAL_CSV.replace("\n", ",\n"),
    "pandas": ',text,asr,intent,split\n0,"Café,\nnow",cafe,3.0,train\n1,null,,7.0,dev\n',
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_a_csv_variant_is_read_as_the_canonical_table(read_content, variant):
    assert read_content(CSV_VARIANTS[variant]) == read_content(CANONICAL_CSV)
    assert hash_table(read_content(CSV_VARIANTS[variant])) == hash_table(
        read_content(CANONICAL_CSV)
    )


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_non_utf8_file_requires_data_encoding(read_content, encoding):
    with pytest.raises(UserError, match=r"line [12]: .*data\.encoding"):
        read_content(CANONICAL_CSV.encode(encoding))
    assert read_content(CANONICAL_CSV.encode(encoding), encoding=encoding) == read_content(
        CANONICAL_CSV
    )


def test_numerically_equal_labels_remain_distinct(read_content):
    labels = ["1", "1.0", "01", "1.10", "1.1"]
    table = read_content("text,intent\n" + "".join(f"a,{label}\n" for label in labels))
    assert table["intent"].to_pylist() == labels


def test_configured_columns_take_precedence_over_detected_columns(read_content):
    columns = {"text": "Raw User Query", "asr": "transcript", "intent": "goal", "slots": "none"}
    table = read_content("raw user query,text,transcript,goal,tags\na,b,c,d,e\n", columns=columns)
    assert [table[name][0].as_py() for name in ("text", "asr", "intent")] == ["a", "c", "d"]
    assert get_metadata(table).ignored_columns == ["tags", "text"]


def test_multiple_asr_columns_are_all_retained_and_hashed(read_content):
    content = "text,asr_big,small asr,asr_confidence\na,B,,0.5\n"
    assert read_content(content).to_pylist()[0]["asr"] is None
    table = read_content(content, columns={"asr": "asr_big"})
    hypotheses = {name: table[name][0].as_py() for name in table.column_names if "asr" in name}
    assert hypotheses == {"asr": "b", "asr.asr_big": "b", "asr.small_asr": ""}
    modified_table = read_content(content.replace(",,", ",c,"), columns={"asr": "asr_big"})
    assert hash_table(table) != hash_table(modified_table)


@pytest.mark.parametrize(
    "fields",
    [
        {"text": "To New York, Rome today", "bio": "O B-city I-city B-city I-day"},
        {"text": "to new york rome today", "tags": "['O', 'B-city', 'I-city', 'B-city', 'B-day']"},
        {
            "tokens": ["to", "new york", "rome", "today"],
            "slots": ["O", "B-city", "B-city", "B-day"],
        },
        {"text": "x", "annotation": "to [city: New York] [city :Rome][day : today]"},
    ],
)
def test_all_slot_notations_yield_the_same_slots(read_content, fields):
    table = read_content(json.dumps(fields) + "\n" + json.dumps(fields), "a.jsonl")
    assert get_slots(table) == [[("city", "new york"), ("city", "rome"), ("day", "today")]] * 2


def test_inline_slot_annotations_are_extracted_from_the_text_column(read_content):
    table = read_content("text\nWake me at [time : 7:30].\nstop\n", columns={"slots": "text"})
    assert table["text"].to_pylist() == ["wake me at 7:30", "stop"]
    assert get_slots(table) == [[("time", "7:30")], []]


def test_a_two_row_csv_header_is_merged_or_rejected(read_content):
    table = read_content("Text,ASR,,\n,Google,Whisper,wav2vec2\na b,a,b,c\n")
    assert (table["text"].to_pylist(), table["asr.whisper"].to_pylist()) == (["a b"], ["b"])
    with pytest.raises(UserError, match="line 2: this repeats the header"):
        read_content("Utterance,,Intent\ntyped,recognized,Intent\na b,a,x\n")


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "zip", "json", "pkl"])
def test_content_that_does_not_match_the_file_extension_is_rejected(read_content, suffix):
    with pytest.raises(UserError, match=rf"a\.{suffix}"):
        read_content(CANONICAL_CSV, f"a.{suffix}")
