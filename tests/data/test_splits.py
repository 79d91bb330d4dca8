"""Sampling of missing splits, and label masking."""

from slutune.data.config import DataConfig
from slutune.data.dataset import prepare_dataset, read_dataset
from slutune.data.splits import complete_splits, mask_labels
from slutune.data.table import get_metadata, select_splits
from tiny import generate_utterances, write_jsonl


def get_split_texts(table, split):
    return set(select_splits(table, split)["text"].to_pylist())


def test_sampled_splits_share_no_sentence_and_ignore_the_row_order(tmp_path):
    rows = [
        row | {"split": None, "asr": hypothesis}
        for row in generate_utterances()
        for hypothesis in "ab"
    ]
    table, reversed_table = (
        complete_splits(read_dataset(str(write_jsonl(tmp_path / "all.jsonl", ordered_rows))))
        for ordered_rows in (rows, rows[::-1])
    )
    split_texts = [get_split_texts(table, split) for split in ("train", "dev", "test")]
    assert sum(map(len, split_texts)) == len({row["text"] for row in rows})
    assert split_texts[1] == get_split_texts(reversed_table, "dev")


def test_mask_labels_preserves_dev_test_and_one_training_label_per_intent(tiny_data):
    table = read_dataset(str(tiny_data))
    masked = mask_labels(table, 0.001, seed=0)
    remaining_intents = select_splits(masked, "train")["intent"].drop_null().to_pylist()
    assert sorted(remaining_intents) == ["alarm", "music", "weather"]
    assert select_splits(masked, "dev", "test") == select_splits(table, "dev", "test")
    assert mask_labels(table, 0.5, seed=0) != mask_labels(table, 0.5, seed=1)


def test_rows_that_share_an_id_or_a_text_are_sampled_into_the_same_split(tmp_path):
    """Two ids share each English text, so two German rows are linked transitively."""
    rows = [
        {
            "id": index,
            "language": language,
            "text": f"{language} {number}",
            "intent": index // 2 % 2,
        }
        for index in range(80)
        for language, number in [("en", index // 2), ("de", index)]
    ]
    table = prepare_dataset(DataConfig(path=str(write_jsonl(tmp_path / "all.jsonl", rows))))
    assignments = {(int(row["id"]) // 2, row["split"]) for row in table.to_pylist()}
    assert len(assignments) == 40
    assert {split for _, split in assignments} == {"train", "dev", "test"}
    assert get_metadata(table).drawn_splits == ["dev", "test"]
