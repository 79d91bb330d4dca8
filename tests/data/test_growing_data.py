"""Lists and patterns of sources, and sampled splits that do not change when rows are added."""

import json
import random
from collections import Counter

import pytest

from data_fixtures import write_files
from slutune.core.errors import UserError
from slutune.data.config import DataConfig
from slutune.data.dataset import prepare_dataset, read_dataset
from slutune.data.table import get_intents, select_splits
from slutune.spec.resolved import read_spec
from tiny import write_jsonl

FILES = {
    "logs [old]/2026-01.csv": "query,intent\na,x\n",
    "logs [old]/2026-02.jsonl": '{"text": "b", "nbest": ["c", "d"], "label": "y"}',
    "logs [old]/more/[1].csv": "query,intent\ne,x\n",
    "logs [old]/more/1.csv": "query,intent\nf,x\n",
    "calls_test.csv": "query,intent\ng,x\n",
}


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["logs [old]/2026-*"], "a:train b:train"),
        (["logs [old]/**/*.csv"], "a:train f:train e:train"),
        (["logs [old]/more/[1].csv"], "e:train"),
        (["calls_test.csv", "*/2026-01.csv", "*/2026-0?.*"], "g:test a:train b:train"),
    ],
)
def test_sources_are_expanded_relative_to_the_spec(tmp_path, paths, expected):
    write_files(tmp_path, FILES)
    data = f"{{path: {paths}, columns: {{text: query}}}}"
    (tmp_path / "spec.yaml").write_text(f"method: linear\ndata: {data}")
    rows = read_dataset(read_spec(tmp_path / "spec.yaml").data).to_pylist()
    assert " ".join(f"{row['text']}:{row['split']}" for row in rows) == expected


@pytest.mark.parametrize(
    ("pattern", "message"), [("*.tsv", r"No data at .*\*\.tsv"), ("*/2026-*", "has no such column")]
)
def test_unmatched_pattern_or_column_is_rejected(tmp_path, pattern, message):
    write_files(tmp_path, FILES)
    config = DataConfig(path=str(tmp_path / pattern), columns={"text": "query", "id": "speaker"})
    with pytest.raises(UserError, match=message):
        read_dataset(config)


def sample_splits(tmp_path, *row_lists, **columns):
    paths = [str(write_jsonl(tmp_path / f"{i}.jsonl", rows)) for i, rows in enumerate(row_lists)]
    return prepare_dataset(DataConfig(path=paths, columns=columns))


def get_assignments(table, column_name="text"):
    return set(zip(table[column_name].to_pylist(), table["split"].to_pylist(), strict=True))


def create_rows(numbers):
    return [
        {"id": index, "text": f"sentence {number}", "intent": f"intent {number % 5}"}
        for index, number in enumerate(numbers)
    ]


def test_inserted_rows_and_files_change_no_split(tmp_path):
    old_assignments = get_assignments(sample_splits(tmp_path, create_rows(range(200))))
    shuffled_rows = create_rows(random.Random(0).sample(range(1500), 1500))
    table = sample_splits(tmp_path, create_rows(range(1400, 2000)), shuffled_rows)
    assignments = get_assignments(table)
    assert old_assignments < assignments
    assert len(assignments) == 2000
    counts = Counter(split for _, split in assignments)
    assert counts == pytest.approx({"train": 1445, "dev": 255, "test": 300}, abs=40)


def test_conversation_rows_share_a_stable_split_despite_common_phrases(tmp_path):
    rows = [
        {"conversation_id": number, "text": text, "intent": f"intent {number % 3}"}
        for number in range(200)
        for text in (f"request {number}", "yes")
    ]
    old_assignments = get_assignments(sample_splits(tmp_path, rows[101:301]), "id")
    assignments = get_assignments(sample_splits(tmp_path, rows), "id")
    assert old_assignments < assignments
    assert len(assignments) == 200
    assert Counter(split for _, split in assignments)["test"] == pytest.approx(30, abs=12)


