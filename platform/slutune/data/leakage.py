"""Detects held-out rows that are in train or dev, and ids that contain their intent."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from slutune.core.errors import UserError
from slutune.data import arrays
from slutune.data.columns import ColumnMapping
from slutune.data.config import DataConfig
from slutune.data.numbers import spell_table_numbers
from slutune.data.raw_table import RawTable
from slutune.data.table import get_metadata, get_references, select_splits

IN_TRAIN_COLUMN = "in_train"
"""The boolean column that `select_test_rows` appends: whether the row's text is in train."""

# Both fractions are estimates. The test overlap of MASSIVE, ATIS and TREC6 is far lower.
_MIN_LEAKED_FRACTION = 0.9
_MIN_CLOSED_GRAMMAR_REPEATED_FRACTION = 0.5
_MAX_SAMPLED_ROWS = 1000
_ID_PATTERN = re.compile(r"(?=.*[0-9_/])\S+")
_ID_LEAK_PHRASE = "are ids that contain their intent"


@dataclass(frozen=True)
class SplitOverlap:
    """The labeled rows of a held-out split whose text is in `source_split`."""

    split: str
    source_split: str
    overlap_count: int
    row_count: int
    is_leak: bool
    """Whether the split is a copy of `source_split` rows, not an independent sample."""

    def __str__(self) -> str:
        fraction = self.overlap_count / self.row_count
        counts = f"{self.overlap_count:,} of {self.row_count:,} {self.split} rows ({fraction:.0%})"
        if self.is_leak:
            return (
                f"{counts} are in {self.source_split}, so the {self.split} score is not held out. "
                f"Remove them from {self.source_split}, or remove the {self.split} split: a sweep "
                "then samples one."
            )
        return f"{counts} have a text that is also in {self.source_split}."


def validate_no_leakage(table: pa.Table, config: DataConfig) -> None:
    """Raise UserError if a model could score well on `table` without generalizing."""
    id_leaks = [warning for warning in get_metadata(table).warnings if _ID_LEAK_PHRASE in warning]
    if id_leaks:
        raise UserError(id_leaks[0])
    if leaks := [str(overlap) for overlap in measure_overlaps(table) if overlap.is_leak]:
        raise UserError(f"data.path is {config.location}, in which " + "\n".join(leaks))


def select_test_rows(table: pa.Table, *, spells_numbers: bool = False) -> pa.Table:
    """Return the test split with `IN_TRAIN_COLUMN`, from which `Scorer` adds `_unseen` metrics.

    With `spells_numbers`, the texts are compared with digits converted to words, as in a sweep.
    """
    compared_table = spell_table_numbers(table) if spells_numbers else table
    train, test = select_splits(compared_table, "train"), select_splits(compared_table, "test")
    train_texts = get_references(train).chunks
    if get_metadata(table).has_translations:
        train_texts += train["asr"].chunks
    is_in_train = pc.is_in(get_references(test), pa.chunked_array(train_texts, pa.string()))
    return select_splits(table, "test").append_column(IN_TRAIN_COLUMN, is_in_train)


def measure_overlaps(table: pa.Table) -> list[SplitOverlap]:
    """Return the overlap with train of dev and of test, omitting a split that has none.

    The overlap of test with dev is included only if it is a leak. Rows of zero-shot languages are
    not counted, because they would hide a leak.
    """
    is_train = arrays.is_in(table["split"], ["train"])
    texts = get_references(table)
    if get_metadata(table).has_translations:  # `asr` holds the text in the train row's language.
        texts = pc.if_else(is_train, pc.coalesce(table["asr"], texts), texts)
    text_codes = arrays.encode_categories(texts) + 1
    language_codes = arrays.encode_categories(table["language"])
    is_counted = np.isin(language_codes, language_codes[is_train]) | (language_codes < 0)
    is_counted |= (language_codes[is_train] < 0).any()
    is_counted &= arrays.to_mask(table["intent"].is_valid())
    overlaps = []
    for split, source_split in [("dev", "train"), ("test", "train"), ("test", "dev")]:
        is_source = arrays.is_in(table["split"], [source_split])
        is_held_out = arrays.is_in(table["split"], [split]) & is_counted
        row_count = int(is_held_out.sum())
        if overlap_count := int(np.isin(text_codes[is_held_out], text_codes[is_source]).sum()):
            is_leak = overlap_count >= _MIN_LEAKED_FRACTION * row_count and not _is_closed_grammar(
                text_codes, arrays.encode_categories(table["asr"]), is_train, is_source, is_held_out
            )
            if is_leak or source_split == "train":
                overlaps.append(
                    SplitOverlap(split, source_split, overlap_count, row_count, is_leak)
                )
    return overlaps


