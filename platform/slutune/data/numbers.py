"""Detects whether a table writes numbers as English words, and converts its digits to match.

ASR systems differ: wav2vec 2.0 outputs "seven thirty" where Whisper outputs "7:30".
"""

from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from slutune.data import arrays
from slutune.data.table import (
    NBEST_COLUMN,
    get_asr_columns,
    get_languages,
    get_metadata,
    replace_column,
    transform_nbest_texts,
    update_metadata,
)
from slutune.text.normalization import Normalization
from slutune.text.numbers import spell_numbers

# Number words that occur only in English.
_NUMBER_WORDS = ("two", "three", "four", "five", "seven", "eight", "nine", "twenty")
_MIN_DISTINCT_NUMBER_WORDS = 3
# Texts with number words per text with digits. It tolerates rare tokens such as "mp3".
_MIN_WORD_TO_DIGIT_RATIO = 20
_DIGIT_PATTERN = "[0-9]"


def has_spelled_numbers(table: pa.Table) -> bool:
    """Return whether `text` and `asr` are English and write numbers as words, not as digits."""
    if any(language.partition("-")[0] != "en" for language in get_languages(table)):
        return False
    texts = pa.chunked_array([*table["text"].chunks, *table["asr"].chunks], pa.string())
    text_counts = [int(arrays.match_pattern(texts, rf"\b{word}\b").sum()) for word in _NUMBER_WORDS]
    if sum(map(bool, text_counts)) < _MIN_DISTINCT_NUMBER_WORDS:
        return False
    max_digit_text_count = sum(text_counts) / _MIN_WORD_TO_DIGIT_RATIO
    return bool(arrays.match_pattern(texts, _DIGIT_PATTERN).sum() <= max_digit_text_count)


def spell_table_numbers(table: pa.Table) -> pa.Table:
    """Convert the digits in all references, hypotheses and slot values to words."""
    version = get_metadata(table).normalization
    has_digits = arrays.match_pattern(table["text"], _DIGIT_PATTERN)
    new_columns = {
        name: _spell_array_numbers(table[name].combine_chunks(), version)
        for name in ("text", "asr", *get_asr_columns(table).values())
    }
    if NBEST_COLUMN in table.column_names:
        new_columns[NBEST_COLUMN] = transform_nbest_texts(
            table[NBEST_COLUMN].combine_chunks(), partial(_spell_array_numbers, version=version)
        )
    slots = table["slots"].combine_chunks()
    types, values = slots.flatten().flatten()
    values = _spell_array_numbers(values, version)
    items = pa.StructArray.from_arrays([types, values], ["type", "value"])
    new_columns["slots"] = arrays.build_lists(items, arrays.get_parent_indices(slots), slots)
    # The conversion can change the word count, which misaligns the part-of-speech tags.
    new_columns["tags"] = arrays.nullify_unless(table["tags"].combine_chunks(), ~has_digits)
    for name, column in new_columns.items():
        table = replace_column(table, name, column)
    return update_metadata(table, spells_numbers=True)


def _spell_array_numbers(texts: pa.Array, version: Normalization) -> pa.Array:
    has_digits = pa.array(arrays.match_pattern(texts, _DIGIT_PATTERN))
    spelled_texts = arrays.map_distinct(
        texts.filter(has_digits), partial(spell_numbers, version=version)
    )
    return pc.replace_with_mask(texts, has_digits, spelled_texts)