@pytest.mark.parametrize(("name", "columns"), [("call_id", {}), ("user", {"id": "user"})])
def test_new_conversations_that_repeat_old_phrases_change_no_split(tmp_path, name, columns):
    generator = random.Random(0)
    rows = [
        {"id": 2 * number + turn, name: f"c{number}", "intent": "x"}
        | {"text": f"phrase {generator.randrange(500)}"}
        for number in range(400)
        for turn in range(2)
    ]
    old_assignments = get_assignments(sample_splits(tmp_path, rows[:200], **columns), "id")
    assignments = get_assignments(sample_splits(tmp_path, rows[::-1], **columns), "id")
    assert old_assignments < assignments
    assert len(assignments) == 400


def test_new_file_with_conversation_ids_changes_no_split_of_numbered_rows(tmp_path):
    rows = create_rows(range(100))
    turns = [{"call_id": i // 2, "text": f"turn {i}", "intent": "x"} for i in range(40)]
    old_assignments = get_assignments(sample_splits(tmp_path, rows))
    assert old_assignments < get_assignments(sample_splits(tmp_path, rows, turns))


def test_new_slot_value_changes_no_split_of_a_template(tmp_path):
    assignments = []
    for values in (["rye"], ["rye", "spelt"]):
        intent = {
            "name": "order",
            "samples": [f"order {count} {{bread}}" for count in range(40)],
            "slots": [{"name": "bread", "type": "Bread"}],
        }
        slot_type = {"name": "Bread", "values": [{"name": {"value": value}} for value in values]}
        path = tmp_path / "model.json"
        path.write_text(json.dumps({"intents": [intent], "types": [slot_type]}))
        assignments.append(get_assignments(prepare_dataset(DataConfig(path=str(path)))))
    assert assignments[0] < assignments[1]


@pytest.mark.parametrize(("name", "expected"), [("test_drive", "train"), ("test_data", "test")])
def test_pattern_of_rasa_files_distinguishes_intents_from_splits(tmp_path, name, expected):
    content = "nlu:\n- intent: a\n  examples: |\n    - hello"
    write_files(tmp_path, {"greet.yml": content, f"{name}.yml": content})
    assert read_dataset(str(tmp_path / "*.yml"))["split"].to_pylist() == ["train", expected]


def test_appended_duplicate_with_a_new_id_joins_the_split_of_the_original(tmp_path):
    rows = create_rows([*range(100), *range(100)])
    old_assignments = get_assignments(sample_splits(tmp_path, rows[:100], id="id"))
    assert get_assignments(sample_splits(tmp_path, rows, id="id")) == old_assignments


@pytest.mark.parametrize("seed", range(12))
def test_small_data_has_every_intent_in_train_and_no_empty_split(tmp_path, seed):
    texts_by_intent = {"a": "1234", "b": "1234", "rare": "123", "repeated": "1111"}
    rows = [
        {"text": f"{intent} {seed} {text}", "intent": intent}
        for intent, texts in texts_by_intent.items()
        for text in texts
    ]
    table = sample_splits(tmp_path, rows)
    assert get_intents(select_splits(table, "train")) == list(texts_by_intent)
    for split in ("dev", "test"):
        assert get_intents(select_splits(table, split)) in (["a"], ["b"], ["a", "b"])


def test_variants_of_an_out_of_scope_retrieval_intent_are_not_intents(read_content):
    table = read_content("text,intent\na,out_of_scope/other\nb,faq/hours\n")
    assert table["intent"].to_pylist() == [None, "faq/hours"]


def test_out_of_scope_rows_are_sampled_and_unlabeled_rows_are_not(tmp_path):
    rows = [
        {"text": f"{label} {i}", "intent": label} for i in range(40) for label in ("x", "oos", "")
    ]
    table = sample_splits(tmp_path, rows)
    held_out_rows = select_splits(table, "test").to_pylist()
    assert {(row["intent"], row["out_of_scope"]) for row in held_out_rows} == {
        ("x", False),
        (None, True),
    }
