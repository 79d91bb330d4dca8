"""Vectorized text normalization of Arrow arrays."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from slutune.data import arrays
from slutune.text.normalization import (
    LATEST_NORMALIZATION,
    Normalization,
    depends_on_context,
    fold_text,
    normalize_folded_text,
    normalize_text,
)

# Numbers and names can make the vocabulary as large as the data set. Arrow kernels normalize the
# words that match this pattern without a Python call.
_SIMPLE_WORD_PATTERN = r"^[A-Za-z0-9]*[.,!?]*$"
_CHUNK_ROWS = 100_000
_THREAD_COUNT = 2  # More threads would increase the peak memory.


def normalize_array(texts: pa.Array, version: Normalization = LATEST_NORMALIZATION) -> pa.Array:
    """Apply `normalize_text` to each text. Large arrays are normalized in concurrent chunks."""
    if len(texts) <= _CHUNK_ROWS:
        return _normalize_chunk(texts, version)
    chunks = [texts.slice(start, _CHUNK_ROWS) for start in range(0, len(texts), _CHUNK_ROWS)]
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:  # Arrow's kernels release the GIL.
        return pa.concat_arrays(list(pool.map(partial(_normalize_chunk, version=version), chunks)))


def _normalize_chunk(texts: pa.Array, version: Normalization) -> pa.Array:
    """Normalize `texts` with at most one Python call per distinct word.

    Only the rules for clitics, non-speech tags and operators span a space, so the few texts that
    may contain one of these are normalized as whole strings.
    """
    word_lists = pc.split_pattern(texts, " ")
    row_indices = arrays.get_parent_indices(word_lists)
    encoded_words = word_lists.flatten().dictionary_encode()
    vocabulary, is_contextual = _normalize_words(encoded_words.dictionary, version)
    word_codes = encoded_words.indices.to_numpy()
    is_retained = arrays.is_nonempty(vocabulary)[word_codes]
    normalized_lists = arrays.build_lists(
        vocabulary.take(word_codes[is_retained]), row_indices[is_retained], texts
    )
    needs_whole_text = np.zeros(len(texts), bool)
    needs_whole_text[row_indices[is_contextual[word_codes]]] = True
    return pc.replace_with_mask(
        pc.binary_join(normalized_lists, " "),
        pa.array(needs_whole_text),
        arrays.map_distinct(
            texts.filter(needs_whole_text), partial(normalize_text, version=version)
        ),
    )


def _normalize_words(words: pa.Array, version: Normalization) -> tuple[pa.Array, arrays.Mask]:
    """Return the normalized words, and the mask of those that depend on an adjacent word."""
    is_complex = ~arrays.match_pattern(words, _SIMPLE_WORD_PATTERN)
    folded_words = [fold_text(word, version) for word in words.filter(is_complex).to_pylist()]
    is_contextual = np.zeros(len(words), bool)
    is_contextual[is_complex] = list(map(depends_on_context, folded_words))
    simple_words = pc.ascii_rtrim(pc.ascii_lower(words), ".,!?")
    complex_words = pa.array(
        (normalize_folded_text(word, version) for word in folded_words), pa.string()
    )
    return pc.replace_with_mask(simple_words, pa.array(is_complex), complex_words), is_contextual
