"""The ASR error model, which is estimated from the training pairs."""

import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slutune.data.dataset import read_dataset
from slutune.data.table import select_splits, select_text_pairs
from slutune.methods.moe_slu.params import MoeSluParams
from slutune.methods.moe_slu.views import Corpus
from slutune.methods.noise.word_model import WordErrorModel, align_words
from slutune.text.error_rate import compute_wer
from sweep_harness import CPU_DEVICE

TEXT_STRATEGY = st.lists(st.text("abé七", min_size=1, max_size=4), max_size=5).map(" ".join)


@pytest.fixture
def spec_file(tiny_moe_spec):
    return tiny_moe_spec


def test_align_words_handles_split_merged_and_deleted_words():
    alignment = align_words("clarkson an alarm xx now", "clark's son analarm now")
    assert {word: "".join(segments) for word, segments in alignment} == {
        "clarkson": "clark's son ",
        "an": "an",
        "alarm": "alarm ",
        "xx": "",
        "now": "now ",
    }


@settings(derandomize=True, database=None, deadline=None)
@given(TEXT_STRATEGY.filter(bool), TEXT_STRATEGY)
def test_aligned_segments_concatenate_to_the_hypothesis(reference, hypothesis):
    alignment = align_words(reference, hypothesis)
    assert "".join(segment for _, segments in alignment for segment in segments) == f"{hypothesis} "


def test_frequent_word_is_substituted_at_its_observed_rate():
    error_model = WordErrorModel([("six", "six"), ("six", "sex")] * 300)
    word_counts = Counter(error_model.inject_asr_errors(["six"] * 2000, random.Random(0)))
    assert word_counts.keys() == {"six", "sex"}
    assert word_counts["sex"] == pytest.approx(1000, rel=0.1)


def test_unseen_word_backs_off_to_character_errors():
    error_model = WordErrorModel([("vat", "wat"), ("van", "wan"), ("vet", "wet")])
    assert error_model.inject_asr_errors(["veto"], random.Random(0)) == ["weto"]


@pytest.mark.parametrize("pairs", [[], [("play jazz", "play jazz")], [("", "uh"), ("play it", "")]])
def test_model_without_observed_errors_injects_no_errors(pairs):
    words = ["play", "it"]
    assert WordErrorModel(pairs).inject_asr_errors(words, random.Random(0)) == ["play", "it"]


def test_injected_wer_on_unseen_sentences_is_close_to_the_training_wer():
    table = read_dataset("sample")
    train_columns, dev_columns = (
        select_text_pairs(select_splits(table, split)).to_pydict() for split in ("train", "dev")
    )
    train_pairs = list(zip(train_columns["text"], train_columns["asr"], strict=True))
    error_model, rng = WordErrorModel(train_pairs), random.Random(0)
    synthetic_pairs = [
        (reference, " ".join(error_model.inject_asr_errors(reference.split(), rng)))
        for reference in dev_columns["text"]
    ]
    assert compute_wer(synthetic_pairs) == pytest.approx(compute_wer(train_pairs), abs=0.06)


def test_errors_are_injected_only_into_generated_views(create_harness):
    task, rows = create_harness().task, range(91)
    noisy_corpus = Corpus.from_task(MoeSluParams(substitute=True), task, CPU_DEVICE)
    clean_corpus = Corpus.from_task(MoeSluParams(substitute=False), task, CPU_DEVICE)
    unchanged_views = [
        name
        for name in MoeSluParams().pretraining_views
        if noisy_corpus.generate_view(name, rows, "a")
        == clean_corpus.generate_view(name, rows, "a")
    ]
    assert unchanged_views == ["asr", "text"]
    # A row's errors do not depend on the other rows of the batch.
    swap_view = noisy_corpus.generate_view("swap", rows, "a")
    assert swap_view[5:] == noisy_corpus.generate_view("swap", rows[5:], "a")
