"""Intent columns, out-of-scope labels, split columns, and warnings about ignored columns."""

import re

import pytest

from slutune.core.errors import UserError
from slutune.data.statistics import compute_statistics
from slutune.data.table import get_metadata, select_in_scope_rows


@pytest.mark.parametrize(
    ("content", "columns", "expected"),
    [
        ("text,category\na,x#y\n", {}, ["x#y"]),
        ("text,category,intent\na,x,y\n", {}, ["y"]),
        ("text,category,scenario,action\na,x,y,z\n", {}, ["y_z"]),
        ("text,action,b\na,x,y\nb,x,\nc,,\n", {"intent": ["action", "B"]}, ["x_y", "x", None]),
        ("text,scenario,intent\na,s,x\nb,t,x\nc,t,y\n", {}, ["s_x", "t_x", "t_y"]),
        ("text,scenario,intent\na,s,x\nb,t,x\n", {"scenario": "none"}, ["x", "x"]),
        ("text,scenario,intent\na,s,x\nb,t,y\n", {}, ["x", "y"]),
        ("text,scenario,intent\na,s,s_x\nb,t,s_x\n", {}, ["s_x", "s_x"]),
        ("text,scenario,intent\na,s,oos\nb,t,oos\nc,t,y\n", {}, [None, None, "y"]),
        ("text,labels\nat six,O B-time\n", {}, [None]),
    ],
)
def test_intent_is_built_from_its_columns(read_content, content, columns, expected):
    assert read_content(content, columns=columns)["intent"].to_pylist() == expected


def test_intent_parts_that_join_to_one_name_are_rejected(read_content):
    with pytest.raises(UserError, match=r"\['x_y', 'z'\] and \['x', 'y_z'\] to the intent 'x_y_z'"):
        read_content("text,a,b\nhi,x_y,z\nbye,x,y_z\n", columns={"intent": ["a", "b"]})


def test_list_of_intents_is_rejected(read_content):
    with pytest.raises(UserError, match="A row has one intent"):
        read_content('{"text": "hi", "intents": ["x", "y"]}', "a.jsonl")


@pytest.mark.parametrize(
    ("label", "expected_texts"),
    [(None, ["c", "d", "e"]), ("other", ["a", "b", "d", "e"]), ("none", [*"abcde"])],
)
def test_out_of_scope_rows_are_kept_and_counted_separately(read_content, label, expected_texts):
    content = "text,intent\na,OOS\nb,NO_NODES_DETECTED\nc,other\nd,x\ne,\n"
    table = read_content(content, out_of_scope_label=label)
    assert select_in_scope_rows(table)["text"].to_pylist() == expected_texts
    statistics = compute_statistics(table, 128)
    row_count = len(expected_texts)
    assert (statistics["rows"]["train"], statistics["out_of_scope"]) == (row_count, 5 - row_count)
    assert (statistics["intents"], statistics["unlabelled"]) == (row_count - 1, 1)


@pytest.mark.parametrize(
    ("header", "cells", "columns", "expected"),
    [
        ("training", ["TRUE", "false"], {}, ["train", "test"]),
        ("is_test", ["1", ""], {}, ["test", "train"]),
        ("is_dev,is_test", ["1,0", "0,1", "0,0"], {}, ["dev", "test", "train"]),
        ("holdout", ["yes", "no"], {"split": "holdout"}, ["test", "train"]),
        ("set", ["train", "val"], {}, ["train", "dev"]),
        ("training", ["true", "false"], {"split": "none"}, ["train", "train"]),
        ("train", ["ICE 5", "TGV 7"], {}, ["train", "train"]),
        ("is_valid", ["true", "false"], {}, ["train", "train"]),
    ],
)
def test_split_is_read_from_flags_or_names(read_content, header, cells, columns, expected):
    content = f"text,{header}\n" + "".join(f"hi,{cell}\n" for cell in cells)
    assert read_content(content, columns=columns)["split"].to_pylist() == expected


def test_transcript_is_the_hypothesis_next_to_a_human_transcript(read_content):
    [row] = read_content("transcript,human_transcript\nmake me,wake me\n").to_pylist()
    assert (row["text"], row["asr"]) == ("wake me", "make me")


@pytest.mark.parametrize(
    "content",
    [
        "text,intent,\na,x,1\nb,y,2\nc,y,3\n",
        "text,intent,\na,x,\nb,y,check this\nc,y,\n",
        '"text","intent"\n"1","a","x"\n"2","b","y"\n"3","c","y"\n',
        ",text,intent\n0,a,x\n1,b,y\n2,c,y\n",
    ],
)
def test_unnamed_column_is_skipped(read_content, content):
    columns = read_content(content).select(["text", "intent"]).to_pydict()
    assert columns == {"text": ["a", "b", "c"], "intent": ["x", "y", "y"]}


def test_overflow_into_an_unnamed_column_is_rejected(read_content):
    with pytest.raises(UserError, match="line 3: the header has 2 fields"):
        read_content("text,intent,\na,x,\nb, please,y\nc,y,\n")


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("goal", "xxyy", "No row has an intent, .* --set data.columns.intent=goal"),
        ("verb,object", ["a,b", "a,c", "d,b", "d,c"], r"data.columns.intent=\[verb, object\]"),
        ("intent,ner", ["x,1"], "'ner' is not read, .* data.columns.slots=ner"),
        ("intent,parse", ["x,at [time : six]"], "data.columns.slots=parse"),
        ("intent,marks", ["x,O B-time"], "data.columns.slots=marks"),
        ("intent,fold", ["x,1"], "data.columns.split=fold"),
        ("intent,use", ["x,train", "x,train", "x,other"], "data.columns.split=use"),
        ("intent,speaker", ["x,a", "x,b", "x,c"], "data.columns.id=speaker"),
    ],
)
def test_ignored_column_that_fits_a_role_causes_a_warning(read_content, header, cells, expected):
    content = f"text,{header}\n" + "".join(f"at six,{cell}\n" for cell in cells)
    [warning] = get_metadata(read_content(content)).warnings
    assert re.search(expected, warning)
