"""Cross-lingual splits (`data.languages`)."""

import random

import pytest

from slutune.core.errors import UserError
from slutune.data.config import DataConfig
from slutune.data.dataset import prepare_dataset
from slutune.data.summary import summarize_table
from slutune.data.table import count_rows, get_metadata, select_splits
from slutune.spec.resolved import load_spec
from tiny import write_jsonl

LANGUAGES = {"anchor": "hi", "positive": "TE", "targets": ["ta"]}


def generate_parallel_rows(splits=("train", "train", "dev", "test")):
    return [
        {
            "id": sentence_id,
            "language": language,
            "split": splits[sentence_id % len(splits)],
            "text": f"{language} {sentence_id}",
            "intent": sentence_id // 4 % 2,
        }
        for sentence_id in range(40)
        for language in ("hi", "te", "ta", "bn")
    ]


@pytest.fixture
def prepare_rows(tmp_path):
    def write_and_prepare(rows, languages=LANGUAGES):
        path = write_jsonl(tmp_path / "all.jsonl", rows)
        return prepare_dataset(DataConfig(path=str(path), languages=languages))

    return write_and_prepare


def get_row_tuples(table, split, *column_names):
    return [
        tuple(row.values()) for row in select_splits(table, split).select(column_names).to_pylist()
    ]


def test_a_training_row_pairs_the_anchor_and_positive_texts_of_one_id(prepare_rows):
    rows = [row for row in generate_parallel_rows() if row["text"] not in ("te 0", "hi 1")]
    table = prepare_rows(rows)
    assert get_row_tuples(table, "train", "id", "language", "asr", "text", "intent")[:3] == [
        ("0", "hi", "hi 0", None, "0"),
        ("1", "hi", None, "te 1", "0"),
        ("12", "hi", "hi 12", "te 12", "1"),
    ]
    assert count_rows(table) == {"train": 20, "dev": 20, "test": 30}
    assert set(get_row_tuples(table, "dev", "language", "asr")) == {("hi", None), ("te", None)}
    assert ("ta", "ta 3") in get_row_tuples(table, "test", "language", "text")
    assert summarize_table(table).wer is None
    assert prepare_rows(random.Random(0).sample(rows, len(rows))) == table


def test_without_a_positive_language_training_rows_have_no_asr_text(prepare_rows):
    table = prepare_rows(generate_parallel_rows(), {"anchor": "hi", "targets": "ta"})
    assert get_row_tuples(table, "train", "asr", "text")[0] == (None, "hi 0")
    assert count_rows(table) == {"train": 20, "dev": 10, "test": 20}


def test_without_data_languages_all_languages_are_in_train(prepare_rows):
    assert count_rows(prepare_rows(generate_parallel_rows(), None)) == {
        "train": 80,
        "dev": 40,
        "test": 40,
    }


@pytest.mark.parametrize("splits", [("train", "train", "dev", "test"), ("train",)])
def test_target_language_rows_do_not_affect_train_or_dev(prepare_rows, splits):
    rng = random.Random(0)

    def corrupt_row(row):
        changes = {"id": rng.randrange(50), "text": f"hi {rng.randrange(40)}", "intent": "new"}
        return row | changes | {"split": rng.choice(["train", "dev", "test"])}

    rows = generate_parallel_rows(splits)
    clean = prepare_rows(rows)
    corrupted = prepare_rows([corrupt_row(row) if row["language"] == "ta" else row for row in rows])
    assert select_splits(corrupted, "train", "dev") == select_splits(clean, "train", "dev")
    assert get_metadata(corrupted).drawn_splits == get_metadata(clean).drawn_splits
    assert "translate a train or dev row" in get_metadata(corrupted).warnings[0]
    for table in (clean, corrupted):
        ids = [set(get_row_tuples(table, split, "id")) for split in ("train", "dev", "test")]
        assert sum(map(len, ids)) == len(set.union(*ids))
    test_languages = [language for [language] in get_row_tuples(clean, "test", "language")]
    assert test_languages.count("ta") == test_languages.count("hi") > 0


def test_ids_that_restart_in_each_split_are_prefixed_with_the_split(prepare_rows):
    rows = [
        row | {"id": row["id"] // 3} for row in generate_parallel_rows(("train", "dev", "test"))
    ]
    table = prepare_rows(rows)
    assert get_row_tuples(table, "train", "id", "asr", "text")[1] == ("train/1", "hi 3", "te 3")
    assert count_rows(table) == {"train": 14, "dev": 26, "test": 39}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intent": "x"}, "The intent of id 0 is '0' in hi and 'x' in te"),
        ({"split": "test"}, "The split of id 0 is 'train' in hi and 'test' in te"),
        ({"id": 1}, "The text of id 1 is .* one sentence of each language"),
        ({"id": None}, "paired by id, but 1 training rows have none"),
    ],
)
def test_inconsistent_translations_are_rejected(prepare_rows, changes, message):
    with pytest.raises(UserError, match=message):
        prepare_rows(
            [row | changes if row["text"] == "te 0" else row for row in generate_parallel_rows()]
        )


def test_rows_without_a_language_are_skipped_with_a_warning(prepare_rows):
    table = prepare_rows([*generate_parallel_rows(), {"text": "hello", "split": "train"}])
    assert get_metadata(table).warnings == ["Skipped 1 row with no language."]


def test_an_unknown_language_error_lists_the_available_languages(prepare_rows):
    with pytest.raises(UserError, match=r"names fr, .* Choose from: bn, hi, ta, te"):
        prepare_rows(generate_parallel_rows(), {"anchor": "fr"})


def test_massive_has_the_expected_cross_lingual_row_counts(shared_data):
    languages = {"anchor": "hi-IN", "positive": "te-IN", "targets": ["ta-IN"]}
    table = prepare_dataset(DataConfig(path=str(shared_data / "massive"), languages=languages))
    assert count_rows(table) == {"train": 11514, "dev": 2 * 2033, "test": 3 * 2974}
    assert (select_splits(table, "train")["asr"].null_count, table["text"].null_count) == (0, 0)


def test_moe_slu_rejects_a_positive_language(tiny_moe_spec, tmp_path):
    path = write_jsonl(tmp_path / "all.jsonl", generate_parallel_rows())
    with pytest.raises(UserError, match="pairs translations, but moe-slu"):
        load_spec(str(tiny_moe_spec), [f"data={{path: {path}, languages: {LANGUAGES}}}"])
