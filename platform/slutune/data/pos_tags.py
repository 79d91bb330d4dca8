"""Parses the column of part-of-speech tags, and aligns the tags with the normalized words."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from slutune.data import arrays
from slutune.data.raw_table import RawTable
from slutune.text.normalization import FORMAT_1_NORMALIZATION, normalize_text


def parse_pos_tags(
    raw_table: RawTable, column_name: str, cells: pa.Array, references: pa.Array, texts: pa.Array
) -> pa.Array:
    """Return one tag for each word of `texts`, which are the normalized `references`.

    A row may instead have one tag for each `spoken-1` word, which includes non-speech tags.
    """
    has_tags = arrays.is_nonempty(cells)
    tags = pc.utf8_split_whitespace(arrays.nullify_unless(cells, has_tags))
    word_counts = arrays.get_list_lengths(pc.split_pattern(texts, " "))
    is_misaligned = has_tags & (arrays.get_list_lengths(tags) != word_counts)
    if is_misaligned.any():
        tag_lists = tags.to_pylist()
        for row_index in np.flatnonzero(is_misaligned).tolist():
            reference, row_tags = references[row_index].as_py() or "", tag_lists[row_index]
            tagged_words = normalize_text(reference, FORMAT_1_NORMALIZATION).split()
            if len(tagged_words) == len(row_tags):
                words = texts[row_index].as_py().split()
                tag_lists[row_index] = _select_tags(tagged_words, row_tags, words)
                is_misaligned[row_index] = False
        tags = pa.array(tag_lists, tags.type)
    raw_table.add_row_errors(
        is_misaligned,
        lambda row_index: (
            f"'{column_name}' must have one tag for each word of "
            f"{texts[row_index].as_py()!r:.200}. "
            "If it does not contain part-of-speech tags, set data.columns.pos to none."
        ),
    )
    return tags


def _select_tags(tagged_words: list[str], tags: list[str], words: list[str]) -> list[str] | None:
    """Return the tags of `words`, or None unless they are a subsequence of `tagged_words`."""
    pairs = zip(tagged_words, tags, strict=True)
    matches = [next((tag for tagged, tag in pairs if tagged == word), None) for word in words]
    return None if None in matches or not words else [tag for tag in matches if tag]
