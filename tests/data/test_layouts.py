"""Tests of the published data set layouts, and of file discovery in directories."""

import json
import shutil

import pytest

from data_fixtures import build_slurp_row, build_spokencse_files, write_files
from slutune.core.errors import UserError
from slutune.data.config import DataConfig
from slutune.data.dataset import prepare_dataset, read_dataset
from slutune.data.statistics import compute_statistics
from slutune.data.summary import summarize_table
from slutune.data.table import get_distinct_texts, get_metadata, get_slots, select_splits
from tiny import write_jsonl


def write_phoneme_bert_files(directory, asr="what is\n\n", labels="DESC\nHUM\n"):
    for split in ("train", "valid"):
        (directory / split).mkdir(parents=True)
        (directory / split / "text_original.txt").write_text("What is it ?\nWho\u2028me ?\n")
        (directory / split / "en.classification.txt").write_text(asr)
        (directory / split / "labels.classification.txt").write_text(labels)
    return directory


def test_phoneme_bert_is_read_from_a_directory_or_a_zip_archive(tmp_path):
    table = read_dataset(str(write_phoneme_bert_files(tmp_path / "sets" / "trec")))
    assert table["split"].to_pylist() == ["train", "train", "dev", "dev"]
    assert table["text"].to_pylist()[:2] == ["what is it", "who me"]
    assert table["asr"].to_pylist()[:2] == ["what is", ""]
    (tmp_path / "sets" / "__MACOSX").mkdir()
    assert read_dataset(shutil.make_archive(tmp_path / "trec", "zip", tmp_path / "sets")) == table


@pytest.mark.parametrize("files", [{"asr": "what is\n"}, {"labels": "\nDESC\nHUM\n"}])
def test_phoneme_bert_files_with_unequal_line_counts_are_rejected(tmp_path, files):
    with pytest.raises(UserError, match="one line for each utterance"):
        read_dataset(str(write_phoneme_bert_files(tmp_path, **files)))


@pytest.mark.parametrize(
    ("name", "row_counts", "intent_count"),
    [
        ("phoneme-bert/trec6", [4361, 1091, 500], 6),
        ("phoneme-bert/trec6.zip", [4361, 1091, 500], 6),
        ("phoneme-bert/atis.zip", [3867, 967, 800], 8),
        ("atis-slots", [4478, 500, 893], 26),
        ("slurp", [0, 2033, 2974], 60),
        ("slurp/test.jsonl", [0, 0, 2974], 59),
        ("massive", [9 * 11514, 9 * 2033, 9 * 2974], 60),
        ("massive/ja-JP.jsonl", [11514, 2033, 2974], 60),
        ("slurp-tts", [11514, 2033, 2974], 60),
    ],
)
def test_published_data_set_has_the_expected_counts(shared_data, name, row_counts, intent_count):
    summary = summarize_table(read_dataset(str(shared_data / name)))
    assert (list(summary.rows.values()), summary.intents) == (row_counts, intent_count)


def test_slots_from_annotates_every_row_of_published_atis(shared_data):
    slots_path = str(shared_data / "atis-slots")
    table = read_dataset(
        DataConfig(path=str(shared_data / "phoneme-bert/atis"), slots_from=slots_path)
    )
    assert (len(table), table["slots"].null_count) == (5634, 0)
    statistics = compute_statistics(read_dataset(slots_path), 128)
    assert sum(statistics["labels_missing_from_train"]["test"].values()) == 5


