"""The noisy texts that a method trains on: N-best hypotheses, and injected ASR errors."""

import json
import random
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from typing import Protocol

import pyarrow as pa
import pyarrow.compute as pc

from slutune.data.table import get_metadata, get_nbest_lists, get_references, select_text_pairs
from slutune.methods.noise.character_model import CharacterErrorModel
from slutune.methods.noise.word_model import WordErrorModel
from slutune.text.normalization import FORMAT_1_NORMALIZATION, normalize_text

# Fewer pairs than this show too few errors, so the bundled pairs are added to them.
_MIN_PAIR_COUNT = 50
_MAX_REFERENCES = 20_000
# The fraction of words in the bundled pairs' vocabulary above which references are English.
_MIN_ENGLISH_WORD_FRACTION = 0.3


class ErrorModel(Protocol):
    def inject_asr_errors(self, words: Iterable[str], rng: random.Random) -> list[str]:
        """Return the words that a recognizer might output for `words`."""


def fit_error_model(train: pa.Table) -> ErrorModel:
    """Fit an error model to the (reference, hypothesis) pairs of the train split.

    With too few pairs, English text gets the errors of the bundled sample's train split, and any
    other language gets character edits.
    """
    pairs = list(zip(*_select_asr_pairs(train).to_pydict().values(), strict=True))
    if not needs_fallback_errors(train):
        return WordErrorModel(pairs)
    references = get_references(train)[:: 1 + len(train) // _MAX_REFERENCES].to_pylist()
    bundled_pairs = _read_bundled_pairs()
    vocabulary = {word for reference, _ in bundled_pairs for word in reference.split()}
    is_known = [word in vocabulary for reference in references for word in reference.split()]
    if sum(is_known) >= _MIN_ENGLISH_WORD_FRACTION * len(is_known):
        return WordErrorModel([*pairs, *bundled_pairs])
    return CharacterErrorModel(references)


def inject_noise(error_model: ErrorModel, texts: Iterable[str], seed: int | str) -> list[str]:
    """Return a copy of each normalized text with ASR errors, which `seed` determines.

    A copy may equal its text, as a hypothesis may. It is empty only if the text is.
    """
    rng = random.Random(f"noise injection {seed}")
    return [" ".join(error_model.inject_asr_errors(text.split(), rng)) or text for text in texts]


def needs_fallback_errors(train: pa.Table) -> bool:
    """Return whether `train` has too few pairs. A format 1 sweep only ever used its own pairs."""
    is_format_1 = get_metadata(train).normalization == FORMAT_1_NORMALIZATION
    return not is_format_1 and len(_select_asr_pairs(train)) < _MIN_PAIR_COUNT


def get_row_hypotheses(table: pa.Table) -> list[list[str]]:
    """Return the texts of each row's N-best list, else its one hypothesis, else an empty list.

    An empty text carries no intent, so it is omitted from a list that has another text.
    """
    return [
        [hypothesis.text for hypothesis in nbest or () if hypothesis.text]
        or ([] if asr is None else [asr])
        for asr, nbest in zip(table["asr"].to_pylist(), get_nbest_lists(table), strict=True)
    ]


def _select_asr_pairs(train: pa.Table) -> pa.Table:
    """Return the (reference, hypothesis) pairs without an empty text. Translations are not ones."""
    pairs = select_text_pairs(train.slice(0, 0) if get_metadata(train).has_translations else train)
    return pairs.filter(pc.and_(pc.not_equal(pairs["text"], ""), pc.not_equal(pairs["asr"], "")))


@cache
def _read_bundled_pairs() -> list[tuple[str, str]]:
    lines = files("slutune.data").joinpath("sample", "train.jsonl").read_bytes().splitlines()
    return [(row["text"], normalize_text(row["asr"])) for row in map(json.loads, lines)]
