"""Finds the properties of a data set that affect its scores, for `data check` and for a sweep."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from slutune.core.formatting import format_count, format_names
from slutune.data import arrays
from slutune.data.empty_asr import detect_empty_hypotheses
from slutune.data.leakage import SplitOverlap, measure_overlaps
from slutune.data.splits import MIN_SAMPLED_INTENT_ROWS
from slutune.data.table import get_metadata, get_references, get_text_columns, select_splits

# The usual estimate for English. Non-Latin scripts need both more bytes and more tokens.
_BYTES_PER_TOKEN = 4
_SPECIAL_TOKEN_COUNT = 2
_MAX_LISTED_INTENTS = 8


@dataclass(frozen=True)
class DataFindings:
    remarks: list[str]
    """The readers' warnings, the leaks, the empty hypotheses and the rare intents."""
    overlaps: list[SplitOverlap]
    """The overlaps with train that are not leaks."""
    unknown_intents: dict[str, dict[str, int]]
    """For dev and test, the row count of each intent that does not occur in train."""
    conflict_count: int
    truncated_count: int
    max_tokens: int | None

    def generate_warnings(self) -> Iterator[str]:
        """Yield every finding as a sentence."""
        yield from self.remarks
        yield from map(str, self.overlaps)
        for split, intent_counts in self.unknown_intents.items():
            if intent_counts:
                yield f"Train lacks the {split} intents of {format_unknown_intents(intent_counts)}."
        if self.conflict_count:
            yield f"Texts with more than one intent: {self.conflict_count:,}."
        if self.truncated_count:
            yield (
                f"The encoders' max_tokens of {self.max_tokens} truncates about "
                f"{format_count(self.truncated_count, 'text')}."
            )


def inspect_table(table: pa.Table, max_tokens: int | None) -> DataFindings:
    """Return the findings for `table`. Truncation is not checked if `max_tokens` is None."""
    labels = table.select(["split", "intent"])
    counts = {split: _count_intents(labels, split) for split in ("train", "dev", "test")}
    overlaps = measure_overlaps(table)
    return DataFindings(
        remarks=[
            *get_metadata(table).warnings,
            *(str(overlap) for overlap in overlaps if overlap.is_leak),
            *detect_empty_hypotheses(table),
            *_detect_rare_intents(counts["train"], counts["dev"]),
        ],
        overlaps=[overlap for overlap in overlaps if not overlap.is_leak],
        unknown_intents={
            split: {name: n for name, n in counts[split].items() if name not in counts["train"]}
            for split in ("dev", "test")
        },
        conflict_count=_count_label_conflicts(table),
        truncated_count=0 if max_tokens is None else _count_truncated_texts(table, max_tokens),
        max_tokens=max_tokens,
    )


def format_unknown_intents(intent_counts: Mapping[str, int]) -> str:
    names = format_names(list(intent_counts)[:_MAX_LISTED_INTENTS])
    if len(intent_counts) > _MAX_LISTED_INTENTS:
        names += ", …"
    return f"{format_count(sum(intent_counts.values()), 'row')} ({names}), counted as wrong"


def encode_sentences(table: pa.Table) -> arrays.Indices:
    """Return one integer code per row that identifies its (language, text) pair."""
    language_codes = arrays.encode_categories(table["language"])
    return (language_codes + 1) * len(table) + arrays.encode_categories(get_references(table))


def _count_intents(labels: pa.Table, split: str) -> dict[str, int]:
    """Return the row count in `split` of each intent, in sorted order."""
    value_counts = select_splits(labels, split)["intent"].drop_null().value_counts()
    return dict(sorted((entry["values"], entry["counts"]) for entry in value_counts.to_pylist()))


def _detect_rare_intents(
    train_counts: Mapping[str, int], dev_counts: Mapping[str, int]
) -> Iterator[str]:
    rare_intents = [
        intent for intent, count in train_counts.items() if count < MIN_SAMPLED_INTENT_ROWS
    ]
    for has_dev_rows, consequence in [
        (True, ""),
        (False, " Their rows stay in train, and dev cannot score them."),
    ]:
        if names := [
            f"{intent:.36} ({train_counts[intent]})"
            for intent in rare_intents
            if (intent in dev_counts) == has_dev_rows
        ]:
            yield (
                f"Intents with fewer than {MIN_SAMPLED_INTENT_ROWS} labeled train rows: "
                f"{format_names(names)}.{consequence}"
            )


def _count_label_conflicts(table: pa.Table) -> int:
    """Count the distinct sentences that have more than one intent."""
    intent_codes = arrays.encode_categories(table["intent"])
    rows = pa.table({"sentence": encode_sentences(table), "intent": intent_codes})
    groups = rows.filter(table["intent"].is_valid()).group_by("sentence")
    bounds = groups.aggregate([("intent", "min"), ("intent", "max")])
    return int(arrays.to_mask(pc.not_equal(bounds["intent_min"], bounds["intent_max"])).sum())


def _count_truncated_texts(table: pa.Table, max_tokens: int) -> int:
    """Estimate, without a tokenizer, the number of distinct texts that exceed `max_tokens`."""
    max_content_tokens, truncated_texts = max_tokens - _SPECIAL_TOKEN_COUNT, set()
    for texts in get_text_columns(table):
        exceeds_words = pc.greater_equal(pc.count_substring(texts, " "), max_content_tokens)
        exceeds_bytes = pc.greater(pc.binary_length(texts), _BYTES_PER_TOKEN * max_content_tokens)
        is_truncated = pc.or_(exceeds_words, exceeds_bytes)
        truncated_texts.update(arrays.get_distinct_values(texts.filter(is_truncated)))
    return len(truncated_texts)