def test_seq_in_directory_is_read_and_its_slots_are_joined_by_text(tmp_path):
    files = {"seq.in": "What is IT\nfly\n", "seq.out": "O B-a I-a\nO\n", "label": "x#y\nz\n"}
    write_files(tmp_path / "tagged" / "test", files)
    tagged_table = read_dataset(str(tmp_path / "tagged"))
    assert (tagged_table["intent"].to_pylist(), get_slots(tagged_table)) == (
        ["x#y", "z"],
        [[("a", "is it")], []],
    )
    asr_path = str(write_phoneme_bert_files(tmp_path / "asr"))
    joined_table = read_dataset(DataConfig(path=asr_path, slots_from=str(tmp_path / "tagged")))
    assert get_slots(joined_table) == [[("a", "is it")], None] * 2
    assert "lacks the slots of 2 rows" in get_metadata(joined_table).warnings[0]
    with pytest.raises(UserError, match="has slots for no text"):
        read_dataset(DataConfig(path=asr_path, slots_from="sample"))


def test_split_directory_with_an_unrecognized_name_is_rejected(tmp_path):
    write_phoneme_bert_files(tmp_path)
    (tmp_path / "valid").rename(tmp_path / "eval")
    with pytest.raises(UserError, match="has eval, but no dev/ or test/"):
        read_dataset(str(tmp_path))


def test_slurp_intent_is_built_from_scenario_and_action(tmp_path):
    write_jsonl(tmp_path / "devel.jsonl", [build_slurp_row(7)])
    [row] = read_dataset(str(tmp_path)).to_pylist()
    assert (row["id"], row["split"], row["intent"]) == ("7", "dev", "alarm_set")
    assert (row["slots"], row["tags"]) == ([{"type": "time", "value": "at 7"}], ["VB", "IN", "CD"])


def test_spokencse_has_two_asr_columns_and_joins_slurp_slots_by_id(tmp_path):
    directory = str(write_files(tmp_path / "cse", build_spokencse_files()))
    slurp_path = write_jsonl(
        tmp_path / "all.jsonl",
        [build_slurp_row(slurp_id) | {"sentence": "x"} for slurp_id in (1, 2)],
    )
    table = read_dataset(
        DataConfig(path=directory, columns={"asr": "wav2vec2"}, slots_from=str(slurp_path))
    )
    assert table.select(["split", "intent", "asr", "asr.google"]).to_pydict() == {
        "split": ["train", "dev", "test"],
        "intent": ["alarm_set"] * 3,
        "asr": ["woke 1", None, "woke 3"],
        "asr.google": ["wait 1", "wait 2", "wait 3"],
    }
    assert get_slots(table) == [[("time", "at 1")], [("time", "at 2")], None]
    assert "wait 1" in get_distinct_texts(table)
    with pytest.raises(UserError, match="several ASR columns: google, wav2vec2"):
        prepare_dataset(DataConfig(path=directory))
    (tmp_path / "cse" / "golden" / "meta.json").unlink()
    with pytest.raises(UserError, match=r"golden/meta\.json"):
        read_dataset(directory)


@pytest.mark.parametrize(
    ("asr", "expected_ids"),
    [("google", ["3", "4"]), ("wav2vec2", ["4", "5"]), (None, ["3", "4", "5"])],
)
def test_spokencse_oracle_test_split_depends_on_the_asr_column(tmp_path, asr, expected_ids):
    file = write_files(tmp_path, build_spokencse_files()) / "slurp_with_oracle_test.json"
    table = read_dataset(DataConfig(path=str(file), columns={"asr": asr}))
    assert select_splits(table, "test")["id"].to_pylist() == expected_ids


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("id\tutterance\tslot_labels\tintent", ["train_EN", "test_EN", "train_FR"]),
        ("u_id\tutterance\tslot-labels\tintent", ["atis_train", "atis_test", "atis_train_fr"]),
    ],
)
def test_multiatis_splits_and_languages_come_from_file_names(tmp_path, header, names):
    rows = '1\t"to new york\tO B-city I-city\tflight\n2\tfares now\tO\tfare\n'
    table = read_dataset(
        str(write_files(tmp_path, {f"{name}.tsv": f"{header}\n{rows}" for name in names}))
    )
    assert table["language"].to_pylist()[::2] == ["en", "en", "fr"]
    assert table["split"].to_pylist()[::2] == ["train", "test", "train"]
    assert get_slots(table) == [[("city", "new york")], None] * 3
    assert "word count and tag count differ (line 3)" in get_metadata(table).warnings[0]


