"""TF-IDF features of word and character n-grams. Only fitting them needs scikit-learn."""

import json
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
import regex
from numpy.typing import NDArray
from scipy import sparse

from slutune.text.error_rate import UNSPACED_SCRIPT_PATTERN

VOCABULARY_FILE = "vocabulary.json"

_CHARACTER_NGRAM_LENGTHS = range(2, 6)
# In a script without spaces, each character is a word. Otherwise a word would be a whole utterance.
# The length limit bounds the size of the vocabulary.
_WORD_PATTERN = regex.compile(
    rf"{UNSPACED_SCRIPT_PATTERN}|(?:(?!{UNSPACED_SCRIPT_PATTERN})\S){{1,30}}"
)


def extract_word_ngrams(text: str) -> list[str]:
    words = _WORD_PATTERN.findall(text)
    return [*words, *map(" ".join, pairwise(words))]


def extract_character_ngrams(text: str) -> list[str]:
    padded_text = f" {text} "
    return [
        padded_text[start : start + length]
        for length in _CHARACTER_NGRAM_LENGTHS
        for start in range(len(padded_text) - length + 1)
    ]


_ANALYZERS: Mapping[str, Callable[[str], list[str]]] = {
    "words": extract_word_ngrams,
    "characters": extract_character_ngrams,
}


@dataclass(frozen=True)
class TfidfFeatures:
    """Sublinear term frequency times IDF, scaled to unit length for each n-gram type."""

    vocabulary: Mapping[str, Sequence[str]]
    """The n-grams of each type. Word n-grams have the first feature indices."""
    idf: NDArray[np.float32]

    @classmethod
    def fit(cls, texts: Sequence[str], max_features: int) -> tuple[Self, sparse.csr_array]:
        """Return the features of the most frequent n-grams, and their values for `texts`."""
        from sklearn.feature_extraction.text import TfidfVectorizer

        limits = {"words": max_features // 3, "characters": max_features - max_features // 3}
        vocabulary, idfs, matrices = {}, [], []
        for ngram_type, analyzer in _ANALYZERS.items():
            vectorizer = TfidfVectorizer(
                analyzer=analyzer, sublinear_tf=True, max_features=limits[ngram_type]
            )
            matrices.append(vectorizer.fit_transform(texts))
            vocabulary[ngram_type] = vectorizer.get_feature_names_out().tolist()
            idfs.append(vectorizer.idf_)
        features = cls(vocabulary, np.concatenate(idfs, dtype=np.float32))
        return features, sparse.csr_array(sparse.hstack(matrices, format="csr"))

    def serialize_vocabulary(self) -> bytes:
        return json.dumps(self.vocabulary, ensure_ascii=False, separators=(",", ":")).encode()

    def transform_texts(self, texts: Sequence[str]) -> sparse.csr_array:
        """Return the values as [texts, features]. It equals scikit-learn's `transform`, whose
        input validation takes several times as long as the prediction for one text."""
        indices: list[int] = []
        values: list[float] = []
        row_offsets = [0]
        for text in texts:
            for ngram_type, analyzer in _ANALYZERS.items():
                counts = Counter(map(self._indices_by_type[ngram_type].get, analyzer(text)))
                weights = {
                    index: (1 + math.log(count)) * self._idf_values[index]
                    for index, count in counts.items()
                    if index is not None
                }
                norm = math.hypot(*weights.values())
                indices += weights
                values += [weight / norm for weight in weights.values()]
            row_offsets.append(len(indices))
        arrays = (
            np.array(values, np.float32),
            np.array(indices, np.int32),
            np.array(row_offsets, np.int32),
        )
        return sparse.csr_array(arrays, shape=(len(texts), len(self.idf)))

    @cached_property
    def _indices_by_type(self) -> dict[str, dict[str, int]]:
        indices_by_type, offset = {}, 0
        for ngram_type in _ANALYZERS:
            ngrams = self.vocabulary[ngram_type]
            indices_by_type[ngram_type] = {ngram: i for i, ngram in enumerate(ngrams, offset)}
            offset += len(ngrams)
        return indices_by_type

    @cached_property
    def _idf_values(self) -> list[float]:
        return self.idf.tolist()
