"""Slots as Rasa's markup, as tags without B- and I-, and as offsets."""

import json

import pytest

from slutune.core.errors import UserError
from slutune.data.table import get_metadata, get_slots

TEXTS = ["🙂 Fly to São Paulo, then Rome", " Well, it's Oslo today"]
EXPECTED_SLOTS = [
    [("city", "são paulo"), ("city", "rome")],
    [("city", "oslo"), ("day", "today")],
]
EXCLUSIVE_OFFSETS_BY_UNIT = {
    "characters": [[(9, 18), (25, 29)], [(12, 16), (17, 22)]],
    "UTF-16 code units": [[(10, 19), (26, 30)], [(12, 16), (17, 22)]],
    "UTF-8 bytes": [[(12, 22), (29, 33)], [(12, 16), (17, 22)]],
    "words": [[(3, 5), (6, 7)], [(2, 3), (3, 4)]],
    "words and punctuation marks": [[(3, 5), (7, 8)], [(3, 4), (4, 5)]],
}


def format_jsonl(rows):
    return "".join(json.dumps({"intent": "x"} | row) + "\n" for row in rows)


@pytest.mark.parametrize("is_inclusive", [False, True])
@pytest.mark.parametrize("unit", EXCLUSIVE_OFFSETS_BY_UNIT)
def test_offset_convention_is_inferred_without_values(read_content, unit, is_inclusive):
    rows = [
        {
            "text": text,
            "entities": [
                {"entity": slot_type, "start": start, "end": end - is_inclusive}
                for (slot_type, _), (start, end) in zip(slots, spans, strict=True)
            ],
        }
        for text, slots, spans in zip(
            TEXTS, EXPECTED_SLOTS, EXCLUSIVE_OFFSETS_BY_UNIT[unit], strict=True
        )
    ]
    table = read_content(format_jsonl(rows), "a.jsonl")
    assert get_slots(table) == EXPECTED_SLOTS
    warnings = " ".join(get_metadata(table).warnings)
    assert (f"count {unit}, with" in warnings) == (is_inclusive or unit != "characters")


@pytest.mark.parametrize(
    "cell",
    [
        '[{"entity": "time", "start": 3, "end": 6, "value": 6}]',
        '[{"entity": "time", "startPos": 3, "endPos": 5}]',
        '[{"category": "time", "offset": 3, "length": 3}]',
        '[{"labels": ["time"], "start": 3, "end": 6, "text": "six"}]',
        "[{'entity': 'time', 'start': 1, 'stop': 1, 'text': 'six'}]",
        "[(3, 6, 'time')]",
        '{"entities": [[3, 6, "time"]]}',
        '{"start": [3], "end": [6], "label": ["time"]}',
        '{"time": "six"}',
        '[{"type": "time", "value": "six", "start": 40, "end": 43}]',
        "at [six](time:6) sharp",
        "O time O",
        "O S-time O",
        "O U_time O",
    ],
)
def test_slot_cell_notations_give_the_same_slot(read_content, cell):
    quoted_cell = cell.replace('"', '""')
    table = read_content(f'text,entities\nat six sharp,"{quoted_cell}"\n')
    assert get_slots(table) == [[("time", "six")]]


def test_offsets_are_valid_after_padding_and_decomposition_but_not_after_an_edit(read_content):
    texts = [*["café at six"] * 4, "  café at six", "cafe\u0301 at six"]
    rows = [{"text": text, "entities": [[8, 11, "time"]]} for text in texts]
    assert get_slots(read_content(format_jsonl(rows), "a.jsonl")) == [[("time", "six")]] * 6
    with pytest.raises(UserError, match=r"line 7: .* give 'aur', which splits a word"):
        read_content(format_jsonl([*rows, rows[0] | {"text": "the restaurant at six"}]), "a.jsonl")


def test_run_of_one_tag_is_one_slot(read_content):
    table = read_content("text,tags\nat six pm today,O time time day\nhi there,O O\n")
    assert get_slots(table) == [[("time", "six pm"), ("day", "today")], []]


def test_rasa_markup_in_the_text_column_gives_texts_and_slots(read_content):
    texts = [
        'At [7:30](time) in [NYC]{"entity": "city", "value": "New York", "role": "to"}',
        '[noise] [Rome][{"entity": "city"}, {"entity": "place"}]',
        "open [this](https://example.com)",
    ]
    table = read_content(format_jsonl({"text": text} for text in texts), "a.jsonl")
    assert table["text"].to_pylist()[:2] == ["at 7:30 in nyc", "rome"]
    assert get_slots(table) == [
        [("time", "7:30"), ("city", "nyc")],
        [("city", "rome"), ("place", "rome")],
        [],
    ]
    [warning] = get_metadata(table).warnings
    assert "are not used: role, value" in warning


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "at [six](time"}, r"write each entity as \[value\]\(type\)"),
        ({"text": "at [six]{entity: time}"}, "write each entity as"),
        ({"text": "at six", "entities": [[30, 33, "time"]]}, "fit neither the characters"),
        ({"text": "at six", "entities": [{"start": 3, "end": 6}]}, "with a type, a start and an"),
        (
            {"text": "at six", "entities": [{"label": "a", "start": 3, "end": 6, "text": "ten"}]},
            "give 'six', not 'ten'",
        ),
    ],
)
def test_malformed_entity_is_rejected(read_content, row, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        read_content(format_jsonl([row]), "a.jsonl")


def test_unfilled_template_in_a_table_is_reported_but_a_sound_is_not(read_content):
    table = read_content("text,intent\n{breath} stop,stop\nfly to {City},fly\n")
    [warning] = get_metadata(table).warnings
    assert "line 3: 'text' contains '{City}'" in warning