def detect_id_texts(
    raw_table: RawTable,
    mapping: ColumnMapping,
    references: pa.Array,
    hypotheses: Mapping[str, pa.Array],
    intents: pa.Array,
) -> Iterator[str]:
    """Yield a warning if the `references` or the `hypotheses` are ids such as `book_ferry_0005`.

    Both must be unnormalized, because normalization splits an id into words. The hypotheses of the
    rows without a reference are also checked separately.
    """
    text_name = mapping.names_by_role.get("text")
    all_rows = np.ones(len(references), bool)
    columns = [("text", text_name, references, all_rows)] if text_name else []
    for name, column in hypotheses.items():
        columns += [
            ("asr", name, column, mask) for mask in (all_rows, ~arrays.is_nonempty(references))
        ]
    for role, column_name, texts, row_mask in columns:
        indices = np.flatnonzero(arrays.is_nonempty(texts) & row_mask)
        step = max(1, len(indices) // _MAX_SAMPLED_ROWS)
        rows = pa.table({"text": texts, "intent": intents})
        sample = rows.take(indices[::step]).drop_null().to_pylist()
        id_rows = [row for row in sample if _is_id_with_intent(row["text"], row["intent"])]
        if len(id_rows) < max(2, _MIN_LEAKED_FRACTION * len(sample)):
            continue
        candidates = (
            name
            for name, cells in raw_table.columns.items()
            if name not in mapping.used_names and any(" " in str(cell) for cell in cells[:10])
        )
        scope = "" if row_mask is all_rows else " in rows without a reference"
        yield (
            f"{raw_table.file}: {len(id_rows):,} of {len(sample):,} "
            f"{'sampled ' if step > 1 else ''}values of '{column_name}'{scope} "
            f"{_ID_LEAK_PHRASE}, such as {id_rows[0]['text']!r:.60}, so a model would read the "
            "label. Select the column of utterances with "
            f"--set data.columns.{role}={next(candidates, 'NAME')}."
        )
        return


def _is_id_with_intent(text: str, intent: str) -> bool:
    if not _ID_PATTERN.fullmatch(text):
        return False
    text, intent = (re.sub(r"[\W_]", "", value).casefold() for value in (text, intent))
    remainder = text.replace(intent, "", 1)
    return 0 < len(remainder) < len(text) and remainder.isascii()


def _is_closed_grammar(
    text_codes: arrays.Indices,
    hypothesis_codes: arrays.Indices,
    is_train: arrays.Mask,
    is_source: arrays.Mask,
    is_held_out: arrays.Mask,
) -> bool:
    """Return whether the held-out rows are new recordings of a fixed set of commands.

    The source split is train or dev. The fraction of its rows that are repeated in it or in train
    is the Good-Turing estimate of an independent sample's overlap. It must explain the overlap of
    the texts, and of the (text, hypothesis) pairs, and the two splits must not have the same rows.
    """
    pair_codes = text_codes * (len(text_codes) + 1) + hypothesis_codes + 1
    for codes in (text_codes, np.unique(pair_codes, return_inverse=True)[1]):
        source_counts = np.bincount(codes[is_source], minlength=codes.max() + 1)
        repeated_fraction = (np.bincount(codes[is_train | is_source])[codes[is_source]] > 1).mean()
        overlap_fraction = (source_counts[codes[is_held_out]] > 0).mean()
        if (
            overlap_fraction >= _MIN_LEAKED_FRACTION
            and repeated_fraction < _MIN_CLOSED_GRAMMAR_REPEATED_FRACTION
        ):
            return False
    held_out_counts = np.bincount(codes[is_held_out], minlength=len(source_counts))
    common_count = np.minimum(source_counts, held_out_counts).sum()
    return bool(common_count < _MIN_LEAKED_FRACTION * max(is_source.sum(), is_held_out.sum()))