def test_read_conll_parses_blocks_and_requires_blank_lines_between_them(tmp_path):
    text = (
        "# text-en = no\n# text = Wake me at 7:30!\n# intent = alarm/set\n"
        "1\tWake\ta\tO\n2\tme\ta\tO\n3\tat\ta\tB-time\n4\t7:30\ta\tI-time\n5\t!\ta\tO\n\n\n"
        "1\t#\tcount\tO\n2\tone\tcount\tB-n\n"
    )
    table = read_dataset(
        str(write_files(tmp_path, {"de.valid.conll": text, "de-st.test.conll": text}))
    )
    assert table.select(["split", "language", "text", "intent"]).to_pydict() == {
        "split": ["dev", "dev", "test", "test"],
        "language": ["de", "de", "de-ST", "de-ST"],
        "text": ["wake me at 7:30", "# one"] * 2,
        "intent": ["alarm/set", "count"] * 2,
    }
    assert get_slots(table)[:2] == [[("time", "at 7:30")], [("n", "one")]]
    write_files(tmp_path, {"de.valid.conll": text.replace("\n\n\n", "\n")})
    with pytest.raises(UserError, match="line 9: another utterance begins"):
        read_dataset(str(tmp_path / "de.valid.conll"))


@pytest.mark.parametrize(
    ("names", "expected_splits"),
    [
        (["my_train.csv", "Validation.tsv", "notes.txt", "info.json"], ["train", "dev"]),
        (["train-00000-of-00002.csv", "train-00001-of-00002.csv"], ["train", "train"]),
        (
            ["train/a.csv", "train/b.csv", "train/_SUCCESS", "test/a.csv"],
            ["train", "train", "test"],
        ),
        (["en/test.csv", "hi/train.csv"], ["test", "train"]),
        (["part-0.csv", "part-1.csv"], ["train", "train"]),
        (["train.csv", "train.csv.gz", "test/a.csv", "test/1.txt"], ["train", "test"]),
        (["top/inner/calls.csv"], ["train"]),
    ],
)
def test_splits_are_inferred_from_file_and_directory_names(tmp_path, names, expected_splits):
    table = read_dataset(str(write_files(tmp_path, dict.fromkeys(names, "text\nhello\n"))))
    assert table["split"].to_pylist() == expected_splits


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["dev.csv", "valid.csv"], "Both .* contain the dev rows"),
        (["train.csv", "test.xls"], r"test\.xls: its format is not supported"),
        (["train/a.csv", "train/b.csv.gz"], r"b\.csv\.gz: its format is not supported"),
        (
            ["calls.csv", "more.csv"],
            r"no train, dev or test split\. Its entries: calls.csv, more.csv",
        ),
    ],
)
def test_directory_with_ambiguous_or_unsupported_files_is_rejected(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        read_dataset(str(write_files(tmp_path, dict.fromkeys(names, "text\nhello\n"))))


def test_column_missing_from_one_file_causes_a_warning(tmp_path):
    write_files(tmp_path, {"train.csv": "text,intent\na,x\n", "test.csv": "text,intnet\nb,x\n"})
    [warning] = get_metadata(read_dataset(str(tmp_path))).warnings
    assert "test.csv: 'intent' is missing in every row" in warning


def test_file_uri_is_read_like_a_local_path(tmp_path):
    directory = write_files(tmp_path / "my data", build_spokencse_files())
    assert read_dataset(directory.as_uri()) == read_dataset(str(directory))
    write_files(tmp_path, {"a.json": json.dumps([{"text": "hi"}])})
    assert read_dataset((tmp_path / "a.json").as_uri())["text"].to_pylist() == ["hi"]
    with pytest.raises(UserError, match="can't open the nonsense:// URI"):
        read_dataset("nonsense://bucket/a.csv")
