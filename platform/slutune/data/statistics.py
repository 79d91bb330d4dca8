"""Computes the data set statistics that `slutune data check` reports."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from slutune.data import arrays
from slutune.data.findings import encode_sentences, inspect_table
from slutune.data.names import SPLITS
from slutune.data.summary import DataSummary, compute_error_rates
from slutune.data.table import (
    NBEST_COLUMN,
    count_rows,
    get_asr_columns,
    get_languages,
    get_metadata,
    get_out_of_scope_mask,
)


def compute_statistics(table: pa.Table, max_tokens: int) -> dict[str, Any]:
    """Return the output of `slutune data check --json`, whose keys docs/data.md documents."""
    metadata, labels = get_metadata(table), table.select(["split", "language"])
    # The summary's WER is a Python loop. The other statistics are Arrow kernels without the GIL.
    with ThreadPoolExecutor(1) as pool:
        pending_summary = pool.submit(DataSummary.from_table, table)
        findings = inspect_table(table, max_tokens)
        shared_text_counts = _count_shared_texts(labels, encode_sentences(table))
    summary = pending_summary.result()
    in_scope_labels = labels.filter(~get_out_of_scope_mask(table))
    error_rates = {
        recognizer: compute_error_rates(table, column_name)
        for recognizer, column_name in get_asr_columns(table).items()
    }
    return {
        **{name: value for name, value in summary if name != "warnings"},
        "nbest": _count_nbest_items(table),
        "languages": {
            language: count_rows(
                in_scope_labels.filter(arrays.is_in(in_scope_labels["language"], [language]))
            )
            for language in get_languages(table)
        },
        "wer_by_asr": {recognizer: rates.wer for recognizer, rates in error_rates.items()},
        "cer_by_asr": {recognizer: rates.cer for recognizer, rates in error_rates.items()},
        "empty_hypotheses": int(arrays.to_mask(pc.equal(table["asr"], "")).sum()),
        "shared_texts": shared_text_counts,
        "labels_missing_from_train": findings.unknown_intents,
        "conflicting_labels": findings.conflict_count,
        "truncated": findings.truncated_count,
        "max_tokens": max_tokens,
        "columns": metadata.columns,
        "ignored_columns": metadata.ignored_columns,
        "remarks": findings.remarks,
    }


def _count_nbest_items(table: pa.Table) -> dict[str, int] | None:
    if NBEST_COLUMN not in table.column_names:
        return None
    lengths = arrays.get_list_lengths(table[NBEST_COLUMN])
    return {"rows": int((lengths > 0).sum()), "hypotheses": int(lengths.sum())}


def _count_shared_texts(labels: pa.Table, sentence_codes: arrays.Indices) -> dict[str, int]:
    """Count, for each pair of splits, the distinct sentences that occur in both."""
    codes_by_split = {
        split: pc.unique(sentence_codes[arrays.is_in(labels["split"], [split])]) for split in SPLITS
    }
    return {
        f"{first}_{second}": pc.is_in(codes_by_split[first], codes_by_split[second]).true_count
        for first, second in itertools.combinations(SPLITS, 2)
    }
